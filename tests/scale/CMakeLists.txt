add_library(scale_job OBJECT job.cpp)
target_include_directories(scale_job PUBLIC ${PROJECT_SOURCE_DIR}/tests ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(scale_job PRIVATE allfold_warnings)

allfold_test(many_ranks_test many_ranks_test.cpp)
target_link_libraries(many_ranks_test PRIVATE scale_job allfold_test_support)

add_executable(scale_benchmark benchmark.cpp)
# Only `scripts/test scale` builds and runs it.
add_executable(large_jobs_test EXCLUDE_FROM_ALL large_jobs_test.cpp)
target_link_libraries(large_jobs_test PRIVATE GTest::gtest_main)
foreach(program IN ITEMS scale_benchmark large_jobs_test)
  target_link_libraries(${program} PRIVATE scale_job allfold allfold_warnings Threads::Threads)
  set_target_properties(${program} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
endforeach()
