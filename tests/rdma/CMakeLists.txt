# It needs soft-RoCE, so only `scripts/test rdma` builds and runs it.
add_executable(rdma_test EXCLUDE_FROM_ALL ../net/hosts.cpp ../net/transport_test.cpp rdma_test.cpp)
target_link_libraries(rdma_test PRIVATE allfold_test_support allfold_warnings GTest::gtest_main)
target_compile_options(rdma_test PRIVATE -O0)
# UCX is to find the test's own ibv_reg_mr.
set_target_properties(rdma_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin
                                           ENABLE_EXPORTS ON)
