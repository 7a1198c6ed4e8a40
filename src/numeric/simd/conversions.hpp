// Between a narrow float type and float32, with the elements in their order.
#pragma once

#include <cstddef>
#include <cstring>

#include "numeric/simd/codec.hpp"

namespace allfold::numeric::ALLFOLD_SIMD {

template <DataType Type>
class Conversions {
 public:
  static void widen(const std::byte* from, std::byte* to, std::size_t count) {
    each_vector<narrow_bytes, sizeof(float)>(from, to, count, [](const std::byte* bytes) {
      return in_order(VectorCodec<Type>::widen(bytes) * (1 / VectorCodec<Type>::scale));
    });
  }

  static void narrow(const std::byte* from, std::byte* to, std::size_t count) {
    each_vector<sizeof(float), narrow_bytes>(from, to, count, [](const std::byte* bytes) {
      Wide wide = in_codec_order(load<Wide>(bytes)) * VectorCodec<Type>::scale;
      if constexpr (narrow_bytes == 1) wide = round_to_odd(wide);
      return VectorCodec<Type>::narrow(wide);
    });
  }

 private:
  using Wide = decltype(VectorCodec<Type>::widen(nullptr));
  using Two = VectorPair<Floats>;
  using Four = VectorPair<Two>;

  static constexpr std::size_t narrow_bytes = size_of(Type);
  static constexpr bool pairs_are_in_order = halves_keep_order && Type != DataType::bfloat16;

  template <std::size_t FromBytes, std::size_t ToBytes, class Convert>
  [[gnu::flatten]] static void each_vector(const std::byte* from, std::byte* to, std::size_t count,
                                           Convert convert) {
    constexpr std::size_t elements = vector_bytes / narrow_bytes;
    std::size_t at = 0;
    for (; at + elements <= count; at += elements)
      store(to + at * ToBytes, convert(from + at * FromBytes));
    if (at == count) return;
    std::byte padded[elements * FromBytes]{};
    std::memcpy(padded, from + at * FromBytes, (count - at) * FromBytes);
    const auto converted = convert(padded);
    std::memcpy(to + at * ToBytes, &converted, (count - at) * ToBytes);
  }

  static Two in_order(Two pair) { return pairs_are_in_order ? pair : interleave(pair); }
  static Two in_codec_order(Two pair) { return pairs_are_in_order ? pair : separate(pair); }

  // A codec of bytes has the even elements in its first pair, and the odd ones in its second.
  static Four in_order(Four all) {
    const Two even = in_order(all.first);
    const Two odd = in_order(all.second);
    return {interleave({even.first, odd.first}), interleave({even.second, odd.second})};
  }
  static Four in_codec_order(Four all) {
    const Two low = separate(all.first);
    const Two high = separate(all.second);
    return {in_codec_order(Two{low.first, high.first}),
            in_codec_order(Two{low.second, high.second})};
  }
};

}  // namespace allfold::numeric::ALLFOLD_SIMD
