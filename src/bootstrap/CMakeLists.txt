allfold_layer(bootstrap USES core)
