// Vectors of the widest kind that the compiler's flags allow.
//
// This folder is compiled once for each instruction set, into the namespace ALLFOLD_SIMD. Its code
// must not call an inline function from outside that namespace, not even std::min: the linker
// keeps one copy of each, and might keep the AVX-512 one. A test checks the objects' symbols.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

namespace allfold::numeric::ALLFOLD_SIMD {

#if defined(__AVX512BW__)
inline constexpr std::size_t vector_bytes = 64;
#elif defined(__AVX2__)
inline constexpr std::size_t vector_bytes = 32;
#else
inline constexpr std::size_t vector_bytes = 16;
#endif

template <class Lane, std::size_t Size>
struct VectorOf {
  using Type [[gnu::vector_size(Size)]] = Lane;
};
template <class Lane, std::size_t Size = vector_bytes>
using Vector = typename VectorOf<Lane, Size>::Type;

using Bytes = Vector<std::uint8_t>;
using Shorts = Vector<std::uint16_t>;
using Words = Vector<std::uint32_t>;
using Floats = Vector<float>;
inline constexpr std::size_t float_lanes = vector_bytes / sizeof(float);

/// The same bits in other lanes.
template <class Lane, class V>
Vector<Lane> as(V vector) {
  return reinterpret_cast<Vector<Lane>>(vector);
}

template <class Lane>
Vector<Lane> splat(Lane value) {
  return value - Vector<Lane>{};
}

template <class V>
V lesser(V a, V b) {
  return a < b ? a : b;
}

template <class V>
V greater(V a, V b) {
  return a < b ? b : a;
}

/// What one vector becomes when its lanes double in width. Which lanes go where is up to whoever
/// widens and narrows it.
template <class V>
struct VectorPair {
  V first;
  V second;

  friend VectorPair operator+(VectorPair a, VectorPair b) {
    return {a.first + b.first, a.second + b.second};
  }
  friend VectorPair operator*(VectorPair a, VectorPair b) {
    return {a.first * b.first, a.second * b.second};
  }
  friend VectorPair operator*(VectorPair a, float b) { return {a.first * b, a.second * b}; }
  friend VectorPair operator/(VectorPair a, float b) { return {a.first / b, a.second / b}; }
};

// From a vector of even elements and one of odd ones to two in order, and back. The compiler makes
// one shuffle of each vector.

template <std::size_t... Lane>
VectorPair<Floats> interleave(VectorPair<Floats> pair, std::index_sequence<Lane...> /*lanes*/) {
  return {Floats{(Lane % 2 == 0 ? pair.first : pair.second)[Lane / 2]...},
          Floats{(Lane % 2 == 0 ? pair.first : pair.second)[(float_lanes + Lane) / 2]...}};
}
template <std::size_t... Lane>
VectorPair<Floats> separate(VectorPair<Floats> pair, std::index_sequence<Lane...> /*lanes*/) {
  constexpr std::size_t lanes = float_lanes;
  return {Floats{(2 * Lane < lanes ? pair.first : pair.second)[2 * Lane % lanes]...},
          Floats{(2 * Lane < lanes ? pair.first : pair.second)[2 * Lane % lanes + 1]...}};
}
inline VectorPair<Floats> interleave(VectorPair<Floats> pair) {
  return interleave(pair, std::make_index_sequence<float_lanes>{});
}
inline VectorPair<Floats> separate(VectorPair<Floats> pair) {
  return separate(pair, std::make_index_sequence<float_lanes>{});
}

template <class T>
T load(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void store(std::byte* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

}  // namespace allfold::numeric::ALLFOLD_SIMD
