allfold_layer(multihost USES health plan transport)
