// A CPU rank's buffers need no staging, so its reducer does all work at once.
#pragma once

#include <array>
#include <cstring>
#include <new>

#include "allfold/error.hpp"
#include "cpu/backend.hpp"
#include "numeric/partials.hpp"
#include "util/text.hpp"

namespace allfold::cpu {

class CpuReducer final : public Reducer {
 public:
  CpuReducer(InstructionSet instruction_set, FindGpu find_gpu)
      : instruction_set_(instruction_set), find_gpu_(find_gpu) {}

  void check_buffer(const char* argument, const void* data, std::size_t /*bytes*/) override {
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

  [[nodiscard]] std::shared_ptr<std::byte> allocate(std::size_t bytes) const override {
    constexpr std::align_val_t cache_line{64};
    return {static_cast<std::byte*>(operator new(bytes, cache_line)),
            [](std::byte* memory) { operator delete(memory, cache_line); }};
  }

  bool copy(void* to, const void* from, std::size_t bytes, Stream /*stream*/) const override {
    if (to != from) std::memcpy(to, from, bytes);
    return false;
  }

  [[nodiscard]] bool fold(const Call& call, int ranks, std::span<const FoldBuffer> inputs,
                          FoldBuffer output, std::size_t count) const override {
    numeric::fold_partials(instruction_set_, call, ranks, inputs, output, count);
    return false;
  }

 private:
  InstructionSet instruction_set_;
  FindGpu find_gpu_;
  std::array<std::uintptr_t, 64> cpu_regions_{};
};

}  // namespace allfold::cpu
