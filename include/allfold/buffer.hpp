// Typed views of the caller's memory.
#pragma once

#include <concepts>
#include <cstddef>
#include <iterator>
#include <type_traits>

#include "allfold/narrow_float.hpp"
#include "allfold/types.hpp"

namespace allfold {

/// Maps a C++ type to its DataType. Specialise it for your own, such as CUDA's `__half`.
template <class T>
struct DataTypeOf;

template <DataType Type>
using DataTypeIs = std::integral_constant<DataType, Type>;

template <>
struct DataTypeOf<bool> : DataTypeIs<DataType::boolean> {};
template <>
struct DataTypeOf<std::byte> : DataTypeIs<DataType::uint8> {};
template <>
struct DataTypeOf<float> : DataTypeIs<DataType::float32> {};
template <>
struct DataTypeOf<double> : DataTypeIs<DataType::float64> {};
template <DataType Type>
struct DataTypeOf<NarrowFloat<Type>> : DataTypeIs<Type> {};
template <std::integral T>
requires(sizeof(T) <= 8) struct DataTypeOf<T> {
  static constexpr DataType value = [] {
    constexpr bool sign = std::is_signed_v<T>;
    switch (sizeof(T)) {
      case 1: return sign ? DataType::int8 : DataType::uint8;
      case 2: return sign ? DataType::int16 : DataType::uint16;
      case 4: return sign ? DataType::int32 : DataType::uint32;
      default: return sign ? DataType::int64 : DataType::uint64;
    }
  }();
};

template <class T>
inline constexpr DataType data_type_of = DataTypeOf<std::remove_cv_t<T>>::value;

/// A span, vector, array or other contiguous range of a known type whose data converts to `Void*`.
template <class Range, class Void>
concept RangeOf = requires(Range& range) {
  { std::data(range) } -> std::convertible_to<Void*>;
  std::size(range);
  DataTypeOf<std::remove_cvref_t<decltype(*std::data(range))>>::value;
};

/// `count` elements of `type` at `data`, in host or GPU memory. It owns nothing.
template <class Void>
struct BasicBuffer {
  /// No buffer: for the side that a call ignores on this rank, such as a non-root's in `gather`.
  constexpr BasicBuffer() = default;
  constexpr BasicBuffer(Void* first, std::size_t elements, DataType element_type)
      : data(first), count(elements), type(element_type) {}
  template <class T>
  requires std::convertible_to<T*, Void*>
  constexpr BasicBuffer(T* first, std::size_t elements)
      : BasicBuffer(first, elements, data_type_of<T>) {}
  template <RangeOf<Void> Range>
  constexpr BasicBuffer(Range&& range)  // NOLINT(bugprone-forwarding-reference-overload)
      : BasicBuffer(std::data(range), std::size(range)) {}
  template <class Other>
  requires std::convertible_to<Other*, Void*>
  constexpr BasicBuffer(const BasicBuffer<Other>& other)
      : BasicBuffer(other.data, other.count, other.type) {}

  [[nodiscard]] constexpr std::size_t bytes() const { return count * size_of(type); }

  Void* data = nullptr;
  std::size_t count = 0;
  DataType type = DataType::uint8;
};

using Buffer = BasicBuffer<void>;
using ConstBuffer = BasicBuffer<const void>;

}  // namespace allfold
