allfold_layer(plan USES base SOURCES host_plan.cpp)
