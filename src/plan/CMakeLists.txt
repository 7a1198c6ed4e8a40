allfold_layer(plan USES base SOURCES gpu_plan.cpp host_plan.cpp)
