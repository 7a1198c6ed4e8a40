// The tables of float8_sums.cpp, which the compiler works out.
#pragma once

#include <cstdint>

#include "numeric/format.hpp"

namespace allfold::numeric::ALLFOLD_SIMD {

/// A magnitude's *position* is its code plus a constant, as if subnormals were normalized and the
/// exponent had no upper limit.
template <DataType Type>
struct Float8Positions {
  using Layout = Format<Type>;
  static constexpr int mantissa_bits = 23 - Layout::dropped_bits;
  /// The number of positions that share an exponent.
  static constexpr int binade = 1 << mantissa_bits;
  static constexpr int offset = 8 * binade;

  // These lie so far from other positions that adding one to another changes nothing.
  static constexpr int zero = 1;
  static constexpr int infinity = offset + 148;
  static constexpr int nan = 255;

  static constexpr int shift_to_even(int value, int shift) {
    return (2 * value + (1 << shift) - 1 + (value >> shift & 1)) >> (shift + 1);
  }

  /// The exponent and mantissa of a positive integer, rounded to nearest even.
  static constexpr int logarithm(int value) {
    const int exponent = 31 - __builtin_clz(value);
    return (exponent - 1) * binade + shift_to_even(value << mantissa_bits, exponent);
  }

  static constexpr int position_of(int magnitude) {
    if (magnitude == 0) return zero;
    if (magnitude > int{Layout::infinite}) return nan;
    if (magnitude > int{Layout::overflow}) return infinity;
    if (magnitude >= binade) return offset + magnitude;
    return offset + binade + logarithm(magnitude) - logarithm(binade);
  }

  /// Rounds and saturates a finite magnitude.
  static constexpr int code_at(int position) {
    const int above = position - offset;
    if (above >= binade) return above < int{Layout::overflow} ? above : int{Layout::overflow};
    return shift_to_even(binade + position % binade, (2 * binade - 1 - above) / binade);
  }
};

/// One subtraction of positions gives both the distance between two operands' exponents and the
/// lesser one's mantissa. A table turns that into the lesser operand in *quarters* of the greater
/// one's last place, and another rounds the sum of the quarters to a position.
template <DataType Type, Op Operator>
struct TwoRankTables : Float8Positions<Type> {
  using Base = Float8Positions<Type>;
  using Base::binade, Base::infinity, Base::logarithm;

  // By the greater operand's code: the last position of its binade, and the operand in quarters.
  std::uint8_t binade_end[128]{};
  std::uint8_t greater[128]{};
  /// By the lesser operand's code. Less `binade_end`, this is its *nearness*, from 0 to 63.
  std::uint8_t raised_position[128]{};
  // By the nearness: the lesser operand in quarters.
  std::uint8_t added[64]{};
  std::uint8_t subtracted[64]{};
  /// By a sum of quarters: what to take from `binade_end` to get the *result*, which is the sum's
  /// position less one binade.
  std::uint8_t descent[128]{};
  /// By a result. A code with its top bit set does not take the greater operand's sign.
  std::uint8_t code[192]{};

  constexpr TwoRankTables() {
    // Beyond any finite sum, and a negligible operand adds at most 1.
    constexpr int nan_quarters = 126;
    for (int each = 0; each < 128; ++each) {
      const int position = Base::position_of(each);
      const bool is_nan = position == Base::nan;
      binade_end[each] = position | (binade - 1);
      greater[each] = is_nan ? nan_quarters : 4 * (binade + position % binade);
      raised_position[each] = is_nan ? 0 : position + 63;
    }
    for (int nearness = 0; nearness < 64; ++nearness) {
      const int significand = binade + nearness % binade;
      const int shift = (63 - nearness) / binade;
      added[nearness] = shift_to_odd(4 * significand, shift);
      subtracted[nearness] = -quarters_to_subtract(shift_to_odd(16 * significand, shift));
    }
    for (int sum = 1; sum < nan_quarters; ++sum) {
      const int value = sum < 4 * binade && sum % 2 != 0 ? sum / 4 * 4 + 2 : sum;
      descent[sum] = 2 * binade - 1 - (logarithm(value) - logarithm(4 * binade));
    }
    // An average is one binade lower. That rounds it only where the sum is exact.
    for (int result = 0; result < 192; ++result) {
      code[result] = result + binade >= infinity
                         ? Format<Type>::infinite
                         : Base::code_at(Operator == Op::avg ? result : result + binade);
    }
    // x - x has the result 0, or 2 if x is infinite. A NaN keeps its position, which counts as 191.
    descent[0] = (infinity | (binade - 1)) - 2;
    code[0] = 0x80;
    code[2] = code[Base::nan - 64] = 0x80 | Format<Type>::nan;
  }

 private:
  static constexpr int shift_to_odd(int value, int shift) {
    return value >> shift | (value % (1 << shift) != 0 ? 1 : 0);
  }

  /// A difference may fall into the binade below, and is then rounded to halves. So an odd quarter
  /// stands for what is nearest to a half, and tells on which side of it that lies.
  static constexpr int quarters_to_subtract(int sixteenths) {
    const int whole = sixteenths / 16 * 4;
    const int fraction = sixteenths % 16;
    if (fraction <= 4) return whole;
    if (fraction >= 12) return whole + 4;
    if (fraction == 8) return whole + 2;
    return whole + (fraction < 8 ? 1 : 3);
  }
};

/// The values become bfloat16 times a power of two. It is chosen so that the 8 bits of a sum that
/// end with float8's last place, the *result*, differ from its position by a constant.
template <DataType Type>
struct ManyRankTables : Float8Positions<Type> {
  using Base = Float8Positions<Type>;
  using Base::binade, Base::position_of;

  /// The sum of more could have a result beyond the table.
  static constexpr int most_ranks = 32;
  static constexpr int infinite_result = 256 - binade;

  /// By a code without its sign.
  std::uint8_t low_byte[128]{};
  std::uint8_t high_byte[128]{};
  /// By a result.
  std::uint8_t code[192]{};
  /// Places in two vectors. Each 16 bytes get half of each lane of one, and then of the other.
  std::uint8_t upper_halves[64]{};
  std::uint8_t lower_bytes[64]{};

  constexpr ManyRankTables() {
    for (int each = 1; each < 128; ++each) {
      low_byte[each] = bfloat16_at(position_of(each)) & 0xFF;
      high_byte[each] = bfloat16_at(position_of(each)) >> 8;
    }
    for (int result = binade; result < 192; ++result)
      code[result] = Base::code_at(result - binade + position_of(1));
    code[infinite_result - 64] = Format<Type>::infinite;
    for (int each = 0; each < 64; ++each) {
      const int start = each % 16 / 8 * 64 + each / 16 * 16;
      upper_halves[each] = start + each % 8 / 2 * 4 + 2 + each % 2;
      lower_bytes[each] = start + each % 8 * 2;
    }
  }

 private:
  static constexpr int bfloat16_at(int position) {
    constexpr int least_exponent = 65;
    if (position == Base::nan) return 0x7FC0;
    if (position == Base::infinity) return 0x7F80;
    return (least_exponent * binade + position - position_of(1)) << (7 - Base::mantissa_bits);
  }
};

}  // namespace allfold::numeric::ALLFOLD_SIMD
