# It has a folder of its own, so that installing Allfold never replaces NCCL for other programs.
add_library(allfold_nccl SHARED calls.cpp comm.cpp ending.cpp failure.cpp group.cpp job.cpp
                                memory.cpp operators.cpp parameters.cpp queries.cpp set_up.cpp
                                unsupported.cpp)
add_library(allfold::nccl ALIAS allfold_nccl)
target_include_directories(allfold_nccl INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include/allfold/nccl>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}/allfold/nccl>)
target_compile_definitions(allfold_nccl PRIVATE ALLFOLD_NCCL_NO_CUDA_HEADERS)
# As in the core: vectorised, the copies of a call's small structures stall on store forwarding.
target_compile_options(allfold_nccl PRIVATE -fno-tree-vectorize -fno-plt)
target_link_libraries(allfold_nccl PRIVATE allfold allfold_helpers allfold_warnings Threads::Threads
                                           ${CMAKE_DL_LIBS})
# A RUNPATH would hide the program's RPATH. Preloaded into conda's Python, this library would then
# bring in the system's C++ library in place of the environment's newer one.
target_link_options(allfold_nccl PRIVATE LINKER:--disable-new-dtags LINKER:-z,nodelete
                    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(allfold_nccl PROPERTIES
  OUTPUT_NAME nccl EXPORT_NAME nccl SOVERSION 2
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/allfold
  BUILD_RPATH_USE_ORIGIN ON INSTALL_RPATH $ORIGIN/..)
set_property(GLOBAL APPEND PROPERTY ALLFOLD_SHIPPED allfold_nccl)
