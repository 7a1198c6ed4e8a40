// Refuses a GPU's memory in a call on the CPU.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "allfold/error.hpp"
#include "util/text.hpp"

namespace allfold::cpu {

/// The GPU that owns an address, if the CPU cannot read it.
using FindGpu = std::optional<int> (*)(const void* address);

class CpuBufferCheck {
 public:
  explicit CpuBufferCheck(FindGpu find_gpu) : find_gpu_(find_gpu) {}

  /// As `Backend::check_buffer`.
  void check(const char* argument, const void* data) {
    // Asking the driver takes longer than a small call. It maps GPU memory in 2 MiB regions.
    const std::uintptr_t region = 1 + (reinterpret_cast<std::uintptr_t>(data) >> 21U);
    std::uintptr_t& known = cpu_regions_[region % cpu_regions_.size()];
    if (known == region) return;
    if (const std::optional<int> gpu = find_gpu_(data)) {
      throw InvalidArgumentError(concat(argument, " at ", data, " is on cuda:", *gpu,
                                        ", but the communicator is on the cpu"));
    }
    known = region;
  }

 private:
  FindGpu find_gpu_;
  std::array<std::uintptr_t, 64> cpu_regions_{};
};

}  // namespace allfold::cpu
