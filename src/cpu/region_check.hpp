#pragma once

#include <array>
#include <cstdint>

#include "cpu/backend.hpp"
#include "util/text.hpp"

namespace allfold::cpu {

/// Refuses GPU memory on a CPU communicator.
class RegionCheck {
 public:
  explicit RegionCheck(FindGpu find_gpu) : find_gpu_(find_gpu) {}

  void require_on_host(const char* argument, const void* data) {
    // Asking the driver takes longer than a small call. It maps GPU memory in 2 MiB regions.
    const std::uintptr_t region = 1 + (reinterpret_cast<std::uintptr_t>(data) >> 21U);
    std::uintptr_t& known = host_regions_[region % host_regions_.size()];
    if (known == region) return;
    if (const std::optional<int> gpu = find_gpu_(data)) {
      throw InvalidArgumentError(concat(argument, " at ", data, " is on cuda:", *gpu,
                                        ", but the communicator is on the cpu"));
    }
    known = region;
  }

 private:
  FindGpu find_gpu_;
  std::array<std::uintptr_t, 64> host_regions_{};
};

}  // namespace allfold::cpu
