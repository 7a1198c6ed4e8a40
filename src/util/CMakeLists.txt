allfold_layer(util)

# For code outside the library. It gets the headers and its own hidden copy of text.cpp. The other
# sources keep state that a process must have only once, so a use of them does not link.
add_library(allfold_helpers STATIC text.cpp)
target_include_directories(allfold_helpers PUBLIC ${PROJECT_BINARY_DIR}/layers/util)
target_link_libraries(allfold_helpers PRIVATE allfold_warnings)
