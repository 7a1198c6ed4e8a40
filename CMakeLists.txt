cmake_minimum_required(VERSION 3.22)
project(allfold VERSION 0.1.0 DESCRIPTION "Exact, fast collective communication" LANGUAGES CXX)

set(ALLFOLD_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF or AUTO")
set(ALLFOLD_SANITIZE "" CACHE STRING "Sanitizers, such as thread or address,undefined")
option(ALLFOLD_PYTHON "Build the Python package" OFF)
option(ALLFOLD_TESTS "Build the tests" OFF)
option(ALLFOLD_WERROR "Treat warnings as errors" OFF)

list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)
include(GNUInstallDirs)
include(Flags)
include(Cuda)
include(Layers)
include(Install)
find_package(Threads REQUIRED)

add_subdirectory(src)
add_subdirectory(src/bench)
allfold_install_library()

if(ALLFOLD_PYTHON)
  add_subdirectory(bindings/python)
endif()

if(ALLFOLD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
