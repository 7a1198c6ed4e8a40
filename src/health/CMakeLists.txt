allfold_layer(health USES bootstrap numeric)
