allfold_layer(numeric USES base)
