allfold_test(api_test arguments_test.cpp collectives_test.cpp environment_test.cpp groups_test.cpp
                      hooks_test.cpp lifetime_test.cpp limits_test.cpp message_memory_test.cpp
                      rms_norm_test.cpp statistics_test.cpp tuning_test.cpp)
target_link_libraries(api_test PRIVATE allfold_test_support)
set_tests_properties(api_test PROPERTIES LABELS "thread;address")
