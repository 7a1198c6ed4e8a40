allfold_layer(plan USES base SOURCES gpu_plan.cpp host_plan.cpp)
set_target_properties(allfold_plan PROPERTIES UNITY_BUILD OFF)
