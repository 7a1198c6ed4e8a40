allfold_layer(cpu USES health numeric plan)
