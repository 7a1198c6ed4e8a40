find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
             ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir RESULT_VARIABLE missing
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(missing)
  message(FATAL_ERROR "ALLFOLD_PYTHON needs nanobind: ${Python_EXECUTABLE} -m pip install nanobind")
endif()
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(allfold_python STABLE_ABI NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE
  accumulator.cpp call.cpp collectives.cpp communicator.cpp groups.cpp interpreter.cpp
  known_arrays.cpp manager.cpp memory.cpp module.cpp status.cpp)
target_link_libraries(allfold_python PRIVATE allfold allfold_helpers allfold_warnings)
# A RUNPATH would hide the interpreter's RPATH. Under conda, that would load the system's C++
# library in place of the environment's, and break every later import that needs the newer one.
target_link_options(allfold_python PRIVATE LINKER:--disable-new-dtags)

# <build>/python/allfold is the wheel's layout, made of links, so Python edits need no rebuild.
set(package ${PROJECT_BINARY_DIR}/python/allfold)
set(sources ${PROJECT_SOURCE_DIR}/python/allfold)
file(MAKE_DIRECTORY ${package})
file(GLOB entries CONFIGURE_DEPENDS RELATIVE ${sources} ${sources}/*)
list(REMOVE_ITEM entries __pycache__)
foreach(entry IN LISTS entries)
  file(CREATE_LINK ${sources}/${entry} ${package}/${entry} SYMBOLIC)
endforeach()
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/include ${package}/include SYMBOLIC)
file(CREATE_LINK ../../lib ${package}/lib SYMBOLIC)
file(CREATE_LINK ../../libexec ${package}/libexec SYMBOLIC)

set_target_properties(allfold_python PROPERTIES OUTPUT_NAME _core
                      LIBRARY_OUTPUT_DIRECTORY ${package}
                      BUILD_RPATH_USE_ORIGIN ON INSTALL_RPATH $ORIGIN/lib)
get_property(shipped GLOBAL PROPERTY ALLFOLD_SHIPPED)
if(shipped)
  add_dependencies(allfold_python ${shipped})
endif()
if(SKBUILD)
  install(TARGETS allfold_python LIBRARY DESTINATION .)
endif()
