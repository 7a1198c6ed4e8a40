# allfold_layer(<name> [USES <layer>...] [EXCLUDE <regex>] [LIBRARIES <library>...])
#
# Makes the target allfold_<name> from the .cpp files under src/<name>, as part of the library. Its
# include path holds links to its own folder and to those that it uses, so an include that points
# up or across the layers does not compile.
function(allfold_layer name)
  cmake_parse_arguments(ARG "" EXCLUDE "USES;LIBRARIES" ${ARGN})
  set(target allfold_${name})
  set(view ${PROJECT_BINARY_DIR}/layers/${name})
  file(MAKE_DIRECTORY ${view})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${view}/${name} SYMBOLIC)
  list(TRANSFORM ARG_USES PREPEND allfold_)

  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp)
  if(ARG_EXCLUDE)
    list(FILTER sources EXCLUDE REGEX ${ARG_EXCLUDE})
  endif()
  add_library(${target} OBJECT ${sources})
  target_include_directories(${target} PUBLIC ${view} ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(${target} PUBLIC ${ARG_USES} PRIVATE allfold_warnings ${ARG_LIBRARIES})
  set_property(GLOBAL APPEND PROPERTY ALLFOLD_OBJECTS $<TARGET_OBJECTS:${target}>)
  set_property(GLOBAL APPEND PROPERTY ALLFOLD_LIBRARIES ${ARG_LIBRARIES})
endfunction()
