# The planner as a program, for `allfold plan`. Schedules are no part of the public API.
add_executable(allfold-plan gpus.cpp hosts.cpp main.cpp ../../gpu/launch/prepare.cpp
                            ../../gpu/runtime/placement.cpp)
target_include_directories(allfold-plan PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(allfold-plan PRIVATE allfold_util allfold_core allfold_plan allfold_warnings
                                           Threads::Threads)
allfold_ship(allfold-plan)
