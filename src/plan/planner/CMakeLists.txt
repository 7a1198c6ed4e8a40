# The planner as a program, for `allfold plan`. Schedules are no part of the public API.
add_executable(allfold-plan across_hosts.cpp main.cpp)
target_link_libraries(allfold-plan PRIVATE allfold_util allfold_core allfold_plan allfold_warnings
                                           Threads::Threads)
allfold_ship(allfold-plan)
