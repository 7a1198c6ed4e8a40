#include "bench/reference.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <random>
#include <span>

#include "allfold/types.hpp"
#include "bench/work.hpp"

namespace allfold::bench {
namespace {

/// Any binary floating-point type, in slow and plain arithmetic.
class FloatFormat {
 public:
  explicit FloatFormat(DataType type)
      : type_(type),
        width_(8 * static_cast<int>(size_of(type))),
        fraction_bits_(fraction_bits(type)),
        bias_((1 << (width_ - fraction_bits_ - 2)) - 1) {}

  /// Normal numbers have exponents from `1 - bias()` to at least `bias()`.
  [[nodiscard]] int bias() const { return bias_; }

  /// Rounds a finite value to nearest even. float8 saturates; the others overflow to infinity.
  [[nodiscard]] std::uint64_t encode(long double value) const {
    const std::uint64_t sign = std::signbit(value) ? std::uint64_t{1} << (width_ - 1) : 0;
    if (value == 0) return sign;
    const int exponent = std::clamp(std::ilogb(value), 1 - bias_, bias_ + 1);
    const long double steps = std::rint(std::ldexp(std::abs(value), fraction_bits_ - exponent));
    // The leading bit, and a carry out of the fraction, both add to the exponent field.
    const long double code = std::ldexp(exponent + bias_ - 1.0L, fraction_bits_) + steps;
    return sign | static_cast<std::uint64_t>(std::min<long double>(code, overflow_code()));
  }

  /// The value of a finite number.
  [[nodiscard]] double decode(std::uint64_t bits) const {
    const std::uint64_t sign = std::uint64_t{1} << (width_ - 1);
    const std::uint64_t leading = std::uint64_t{1} << fraction_bits_;
    const int field = static_cast<int>((bits & ~sign) >> fraction_bits_);
    const auto steps = static_cast<double>(bits % leading + (field > 0 ? leading : 0));
    const double magnitude = std::ldexp(steps, std::max(field, 1) - bias_ - fraction_bits_);
    return (bits & sign) != 0 ? -magnitude : magnitude;
  }

 private:
  static int fraction_bits(DataType type) {
    switch (type) {
      case DataType::float8_e4m3: return 3;
      case DataType::float8_e5m2: return 2;
      case DataType::float16: return 10;
      case DataType::bfloat16: return 7;
      case DataType::float32: return 23;
      default: return 52;
    }
  }

  [[nodiscard]] std::uint64_t overflow_code() const {
    if (type_ == DataType::float8_e4m3) return 0x7E;
    if (type_ == DataType::float8_e5m2) return 0x7B;
    return std::uint64_t(2 * bias_ + 1) << fraction_bits_;
  }

