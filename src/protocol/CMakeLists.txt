allfold_layer(protocol USES base numeric)
