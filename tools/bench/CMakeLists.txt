# The benchmark uses the library as any program does: it sees the public headers and its own,
# and the helpers of src/util that keep no state.
set(view ${PROJECT_BINARY_DIR}/layers/bench)
file(MAKE_DIRECTORY ${view})
file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${view}/bench SYMBOLIC)

add_library(allfold_bench SHARED
  control.cpp cpu_runtime.cpp entry.cpp libraries/allfold.cpp libraries/cpu_floor.cpp
  libraries/floor.cpp libraries/gloo.cpp libraries/mpi.cpp libraries/nccl.cpp library_threads.cpp
  plan.cpp reference.cpp rotation.cpp settings.cpp sweep.cpp timer.cpp work.cpp)
if(ALLFOLD_HAS_CUDA)
  target_sources(allfold_bench PRIVATE gpu_runtime.cu)
  set_source_files_properties(gpu_runtime.cu PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
else()
  target_sources(allfold_bench PRIVATE no_gpu_runtime.cpp)
endif()
target_include_directories(allfold_bench PUBLIC ${view})
target_link_libraries(allfold_bench PUBLIC allfold
                      PRIVATE allfold_helpers allfold_warnings Threads::Threads ${CMAKE_DL_LIBS})
# Its CUDA runtime must not show through to a peer that has its own.
target_link_options(allfold_bench PRIVATE LINKER:--exclude-libs,ALL)

add_executable(allfold-bench main.cpp)
target_link_libraries(allfold-bench PRIVATE allfold_bench allfold_warnings)

allfold_ship(allfold_bench)
allfold_ship(allfold-bench)
set_property(TARGET allfold-bench APPEND PROPERTY INSTALL_RPATH $ORIGIN)
