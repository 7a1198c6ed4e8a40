# It uses no other layer: only the public API and, for streams of its own, CUDA.
set(sources arbiter.cpp arrival.cpp claim.cpp delegate.cpp dispatcher.cpp link.cpp manager.cpp
            roster.cpp runner.cpp slab.cpp table.cpp team.cpp threads.cpp wire.cpp)
if(ALLFOLD_HAS_CUDA)
  list(APPEND sources gpu.cpp)
  allfold_layer(keyed LIBRARIES CUDA::cudart_static SOURCES ${sources} moves.cu)
  set(flags -Xfatbin=-compress-all $<$<BOOL:${ALLFOLD_WERROR}>:-Werror=all-warnings>)
  target_compile_options(allfold_keyed PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
  set_source_files_properties(moves.cu PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
else()
  list(APPEND sources no_gpu.cpp)
  allfold_layer(keyed SOURCES ${sources})
endif()

# As one file it compiles in a third of the time. The second target is never built: it gives
# developers' tools a command for each file.
set_target_properties(allfold_keyed PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
if(ALLFOLD_TESTS)
  add_library(allfold_keyed_apart OBJECT EXCLUDE_FROM_ALL ${sources})
  target_include_directories(allfold_keyed_apart PRIVATE
                             $<TARGET_PROPERTY:allfold_keyed,INCLUDE_DIRECTORIES>)
endif()
