allfold_layer(numeric USES core EXCLUDE ^simd/)
# Their divisions and scans are plain loops, which GCC leaves scalar at -O2.
set_source_files_properties(inspection.cpp partials.cpp PROPERTIES COMPILE_OPTIONS -ftree-vectorize)

# Builds `sources` for one instruction set, into the namespace of that name.
function(allfold_kernels set sources)
  set(target allfold_numeric_${set})
  add_library(${target} OBJECT ${sources})
  set_target_properties(${target} PROPERTIES UNITY_BUILD OFF)
  target_compile_definitions(${target} PRIVATE ALLFOLD_SIMD=${set})
  target_compile_options(${target} PRIVATE ${ARGN})
  target_include_directories(${target} PRIVATE
                             $<TARGET_PROPERTY:allfold_numeric,INTERFACE_INCLUDE_DIRECTORIES>)
  target_link_libraries(${target} PRIVATE allfold_warnings)
  set_property(GLOBAL APPEND PROPERTY ALLFOLD_OBJECTS $<TARGET_OBJECTS:${target}>)
endfunction()

set(kernels simd/kernels.cpp simd/row_kernels.cpp)
allfold_kernels(portable "${kernels}")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c)
  allfold_kernels(avx2 "${kernels}" -mavx2 -mf16c)
  allfold_kernels(avx512 "${kernels}" ${avx512})
  allfold_kernels(avx512_bf16 simd/float8_sums.cpp ${avx512} -mavx512vbmi -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  allfold_kernels(neon "${kernels}" -DALLFOLD_NEON)
endif()
