if(NOT ALLFOLD_HAS_CUDA)
  return()
endif()

add_library(allfold_fake_cuda OBJECT devices.cpp fibres.cpp graphs.cpp kernels.cpp loader.cpp
                                     mappings.cpp memory.cpp scheduler.cpp streams.cpp
                                     virtual_memory.cpp)
target_include_directories(allfold_fake_cuda PUBLIC
  ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests)
target_include_directories(allfold_fake_cuda SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
# The fortified `longjmp` refuses to change stacks.
target_compile_options(allfold_fake_cuda PRIVATE -O1 -U_FORTIFY_SOURCE)
target_link_libraries(allfold_fake_cuda PRIVATE allfold_warnings)

# fake_cuda_test(<name> <source>...). It names the libraries by their files, since their targets
# would bring CUDA's real runtime along. A function that the fake lacks is then a link error.
function(fake_cuda_test name)
  allfold_test(${name} ${ARGN})
  set_target_properties(${name} PROPERTIES LINK_LIBRARIES "")
  target_link_libraries(${name} PRIVATE
    allfold_fake_cuda allfold_warnings $<TARGET_FILE:allfold_test_support>
    $<TARGET_FILE:allfold_scenarios> $<TARGET_FILE:allfold_internal> GTest::gtest_main
    Threads::Threads ${CMAKE_DL_LIBS})
  target_link_options(${name} PRIVATE LINKER:--wrap=dlopen,--wrap=dlsym)
  set_tests_properties(${name} PROPERTIES LABELS fake_cuda)
endfunction()

fake_cuda_test(fake_cuda_test ../gpu/ranks.cpp job.cpp links_test.cpp
               machines_test.cpp misuse_test.cpp ordering_test.cpp refusals_test.cpp)
# These tests of the GPU suite need little enough of CUDA to run on the fake as they are.
fake_cuda_test(fake_logical_gpus_test ../gpu/ranks.cpp ../gpu/logical_gpus_test.cpp)
fake_cuda_test(fake_hosts_test ../gpu/ranks.cpp ../gpu/hosts.cpp ../gpu/hosts_exact_test.cpp
               ../gpu/hosts_losses_test.cpp ../gpu/hosts_mismatch_test.cpp
               ../gpu/hosts_usage_test.cpp ../gpu/observation_test.cpp ../gpu/parts_test.cpp
               ../gpu/rms_norm_test.cpp across_hosts_test.cpp fake_hosts.cpp)
# Across hosts, ranks under MPS run nearly the code that they do on GPUs of their own.
set_tests_properties(fake_hosts_test PROPERTIES ENVIRONMENT GTEST_FILTER=-GpusAcrossHosts*under_mps)
