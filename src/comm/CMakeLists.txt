allfold_layer(comm USES control numeric plan host cuda net
  SOURCES arguments.cpp calls.cpp communicator.cpp descendants.cpp group.cpp group_run.cpp joining.cpp member.cpp
          launched.cpp memory.cpp options.cpp progress.cpp retry_check.cpp system.cpp unique_id.cpp
          failed_calls.cpp suspend.cpp)
target_compile_definitions(allfold_comm PRIVATE ALLFOLD_VERSION="${PROJECT_VERSION}")
