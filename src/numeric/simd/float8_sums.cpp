// Tables that are looked up in registers take the place of conversions, which need two to three
// times the instructions.
#include "numeric/simd/float8_sums.hpp"

#include <immintrin.h>

#include <cstddef>
#include <cstdint>

#include "numeric/simd/float8_tables.hpp"
#include "numeric/simd/outputs.hpp"
#include "numeric/tree.hpp"

namespace allfold::numeric::avx512_bf16 {
namespace {

constexpr std::uint8_t sign_bit = 0x80;
constexpr std::uint8_t float8_nan = 0x7F;

template <class V>
__m512i raw(V vector) {
  return reinterpret_cast<__m512i>(vector);
}
Bytes bytes(__m512i vector) { return as<std::uint8_t>(vector); }

/// The entries that the low 6 bits of `index` name, and `rest` outside the lanes of `where`.
Bytes look_up_64(const std::uint8_t* table, Bytes index, __mmask64 where = ~__mmask64{0},
                 Bytes rest = Bytes{}) {
  return bytes(
      _mm512_mask_permutexvar_epi8(raw(rest), where, raw(index), _mm512_loadu_si512(table)));
}

/// Ignores the top bit of `index`.
Bytes look_up_128(const std::uint8_t* table, Bytes index) {
  return bytes(_mm512_permutex2var_epi8(_mm512_loadu_si512(table), raw(index),
                                        _mm512_loadu_si512(table + 64)));
}

/// An index from 192 counts as 64 less.
Bytes look_up_192(const std::uint8_t* table, Bytes index) {
  return look_up_64(table + 128, index, _mm512_movepi8_mask(raw(index)), look_up_128(table, index));
}

Bytes subtract_saturating(Bytes a, Bytes b) { return bytes(_mm512_subs_epu8(raw(a), raw(b))); }

template <class Reduce>
std::size_t each_vector(const Reduction& reduction, const Reduce& reduce) {
  const Outputs outputs(reduction);
  const std::size_t end = reduction.bytes - reduction.bytes % vector_bytes;
  const std::byte* const cold = reduction.cold_input;
  for (std::size_t at = 0; at != end; at += vector_bytes) {
    outputs.prefetch(cold, at);
    outputs.write(at, reduce(at));
  }
  return end;
}

/// Adds two ranks in byte lanes, and rounds the exact sum once. The contract rounds it to float32
/// first, but two values have too few bits for that to show.
template <DataType Type, Op Operator>
class TwoRanks {
 public:
  [[gnu::flatten]] static std::size_t reduce(const Reduction& reduction) {
    const std::byte* const left = reduction.inputs[0];
    const std::byte* const right = reduction.inputs[1];
    return each_vector(reduction, [=](std::size_t at) {
      return add(load<Bytes>(left + at), load<Bytes>(right + at));
    });
  }

 private:
  static constexpr TwoRankTables<Type, Operator> tables{};

  static Bytes add(Bytes a, Bytes b) {
    const Bytes a_signed_as_b = a ^ ((a ^ b) & sign_bit);
    const __mmask64 subtracts = _mm512_cmpneq_epu8_mask(raw(a_signed_as_b), raw(a));
    const __mmask64 a_is_greater = _mm512_cmpgt_epu8_mask(raw(a_signed_as_b), raw(b));
    const Bytes high = bytes(_mm512_mask_blend_epi8(a_is_greater, raw(b), raw(a)));
    const Bytes low = bytes(_mm512_mask_blend_epi8(a_is_greater, raw(a), raw(b)));

    const Bytes end = look_up_128(tables.binade_end, high);
    const Bytes nearness = subtract_saturating(look_up_128(tables.raised_position, low), end);
    const Bytes quarters =
        look_up_128(tables.greater, high) +
        look_up_64(tables.subtracted, nearness, subtracts, look_up_64(tables.added, nearness));
    const Bytes code =
        look_up_192(tables.code, subtract_saturating(end, look_up_128(tables.descent, quarters)));
    return code ^ ((code | high) & sign_bit);
  }
};

/// Turns the values into bfloat16, whose dot product with (1, 1) widens and adds two ranks at once.
template <DataType Type>
class ManyRanks {
 public:
  static constexpr int most_ranks = ManyRankTables<Type>::most_ranks;