  DataType type_;
  int width_;
  int fraction_bits_;
  int bias_;
};

using Random = std::mt19937_64;
/// The bits of one element on every rank.
using Column = std::vector<std::uint64_t>;

/// `draw` fills a column and returns the bits of its result.
template <class Draw>
Patterns tabulate(DataType type, int ranks, Draw draw) {
  static_assert(std::endian::native == std::endian::little);
  const std::size_t size = size_of(type);
  Patterns patterns((ranks + 1) * period * size);
  Random random;
  Column column(ranks);
  for (std::size_t i = 0; i < period; ++i) {
    const std::uint64_t result = draw(random, column);
    std::memcpy(&patterns[i * size], &result, size);
    for (int rank = 0; rank < ranks; ++rank) {
      std::memcpy(&patterns[((rank + 1) * period + i) * size], &column[rank], size);
    }
  }
  return patterns;
}

/// A multiple of 2^-53 in [0, 1).
double fraction(Random& random) { return std::ldexp(static_cast<double>(random() >> 11), -53); }

double with_any_sign(Random& random, double value) { return random() % 2 == 0 ? value : -value; }

/// Half of the columns hold numbers near 1. In the others, two ranks hold a large number and its
/// negative, which absorb whichever small numbers are added before the two have cancelled.
void draw_floats(Random& random, Column& column, const FloatFormat& format, Op op) {
  const auto near_power = [&](int exponent) {
    return with_any_sign(random, std::ldexp(1 + fraction(random), exponent));
  };
  const bool cancels = op != Op::prod && column.size() > 2 && random() % 2 == 0;
  const int reach = std::min(format.bias() - 2, 13);
  for (std::uint64_t& bits : column) {
    bits = format.encode(near_power((cancels ? -reach : 0) - static_cast<int>(random() % 2)));
  }
  if (!cancels) return;
  const double large = near_power(reach);
  const std::size_t first = random() % column.size();
  const std::size_t second = (first + 1 + random() % (column.size() - 1)) % column.size();
  column[first] = format.encode(large);
  column[second] = format.encode(-large);
}

template <class T>
T fold(std::span<const T> values, Op op) {
  if (values.size() == 1) return values[0];
  const std::size_t half = std::bit_floor(values.size() - 1);
  const T left = fold(values.first(half), op);
  const T right = fold(values.subspan(half), op);
  if (op == Op::min) return std::min(left, right);
  if (op == Op::max) return std::max(left, right);
  return op == Op::prod ? left * right : left + right;
}

template <class Accumulator>
std::uint64_t reduce_floats(const Column& column, const FloatFormat& format, Op op) {
  std::vector<Accumulator> values;
  for (int rank = 0; const std::uint64_t bits : column) {
    const auto factor = static_cast<Accumulator>(op == Op::premul_sum ? premultiplier(rank++) : 1);
    values.push_back(static_cast<Accumulator>(format.decode(bits)) * factor);
  }
  const auto divisor = static_cast<Accumulator>(op == Op::avg ? column.size() : 1);
  return format.encode(fold<Accumulator>(values, op) / divisor);
}

/// Cuts `bits` to the type's width, and reads them as the type does.
__int128_t integer_value(std::uint64_t bits, DataType type) {
  const std::size_t spare = 64 - 8 * size_of(type);
  const bool is_signed = type == DataType::int8 || type == DataType::int16 ||
                         type == DataType::int32 || type == DataType::int64;
  if (is_signed) return static_cast<std::int64_t>(bits << spare) >> spare;
  return bits << spare >> spare;
}

std::uint64_t reduce_integers(const Column& column, DataType type, Op op) {
  if (type == DataType::boolean && op == Op::sum) op = Op::bit_or;
  std::uint64_t result = column[0] * (op == Op::premul_sum ? premultiplier(0) : 1);
  for (std::size_t rank = 1; rank < column.size(); ++rank) {
    const std::uint64_t bits = column[rank];
    const bool less = integer_value(bits, type) < integer_value(result, type);
    switch (op) {
      case Op::sum:
      case Op::avg: result += bits; break;
      case Op::premul_sum: result += bits * premultiplier(static_cast<int>(rank)); break;
      case Op::prod: result *= bits; break;
      case Op::min: result = less ? bits : result; break;
      case Op::max: result = less ? result : bits; break;
      case Op::bit_and: result &= bits; break;
      case Op::bit_or: result |= bits; break;
      case Op::bit_xor: result ^= bits; break;
    }
  }
  const auto divisor = static_cast<__int128_t>(op == Op::avg ? column.size() : 1);
  return static_cast<std::uint64_t>(integer_value(result, type) / divisor);
}

}  // namespace

Patterns hard_patterns(DataType type, Op op, int ranks) {
  if (!is_floating(type)) {
    // Odd factors keep a product from wrapping to 0.
    const std::uint64_t odd = op == Op::prod ? 1 : 0;
    return tabulate(type, ranks, [&](Random& random, Column& column) {
      for (auto& bits : column) bits = type == DataType::boolean ? random() % 2 : random() | odd;
      return reduce_integers(column, type, op);
    });
  }
  const FloatFormat format{type};
  return tabulate(type, ranks, [&](Random& random, Column& column) {
    draw_floats(random, column, format, op);
    return type == DataType::float64 ? reduce_floats<double>(column, format, op)
                                     : reduce_floats<float>(column, format, op);
  });
}

Patterns order_free_patterns(DataType type, int ranks) {
  const FloatFormat format{type};
  return tabulate(type, ranks, [&](Random& random, Column& column) {
    for (std::uint64_t& bits : column)
      bits = format.encode(with_any_sign(random, static_cast<double>(1 + random() % 255)));
    return reduce_floats<double>(column, format, Op::sum);
  });
}

Patterns plain_patterns(DataType type, int ranks) {
  const FloatFormat format{type};
  return tabulate(type, ranks, [&](Random& random, Column& column) {
    // Exact: every term is a multiple of 2^-53, and a long double has 64 bits or more.
    long double sum = -0.0L;
    for (std::uint64_t& bits : column) {
      bits = format.encode(with_any_sign(random, fraction(random)));
      sum += format.decode(bits);
    }
    return format.encode(sum);
  });
}

}  // namespace allfold::bench
