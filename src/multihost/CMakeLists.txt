allfold_layer(multihost USES cpu gpu health plan transport)