  /// For up to `Limit` ranks, a power of two.
  template <int Limit>
  [[gnu::flatten, gnu::noinline]] static std::size_t reduce(const Reduction& reduction) {
    const std::byte* const* const inputs = reduction.inputs;
    const int ranks = reduction.ranks;
    return each_vector(reduction, [=](std::size_t at) {
      // Adding -0 changes nothing.
      const auto pair = [=](int index) {
        const int rank = 2 * index;
        return add(load<Bytes>(inputs[rank] + at),
                   rank + 1 < ranks ? load<Bytes>(inputs[rank + 1] + at) : splat(sign_bit));
      };
      return narrow(
          fold_up_to<Limit / 2>((ranks + 1) / 2, pair, [](Sums a, Sums b) { return a + b; }));
    });
  }

 private:
  /// Of every 16 elements, each vector has 4 in turn.
  using Sums = VectorPair<VectorPair<Floats>>;
  using Tables = ManyRankTables<Type>;
  static constexpr Tables tables{};

  static Floats add_halves(__m512i pairs) {
    const __m512i ones = _mm512_set1_epi16(0x3F80);
    return _mm512_dpbf16_ps(_mm512_set1_ps(-0.0F), reinterpret_cast<__m512bh>(pairs),
                            reinterpret_cast<__m512bh>(ones));
  }

  static VectorPair<Floats> add_neighbours(Bytes codes) {
    const __m512i low = raw(look_up_128(tables.low_byte, codes));
    const __m512i high = raw(look_up_128(tables.high_byte, codes) | (codes & sign_bit));
    return {add_halves(_mm512_unpacklo_epi8(low, high)),
            add_halves(_mm512_unpackhi_epi8(low, high))};
  }

  static Sums add(Bytes a, Bytes b) {
    return {add_neighbours(bytes(_mm512_unpacklo_epi8(raw(a), raw(b)))),
            add_neighbours(bytes(_mm512_unpackhi_epi8(raw(a), raw(b))))};
  }

  /// Leaves junk in the dropped bits. A sum that is a subnormal float8 is exact.
  static __m512i round_to_even(Floats sum) {
    constexpr int half = 1 << (Format<Type>::dropped_bits - 1);
    const __m512i bits = raw(sum);
    const __mmask16 is_no_even_tie = _mm512_test_epi32_mask(bits, _mm512_set1_epi32(3 * half - 1));
    return _mm512_mask_add_epi32(bits, is_no_even_tie, bits, _mm512_set1_epi32(half));
  }

  static Bytes pick(const std::uint8_t* places, __m512i first, __m512i second) {
    return bytes(_mm512_permutex2var_epi8(first, _mm512_loadu_si512(places), second));
  }

  static Shorts round_to_bfloat16(VectorPair<Floats> sums) {
    return as<std::uint16_t>(
        pick(tables.upper_halves, round_to_even(sums.first), round_to_even(sums.second)));
  }

  static Bytes narrow(Sums sums) {
    constexpr int shift = 7 - Tables::mantissa_bits;
    const Shorts first = round_to_bfloat16(sums.first);
    const Shorts second = round_to_bfloat16(sums.second);
    const Bytes sign = bytes(_mm512_packs_epi16(raw(first), raw(second))) & sign_bit;
    const Bytes result = pick(tables.lower_bytes, raw(first >> shift), raw(second >> shift));
    return result > Tables::infinite_result ? splat(float8_nan)
                                            : look_up_192(tables.code, result) | sign;
  }
};

}  // namespace

template <DataType Type, Op Operator>
std::size_t reduce_float8(const Reduction& reduction) {
  using Many = ManyRanks<Type>;
  if (reduction.ranks == 2) return TwoRanks<Type, Operator>::reduce(reduction);
  if (Operator != Op::sum || reduction.ranks > Many::most_ranks) return 0;
  if (reduction.ranks <= 8) return Many::template reduce<8>(reduction);
  return Many::template reduce<Many::most_ranks>(reduction);
}

template std::size_t reduce_float8<DataType::float8_e4m3, Op::sum>(const Reduction&);
template std::size_t reduce_float8<DataType::float8_e4m3, Op::avg>(const Reduction&);
template std::size_t reduce_float8<DataType::float8_e5m2, Op::sum>(const Reduction&);
template std::size_t reduce_float8<DataType::float8_e5m2, Op::avg>(const Reduction&);

}  // namespace allfold::numeric::avx512_bf16
