# It uses no other layer: only the public API and, for streams of its own, CUDA.
set(sources arbiter.cpp arrival.cpp claim.cpp delegate.cpp dispatcher.cpp link.cpp manager.cpp
            runner.cpp slab.cpp table.cpp team.cpp threads.cpp wire.cpp)
if(NOT ALLFOLD_HAS_CUDA)
  allfold_layer(keyed SOURCES ${sources} no_gpu.cpp)
  return()
endif()

allfold_layer(keyed LIBRARIES CUDA::cudart_static SOURCES ${sources} gpu.cpp moves.cu)
set(flags -Xfatbin=-compress-all $<$<BOOL:${ALLFOLD_WERROR}>:-Werror=all-warnings>)
target_compile_options(allfold_keyed PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
