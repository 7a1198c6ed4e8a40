if(NOT ALLFOLD_HAS_CUDA)
  return()
endif()
allfold_test(gpu_test ranks.cpp exact_test.cpp failed_calls_test.cpp faults_test.cpp
             zero_copy_test.cpp logical_gpus_test.cpp long_groups_test.cpp order_test.cpp
             observation_test.cpp parts_test.cpp rms_norm_test.cpp suspend_test.cpp usage_test.cpp
             hosts.cpp real_hosts.cpp hosts_exact_test.cpp hosts_losses_test.cpp
             hosts_mismatch_test.cpp hosts_usage_test.cpp)
target_link_libraries(gpu_test PRIVATE allfold_scenarios allfold_test_support CUDA::cudart_static)
