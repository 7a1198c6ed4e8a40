# Ranks are threads here, so ThreadSanitizer sees all of it.
allfold_test(thread_faults_test abort_test.cpp disagreement_test.cpp set_up_test.cpp
             timeout_test.cpp)
set_tests_properties(thread_faults_test PROPERTIES LABELS "thread;address")

allfold_test(process_faults_test death_test.cpp single_copy_test.cpp sandbox.cpp
             standard_descriptors_test.cpp surroundings_test.cpp)
set_tests_properties(process_faults_test PROPERTIES LABELS address)

# It counts what the process holds, which a sanitizer's own bookkeeping would disturb.
allfold_test(resources_test resources_test.cpp failing_calls.cpp)
foreach(function IN ITEMS _Znwm accept4 bind connect fstat ftruncate getrandom listen memfd_create
                          mmap poll recvmsg sendmsg socket)
  target_link_options(resources_test PRIVATE LINKER:--wrap=${function})
endforeach()

foreach(test IN ITEMS thread_faults_test process_faults_test resources_test)
  target_link_libraries(${test} PRIVATE allfold_test_support)
endforeach()
