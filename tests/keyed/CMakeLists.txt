allfold_test(keyed_test errors_test.cpp limits_test.cpp results_test.cpp)
target_link_libraries(keyed_test PRIVATE allfold_test_support)
set_tests_properties(keyed_test PROPERTIES LABELS "thread;address")

add_executable(keyed_benchmark benchmark.cpp)
target_link_libraries(keyed_benchmark PRIVATE allfold allfold_warnings Threads::Threads)
set_target_properties(keyed_benchmark PROPERTIES RUNTIME_OUTPUT_DIRECTORY
                                                 ${PROJECT_BINARY_DIR}/tests/bin)
add_test(NAME keyed_benchmark COMMAND keyed_benchmark cpu 1)

if(ALLFOLD_HAS_CUDA)
  target_compile_definitions(keyed_benchmark PRIVATE WITH_CUDA)
  target_link_libraries(keyed_benchmark PRIVATE CUDA::cudart_static)
endif()

set(fuzzed ${PROJECT_SOURCE_DIR}/src/keyed/coordinator.cpp ${PROJECT_SOURCE_DIR}/src/keyed/budget.cpp
           ${PROJECT_SOURCE_DIR}/src/keyed/request.cpp ${PROJECT_SOURCE_DIR}/src/keyed/wire.cpp)
if(ALLFOLD_FUZZ)
  add_executable(keyed_fuzz keyed_fuzz.cpp ${fuzzed})
  target_include_directories(keyed_fuzz PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_compile_options(keyed_fuzz PRIVATE -fsanitize=fuzzer)
  target_link_options(keyed_fuzz PRIVATE -fsanitize=fuzzer)
  target_link_libraries(keyed_fuzz PRIVATE allfold_util allfold_core)
  add_test(NAME keyed_fuzz COMMAND keyed_fuzz -seed=1 -max_total_time=3 -max_len=1024)
  set_tests_properties(keyed_fuzz PROPERTIES LABELS fuzz)
endif()
