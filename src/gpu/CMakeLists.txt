if(NOT ALLFOLD_HAS_CUDA)
  # The simulator and the proxy need all but the last, and those use no CUDA.
  allfold_layer(gpu USES health numeric plan EXCLUDE .)
  target_sources(allfold_gpu PRIVATE launch/prepare.cpp launch/prepare_norm.cpp launch/schedules.cpp
                                     memory/registration_table.cpp runtime/absent.cpp
                                     runtime/mismatch.cpp)
  return()
endif()

allfold_layer(gpu USES health numeric plan LIBRARIES CUDA::cudart_static EXCLUDE absent)
set(kernels device/kernels.cu device/norm_kernels.cu device/observation_kernels.cu
            device/parts_kernels.cu device/zero_copy_kernel.cu)
# A register spill is a warning, and so an error where warnings are. Only the mixed kernel has some.
set_source_files_properties(${kernels} PROPERTIES COMPILE_OPTIONS -Xptxas=--warn-on-spills)
list(APPEND kernels device/mixed_kernel.cu)
target_sources(allfold_gpu PRIVATE ${kernels})
set(flags --expt-relaxed-constexpr --threads=0 -Xfatbin=-compress-all
          $<$<BOOL:${ALLFOLD_WERROR}>:-Werror=all-warnings>)
target_compile_options(allfold_gpu PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
set_source_files_properties(${kernels} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
