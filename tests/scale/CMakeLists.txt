add_executable(scale_benchmark benchmark.cpp job.cpp)
target_include_directories(scale_benchmark PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(scale_benchmark PRIVATE allfold allfold_warnings Threads::Threads)
set_target_properties(scale_benchmark PROPERTIES RUNTIME_OUTPUT_DIRECTORY
                                                 ${PROJECT_BINARY_DIR}/tests/bin)
