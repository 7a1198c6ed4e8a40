#pragma once

#include <cstddef>

#include "gpu/launch/kernels.hpp"

namespace allfold::gpu {

template <class T>
__device__ __forceinline__ T read_payload(const Payload& payload, std::size_t offset) {
  if (payload.uploaded != nullptr) return *reinterpret_cast<const T*>(payload.uploaded + offset);
  return *reinterpret_cast<const T*>(payload.bytes + offset);
}

}  // namespace allfold::gpu
