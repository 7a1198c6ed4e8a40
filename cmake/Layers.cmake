# allfold_layer(<name> [USES <layer>...] [SOURCES <file>...] [LIBRARIES <library>...])
#
# Makes the target allfold_<name> from the folder src/<name>, as part of the library. Its include
# path holds links to its own folder and to those that it uses, so an include that points up or
# across the layers does not compile.
function(allfold_layer name)
  cmake_parse_arguments(ARG "" "" "USES;SOURCES;LIBRARIES" ${ARGN})
  set(target allfold_${name})
  set(view ${PROJECT_BINARY_DIR}/layers/${name})
  file(MAKE_DIRECTORY ${view})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${view}/${name} SYMBOLIC)
  list(TRANSFORM ARG_USES PREPEND allfold_)

  if(ARG_SOURCES)
    add_library(${target} OBJECT ${ARG_SOURCES})
    set(scope PUBLIC)
    target_link_libraries(${target} PRIVATE allfold_warnings ${ARG_LIBRARIES})
    set_property(GLOBAL APPEND PROPERTY ALLFOLD_OBJECTS $<TARGET_OBJECTS:${target}>)
    set_property(GLOBAL APPEND PROPERTY ALLFOLD_LIBRARIES ${ARG_LIBRARIES})
  else()
    add_library(${target} INTERFACE)
    set(scope INTERFACE)
  endif()
  target_include_directories(${target} ${scope} ${view} ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(${target} ${scope} ${ARG_USES})
endfunction()
