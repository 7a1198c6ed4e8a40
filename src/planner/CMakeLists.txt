# The planner as a program, for `allfold plan`. Schedules are no part of the public API.
add_executable(allfold-plan gpus.cpp hosts.cpp main.cpp $<TARGET_OBJECTS:allfold_base>
                            $<TARGET_OBJECTS:allfold_plan>)
target_link_libraries(allfold-plan PRIVATE allfold_algorithms allfold_warnings Threads::Threads)
allfold_ship(allfold-plan)
