allfold_layer(cuda USES control numeric SOURCES absent.cpp)
