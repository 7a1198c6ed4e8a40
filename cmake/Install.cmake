# The install tree, for `find_package(allfold)`. A wheel holds the same tree inside the package.
include(CMakePackageConfigHelpers)

function(allfold_install_library)
  if(SKBUILD)
    # A wheel cannot hold links.
    set(namelink NAMELINK_SKIP)
  endif()
  set(package ${CMAKE_INSTALL_LIBDIR}/cmake/allfold)
  install(TARGETS allfold EXPORT allfold LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR} ${namelink})
  install(TARGETS allfold_nccl EXPORT allfold
          LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/allfold ${namelink})
  install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/ DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  install(EXPORT allfold NAMESPACE allfold:: FILE allfold-config.cmake DESTINATION ${package})
  write_basic_package_version_file(${PROJECT_BINARY_DIR}/allfold-config-version.cmake
                                   COMPATIBILITY SameMajorVersion)
  install(FILES ${PROJECT_BINARY_DIR}/allfold-config-version.cmake DESTINATION ${package})
endfunction()

# allfold_ship(<target>): a program or module that the Python package runs from libexec/allfold.
function(allfold_ship target)
  set(folder libexec/allfold)
  file(RELATIVE_PATH library ${CMAKE_INSTALL_PREFIX}/${folder} ${CMAKE_INSTALL_FULL_LIBDIR})
  set_target_properties(${target} PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${folder}
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${folder}
    INSTALL_RPATH $ORIGIN/${library})
  install(TARGETS ${target} DESTINATION ${folder})
  set_property(GLOBAL APPEND PROPERTY ALLFOLD_SHIPPED ${target})
endfunction()
