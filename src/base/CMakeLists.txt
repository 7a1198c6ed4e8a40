allfold_layer(base SOURCES completion.cpp error.cpp names.cpp posix.cpp process.cpp settings.cpp
                           signature.cpp socket.cpp standard_descriptors.cpp text.cpp tuning.cpp)
