allfold_layer(plan USES core EXCLUDE ^planner/)
set_target_properties(allfold_plan PROPERTIES UNITY_BUILD OFF)
