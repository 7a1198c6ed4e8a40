allfold_layer(plan USES base
  SOURCES doubling.cpp gpu_plan.cpp gpu_selector.cpp halving.cpp host_plan.cpp moving.cpp
          net_plan.cpp traffic.cpp)
set_target_properties(allfold_plan PROPERTIES UNITY_BUILD OFF)
