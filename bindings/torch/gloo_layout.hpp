// What PyTorch reads of a back end that it takes for its own Gloo.
#pragma once

#include <array>
#include <cstddef>

namespace allfold::pytorch {

/// If a group is called "gloo", DDP's logger casts its back end to ProcessGroupGloo, unchecked, and
/// reads `options_->threads`. That pointer is among the first members after c10d::Backend, at a
/// place that varies with the release, and Gloo's headers are not shipped. So this base stands
/// there, and each of its pointers leads to Gloo's default number of threads at every offset.
class GlooLayout {
  template <std::size_t size, class Value>
  static constexpr std::array<Value, size> filled(Value value) {
    std::array<Value, size> values{};
    values.fill(value);
    return values;
  }

  static inline const std::array<int, 256> options = filled<256>(2);
  [[maybe_unused]] std::array<const int*, 16> pointers_ = filled<16>(options.data());
};

}  // namespace allfold::pytorch
