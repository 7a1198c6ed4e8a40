# In C, as the interface's clients are, and through the shared library.
enable_language(C)
add_executable(nccl_test calls_test.c failures_test.c limits_test.c main.c set_up_test.c
                         support.c)
target_link_libraries(nccl_test PRIVATE allfold::nccl Threads::Threads)
target_compile_definitions(nccl_test PRIVATE _POSIX_C_SOURCE=200809L)
target_compile_options(nccl_test PRIVATE -O0 -Wall -Wextra $<$<BOOL:${ALLFOLD_WERROR}>:-Werror>)
if(ALLFOLD_SANITIZE)
  target_compile_options(nccl_test PRIVATE -fsanitize=${ALLFOLD_SANITIZE} -g1)
endif()
set_target_properties(nccl_test PROPERTIES C_STANDARD 11 C_EXTENSIONS OFF
                      RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
add_test(NAME nccl_test COMMAND nccl_test cpu)
set_tests_properties(nccl_test PROPERTIES TIMEOUT 600 LABELS "thread;address")

if(ALLFOLD_HAS_CUDA)
  target_compile_definitions(nccl_test PRIVATE WITH_CUDA)
  target_link_libraries(nccl_test PRIVATE CUDA::cudart_static)
  add_test(NAME nccl_gpu_test COMMAND nccl_test cuda)
  set_tests_properties(nccl_gpu_test PROPERTIES TIMEOUT 600 SKIP_RETURN_CODE 77)
endif()
