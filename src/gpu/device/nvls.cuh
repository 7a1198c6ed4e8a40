// Sums that the NVSwitch makes, through multicast addresses. They need Hopper and CUDA 12.2; with
// less, nothing is written, and so the self-test fails.
#pragma once

#include "gpu/device/codec.cuh"
#include "gpu/device/copy.cuh"

namespace allfold::gpu {

#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1202

#define ALLFOLD_LOAD_SUM(shape, sum, from)                                                   \
  asm volatile("multimem.ld_reduce.relaxed.sys.global.add." shape " {%0, %1, %2, %3}, [%4];" \
               : "=r"((sum).x), "=r"((sum).y), "=r"((sum).z), "=r"((sum).w)                  \
               : "l"(from)                                                                   \
               : "memory")

template <DataType Type>
__device__ __forceinline__ Vector load_sum(const std::byte* from) {
  Vector sum;
  if constexpr (Type == DataType::bfloat16) {
    ALLFOLD_LOAD_SUM("acc::f32.v4.bf16x2", sum, from);
  } else if constexpr (Type == DataType::float16) {
    ALLFOLD_LOAD_SUM("acc::f32.v4.f16x2", sum, from);
  } else if constexpr (Type == DataType::float32) {
    ALLFOLD_LOAD_SUM("v4.f32", sum, from);
  } else {
    double halves[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      asm volatile("multimem.ld_reduce.relaxed.sys.global.add.f64 %0, [%1];"
                   : "=d"(halves[i])
                   : "l"(from + i * sizeof(double))
                   : "memory");
    }
    memcpy(&sum, halves, sizeof sum);
  }
  return sum;
}

#undef ALLFOLD_LOAD_SUM

__device__ __forceinline__ void store_to_everyone(std::byte* to, Vector value) {
  asm volatile("multimem.st.relaxed.sys.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to),
               "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w)
               : "memory");
}

/// NVLS promises no particular NaN.
template <DataType Type>
__device__ __forceinline__ Vector with_contract_nans(Vector vector) {
  typename Pack<Type>::Word words[sizeof(Vector) / sizeof(typename Pack<Type>::Word)];
  memcpy(words, &vector, sizeof vector);
#pragma unroll
  for (auto& word : words) word = WordCodec<Type>::narrow(WordCodec<Type>::widen(word));
  memcpy(&vector, words, sizeof vector);
  return vector;
}

template <DataType Type>
__device__ __forceinline__ void nvls_sum_vectors(const protocol::NvlsSum& job) {
  // Each load is a round trip to every GPU, so several are in flight.
  constexpr unsigned depth = 4;
#pragma unroll 1
  for (unsigned first = threadIdx.x * sizeof(Vector); first < job.bytes;
       first += depth * block_vector_bytes) {
    Vector sums[depth] = {};
#pragma unroll
    for (unsigned i = 0; i < depth; ++i) {
      const unsigned at = first + i * block_vector_bytes;
      if (at < job.bytes) sums[i] = load_sum<Type>(job.from + at);
    }
#pragma unroll
    for (unsigned i = 0; i < depth; ++i) {
      const unsigned at = first + i * block_vector_bytes;
      if (at >= job.bytes) break;
      const Vector sum = with_contract_nans<Type>(sums[i]);
      if (job.to_everyone) {
        store_to_everyone(job.to + at, sum);
      } else {
        store_vector(job.to + at, sizeof sum, sum);
      }
    }
  }
}

inline __device__ __noinline__ void run_nvls_sum(protocol::NvlsSum job) {
  // The same memory is also reached by its ordinary addresses, before and after.
  asm volatile("fence.proxy.alias;" ::: "memory");
  switch (job.type) {
    case DataType::bfloat16: nvls_sum_vectors<DataType::bfloat16>(job); break;
    case DataType::float16: nvls_sum_vectors<DataType::float16>(job); break;
    case DataType::float32: nvls_sum_vectors<DataType::float32>(job); break;
    default: nvls_sum_vectors<DataType::float64>(job);
  }
  asm volatile("fence.proxy.alias;" ::: "memory");
}

#else

__device__ __forceinline__ void run_nvls_sum(protocol::NvlsSum /*job*/) {}

#endif

}  // namespace allfold::gpu
