allfold_layer(multihost USES health numeric plan transport)
