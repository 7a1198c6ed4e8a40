allfold_layer(algorithms USES plan protocol SOURCES placement.cpp prepare.cpp)
