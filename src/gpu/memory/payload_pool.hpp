// Pinned host memory for a payload that is too long to upload. Kernels read it where it is.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "gpu/launch/sequence.hpp"

namespace allfold::gpu {

/// It is used again once nobody holds it and the GPU has passed `read`.
struct PinnedPayload {
  std::byte* data = nullptr;
  std::size_t capacity = 0;
  Event read;
};

/// A copy of `work`, for `gpu`, which is current. It never waits for the GPU.
std::shared_ptr<const PinnedPayload> pin_payload(const GpuDevice& gpu,
                                                 std::span<const std::byte> work);

}  // namespace allfold::gpu
