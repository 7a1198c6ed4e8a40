// How a kernel reads its list of work.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/launch/kernels.hpp"

namespace allfold::gpu {

template <class T, std::size_t Capacity>
__device__ __forceinline__ T read_payload(const PayloadOf<Capacity>& payload, std::size_t offset) {
  if (payload.uploaded != nullptr) return *reinterpret_cast<const T*>(payload.uploaded + offset);
  return *reinterpret_cast<const T*>(payload.bytes + offset);
}

inline constexpr unsigned assignment_words = sizeof(Assignment) / sizeof(std::uint64_t);

template <std::size_t Capacity>
__device__ __forceinline__ bool is_assigned(const PayloadOf<Capacity>& payload, std::size_t at) {
  const unsigned first =
      read_payload<std::uint16_t>(payload, at + offsetof(Assignment, first_block));
  return blockIdx.x - first <
         read_payload<std::uint16_t>(payload, at + offsetof(Assignment, blocks));
}

/// Brings an assignment into shared memory, where it costs no registers.
template <std::size_t Capacity>
__device__ __forceinline__ const Assignment& fetch(const PayloadOf<Capacity>& payload,
                                                   std::size_t at) {
  __shared__ std::uint64_t words[assignment_words];
  auto& assignment = *reinterpret_cast<Assignment*>(words);
  __syncthreads();
  if (threadIdx.x < assignment_words) {
    words[threadIdx.x] = read_payload<std::uint64_t>(payload, at + threadIdx.x * sizeof words[0]);
  }
  __syncthreads();
  if (assignment.uneven_at != 0) {
    if (threadIdx.x == 0) {
      assignment.task.route.uneven =
          reinterpret_cast<const ByteRange*>(payload.start() + assignment.uneven_at);
    }
    __syncthreads();
  }
  return assignment;
}

}  // namespace allfold::gpu
