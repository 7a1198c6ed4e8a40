allfold_layer(util)
