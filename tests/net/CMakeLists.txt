allfold_test(schedule_test schedule_test.cpp symbolic.cpp)
set_source_files_properties(symbolic.cpp PROPERTIES COMPILE_OPTIONS -O2)

# Ranks are processes, with a host id each, and talk over loopback.
allfold_test(hosts_test calls_test.cpp endings_test.cpp faults_test.cpp grow_test.cpp hosts.cpp
             set_up_test.cpp sharing_test.cpp shrink_test.cpp teams_test.cpp within_host_test.cpp)
target_link_libraries(hosts_test PRIVATE allfold_test_support)
set_tests_properties(hosts_test PROPERTIES LABELS "thread;address")

# Who may join, and the process around a rank. Here ranks are always processes.
allfold_test(joining_test ../faults/sandbox.cpp devices_test.cpp gossip_log_test.cpp hosts.cpp
             rdma_devices_test.cpp secrets_test.cpp surroundings_test.cpp transport_test.cpp)
target_link_libraries(joining_test PRIVATE allfold_test_support)
set_tests_properties(joining_test PROPERTIES LABELS address)
