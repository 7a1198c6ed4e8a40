allfold_layer(core USES util)
