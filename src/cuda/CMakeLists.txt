if(NOT ALLFOLD_HAS_CUDA)
  allfold_layer(cuda USES control numeric SOURCES absent.cpp)
  return()
endif()

allfold_layer(cuda USES algorithms control numeric LIBRARIES CUDA::cudart_static
              SOURCES allocator.cpp backend.cpp borrower.cpp crew.cpp driver.cpp enqueue.cpp
                      fused.cpp gpu.cpp group.cpp hold.cpp launcher.cpp lender.cpp links.cpp
                      memory.cpp multicast.cpp payload_pool.cpp pinned.cpp position.cpp promise.cpp
                      rest.cpp self_test.cpp sequence.cpp shared.cpp stager.cpp system.cpp tasks.cpp
                      exportable.cpp watchdog.cpp device/kernels.cu)
# A register spill is a warning, and so an error where warnings are.
set(flags --expt-relaxed-constexpr --threads=0 -Xptxas=--warn-on-spills -Xfatbin=-compress-all
          $<$<BOOL:${ALLFOLD_WERROR}>:-Werror=all-warnings>)
target_compile_options(allfold_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
set_source_files_properties(device/kernels.cu PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
