# Lowest layer first. A layer sees the headers of those that it uses, and no others.
foreach(layer IN ITEMS util core numeric plan bootstrap health transport cpu gpu multihost comm
                       keyed)
  add_subdirectory(${layer})
endforeach()

# A small call passes small structures along. Vectorised, their copies stall on store forwarding.
# It also depends on inlining, which GCC by default stops once a unit has grown by 40%, so that
# unrelated code would slow it down.
foreach(layer IN ITEMS plan cpu comm)
  target_compile_options(
    allfold_${layer} PRIVATE -fno-tree-vectorize -fno-plt -fno-semantic-interposition
                             $<$<CXX_COMPILER_ID:GNU>:--param=inline-unit-growth=200>)
endforeach()

get_property(objects GLOBAL PROPERTY ALLFOLD_OBJECTS)
get_property(libraries GLOBAL PROPERTY ALLFOLD_LIBRARIES)

add_library(allfold SHARED ${objects})
add_library(allfold::allfold ALIAS allfold)
target_compile_features(allfold PUBLIC cxx_std_20)
target_include_directories(allfold PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                          $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(allfold PRIVATE ${libraries} Threads::Threads ${CMAKE_DL_LIBS})
# Static libraries, CUDA's runtime above all, must not show through to the application's own.
# The library's threads and fork handler outlive a dlclose, so it stays loaded.
target_link_options(allfold PRIVATE LINKER:--exclude-libs,ALL LINKER:-z,nodelete)
set_target_properties(allfold PROPERTIES LINKER_LANGUAGE CXX SOVERSION ${PROJECT_VERSION_MAJOR}
                                         LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

# The same code with its insides visible, for tests.
add_library(allfold_internal STATIC EXCLUDE_FROM_ALL ${objects})
target_include_directories(allfold_internal PUBLIC ${PROJECT_SOURCE_DIR}/include
                                                   ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(allfold_internal PUBLIC ${libraries} Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(allfold_internal PROPERTIES LINKER_LANGUAGE CXX)
