// The steps of the fused RMSNorm on vectors in registers, and across a warp.
#pragma once

#include <cstdint>

#include "gpu/device/arithmetic.cuh"
#include "gpu/device/copy.cuh"
#include "gpu/launch/kernels.hpp"
#include "numeric/rms_norm.hpp"

namespace allfold::gpu {

/// The elements of a vector, widened.
template <DataType Type>
struct WideVector {
  static constexpr int in_word = Pack<Type>::size;
  static constexpr int size = 4 * in_word;

  __device__ __forceinline__ static WideVector of(Vector vector) {
    WideVector wide;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const Pack<Type> pack = WordCodec<Type>::widen(word_of<std::uint32_t>(vector, word));
#pragma unroll
      for (int i = 0; i < in_word; ++i) wide.values[word * in_word + i] = pack.values[i];
    }
    return wide;
  }

  /// As elements of type `To`, from the first word on.
  template <DataType To = Type>
  [[nodiscard]] __device__ __forceinline__ Vector narrowed() const {
    constexpr int each = Pack<To>::size;
    std::uint32_t words[4] = {};
#pragma unroll
    for (int word = 0; word < size / each; ++word) {
      Pack<To> pack;
#pragma unroll
      for (int i = 0; i < each; ++i) pack.values[i] = values[word * each + i];
      words[word] = WordCodec<To>::narrow(pack);
    }
    return {words[0], words[1], words[2], words[3]};
  }

  __device__ __forceinline__ WideVector operator+(WideVector other) const {
#pragma unroll
    for (int i = 0; i < size; ++i) other.values[i] = numeric::add(values[i], other.values[i]);
    return other;
  }

  float values[size];
};

struct Plus {
  __device__ __forceinline__ float operator()(float a, float b) const { return numeric::add(a, b); }
  template <DataType Type>
  __device__ __forceinline__ auto operator()(WideVector<Type> a, WideVector<Type> b) const {
    return a + b;
  }
};

/// `T(a + b)`. Float32 has more than twice the digits of a 16-bit type, so to round twice by way of
/// it is the same as to round once, which Hopper does for two elements at a time.
template <DataType Type>
__device__ __forceinline__ Vector narrow_sum(Vector a, Vector b) {
#if __CUDA_ARCH__ >= 900
  if constexpr (size_of(Type) == 2) {
    const auto add = [](std::uint32_t left, std::uint32_t right) {
      if constexpr (Type == DataType::bfloat16) {
        asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(left) : "r"(right));
      } else {
        asm("add.rn.f16x2 %0, %0, %1;" : "+r"(left) : "r"(right));
      }
      return left;
    };
    return {add(a.x, b.x), add(a.y, b.y), add(a.z, b.z), add(a.w, b.w)};
  } else
#endif
    return (WideVector<Type>::of(a) + WideVector<Type>::of(b)).narrowed();
}

template <DataType Type, int Most>
__device__ __forceinline__ WideVector<Type> wide_sum(const Vector (&inputs)[Most]) {
  return numeric::fold_fixed<Most>([&](int i) { return WideVector<Type>::of(inputs[i]); }, Plus{});
}

template <DataType Type, int Most>
__device__ __forceinline__ Vector sum_of(const Vector (&inputs)[Most]) {
  if constexpr (Most == 2) {
    return narrow_sum<Type>(inputs[0], inputs[1]);
  } else {
    return wide_sum<Type>(inputs).narrowed();
  }
}

template <DataType Type>
__device__ __forceinline__ float squares_of(Vector vector) {
  const auto wide = WideVector<Type>::of(vector);
  const auto square = [&](int i) { return numeric::multiply(wide.values[i], wide.values[i]); };
  return numeric::fold_fixed<WideVector<Type>::size>(square, Plus{});
}

template <DataType Type>
__device__ __forceinline__ Vector normalized(Vector vector, float factor, Vector weight,
                                             float offset) {
  auto wide = WideVector<Type>::of(vector);
  const auto weights = WideVector<Type>::of(weight);
#pragma unroll
  for (int i = 0; i < wide.size; ++i)
    wide.values[i] = numeric::normalized(wide.values[i], factor, weights.values[i], offset);
  return wide.narrowed();
}

/// The greatest `magnitude_bits` of the first `count` elements.
template <DataType Type>
__device__ __forceinline__ std::uint32_t largest_of(Vector vector,
                                                    unsigned count = WideVector<Type>::size) {
  const auto wide = WideVector<Type>::of(vector);
  std::uint32_t largest = 0;
#pragma unroll
  for (unsigned i = 0; i < wide.size; ++i)
    largest = max(largest, i < count ? numeric::magnitude_bits(wide.values[i]) : 0);
  return largest;
}

template <DataType Type>
__device__ __forceinline__ Vector quantized(Vector vector, float inverse_scale) {
  auto wide = WideVector<Type>::of(vector);
#pragma unroll
  for (float& value : wide.values) value = numeric::multiply(value, inverse_scale);
  return wide.template narrowed<DataType::float8_e4m3>();
}

/// Every lane gets the tree sum, since an addition's operands may change places.
__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (unsigned distance = 1; distance < warp_threads; distance *= 2)
    value = numeric::add(value, __shfl_xor_sync(~0U, value, distance));
  return value;
}

__device__ __forceinline__ std::uint32_t warp_max(std::uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(~0U, value);
#else
  for (unsigned distance = 1; distance < warp_threads; distance *= 2)
    value = max(value, __shfl_xor_sync(~0U, value, distance));
  return value;
#endif
}

/// The arithmetic for one type, as `algorithms::SplitRowCall` takes them.
template <DataType Type>
struct NormMath {
  __device__ static constexpr std::uint32_t element_bytes() { return size_of(Type); }
  __device__ static constexpr Vector padding() { return protocol::negative_zeros(Type); }
  template <int Most>
  __device__ static Vector add_residual(const Vector (&inputs)[Most], Vector residual) {
    return narrow_sum<Type>(sum_of<Type>(inputs), residual);
  }
  __device__ static float squares(Vector value) { return squares_of<Type>(value); }
  __device__ static float warp_sum(float value) { return gpu::warp_sum(value); }
  __device__ static Vector normalized(Vector value, float factor, Vector weight, float offset) {
    return gpu::normalized<Type>(value, factor, weight, offset);
  }
  __device__ static std::uint32_t largest(Vector value) { return largest_of<Type>(value); }
  __device__ static std::uint32_t warp_max(std::uint32_t value) { return gpu::warp_max(value); }
  __device__ static Vector quantized(Vector value, float inverse_scale) {
    return gpu::quantized<Type>(value, inverse_scale);
  }
  __device__ static void store_quantized(std::byte* to, Vector value) {
    store_global<sizeof value / size_of(Type)>(to, value);
  }
};

}  // namespace allfold::gpu
