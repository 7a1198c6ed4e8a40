// The steps of gpu/device/norm_arithmetic.cuh for a block on the host.
#pragma once

#include <algorithm>
#include <cstring>
#include <span>
#include <vector>

#include "allfold/narrow_float.hpp"
#include "fake_cuda/block.hpp"
#include "numeric/rms_norm.hpp"

namespace allfold::fake {

class HostNormMath {
 public:
  using Vector = protocol::Vector;

  HostNormMath(HostBlock& block, DataType type) : block_(block), type_(type) {}

  [[nodiscard]] std::uint32_t element_bytes() const { return size_of(type_); }
  [[nodiscard]] Vector padding() const { return protocol::negative_zeros(type_); }
  [[nodiscard]] Vector add_residual(std::span<const Vector> inputs, Vector residual) const {
    return HostBlock::reduced(type_, Op::sum,
                              std::array{HostBlock::reduced(type_, Op::sum, inputs), residual});
  }
  [[nodiscard]] float squares(Vector vector) const {
    const std::vector<float> values = widened(vector);
    const auto square = [&](int i) { return numeric::multiply(values[i], values[i]); };
    return numeric::fold(static_cast<int>(values.size()), square, numeric::add<float>);
  }
  [[nodiscard]] float warp_sum(float value) const {
    const auto all = block_.from_lanes(numeric::bits_as<std::uint32_t>(value));
    const auto leaf = [&](int lane) { return numeric::bits_as<float>(all[lane]); };
    return numeric::fold(HostBlock::warp_lanes, leaf, numeric::add<float>);
  }
  [[nodiscard]] Vector normalized(Vector vector, float factor, Vector weight, float offset) const {
    std::vector<float> values = widened(vector);
    std::ranges::transform(values, widened(weight), values.begin(), [&](float value, float each) {
      return numeric::normalized(value, factor, each, offset);
    });
    return narrowed(values, type_);
  }
  [[nodiscard]] std::uint32_t largest(Vector vector) const {
    return numeric::magnitude_bits(std::ranges::max(widened(vector), {}, numeric::magnitude_bits));
  }
  [[nodiscard]] std::uint32_t warp_max(std::uint32_t value) const {
    return std::ranges::max(block_.from_lanes(value));
  }
  [[nodiscard]] Vector quantized(Vector vector, float inverse_scale) const {
    std::vector<float> values = widened(vector);
    for (float& value : values) value = numeric::multiply(value, inverse_scale);
    return narrowed(values, DataType::float8_e4m3);
  }
  void store_quantized(std::byte* to, Vector vector) const {
    block_.store(to, sizeof vector / element_bytes(), vector);
  }

 private:
  [[nodiscard]] std::vector<float> widened(Vector vector) const {
    std::vector<float> values(sizeof vector / element_bytes());
    if (type_ == DataType::float32) {
      std::memcpy(values.data(), &vector, sizeof vector);
    } else {
      widen(&vector, type_, values.data(), values.size());
    }
    return values;
  }
  static Vector narrowed(std::vector<float>& values, DataType type) {
    Vector vector{};
    if (type == DataType::float32) {
      std::ranges::transform(values, values.begin(), numeric::Format<DataType::float32>::narrow);
      std::memcpy(&vector, values.data(), sizeof vector);
    } else {
      narrow(values.data(), &vector, type, values.size());
    }
    return vector;
  }

  HostBlock& block_;
  DataType type_;
};

}  // namespace allfold::fake
