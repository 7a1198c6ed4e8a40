allfold_layer(algorithms USES plan protocol SOURCES prepare.cpp)
