# It uses no other layer: only the public API and, for streams of its own, CUDA.
set(sources arbiter.cpp arrival.cpp budget.cpp claim.cpp delegate.cpp dispatcher.cpp link.cpp
            manager.cpp roster.cpp runner.cpp slab.cpp table.cpp team.cpp threads.cpp wire.cpp)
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
