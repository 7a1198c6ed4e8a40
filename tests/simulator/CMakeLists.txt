add_library(allfold_scenarios STATIC scenario.cpp fused_scenario.cpp ../numeric/reference.cpp
                                     ../numeric/norm_reference.cpp)
target_include_directories(allfold_scenarios PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(allfold_scenarios PRIVATE allfold_internal allfold_warnings)

allfold_test(simulator_test machine.cpp job.cpp hosts_job.cpp proxy.cpp simulator_test.cpp
             hosts_test.cpp plan_test.cpp registration_table_test.cpp)
target_link_libraries(simulator_test PRIVATE allfold_scenarios)
# Here the time goes to the test's own code.
set_source_files_properties(machine.cpp job.cpp hosts_job.cpp proxy.cpp PROPERTIES COMPILE_OPTIONS -O1)
