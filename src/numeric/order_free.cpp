#include "numeric/order_free.hpp"

#include <array>
#include <cstdint>
#include <cstring>

#include "numeric/cpu_reduce.hpp"

namespace allfold::numeric {
namespace {

/// One element's operands: the first rank's, the last rank's, and those of all between.
using Column = std::array<std::uint64_t, 3>;

std::array<Column, 12> order_free_columns(DataType type) {
  const std::size_t width = 8 * size_of(type);
  const int mantissa = type == DataType::bfloat16  ? 7
                       : type == DataType::float16 ? 10
                       : type == DataType::float32 ? 23
                                                   : 52;
  const std::uint64_t sign = std::uint64_t{1} << (width - 1);
  const std::uint64_t doubling = std::uint64_t{1} << mantissa;
  const std::uint64_t infinity = sign - doubling;
  const std::uint64_t one = (infinity - doubling) / 2;
  const std::uint64_t three = one + doubling + doubling / 2;
  // Its neighbours are 2 away, so adding 1 or 3 is a tie.
  const std::uint64_t coarse = one + (mantissa + 1) * doubling;
  // Only a wider accumulator adds many ones to it exactly.
  const std::uint64_t many = width == 16 ? one : 0;
  return {{{one, three, one + doubling},
           {three, sign | three, 0},
           {sign, sign, sign},
           {sign, 0, sign},
           {1, 1, 1},
           {doubling, sign | 1U, 0},
           {coarse, one, 0},
           {coarse, three, 0},
           {coarse, one, many},
           {infinity - 1, infinity - 1, 0},
           {infinity, sign | infinity, one},
           {one, sign | infinity | 1U, one}}};
}

}  // namespace

OrderFreeSum::OrderFreeSum(DataType type, int ranks)
    : inputs(ranks, std::vector<std::byte>(bytes)), result(bytes) {
  const auto columns = order_free_columns(type);
  const std::size_t size = size_of(type);
  std::vector<const std::byte*> operands;
  for (int rank = 0; rank < ranks; ++rank) {
    for (std::size_t i = 0; i < bytes / size; ++i) {
      const auto& [first, last, between] = columns[i % columns.size()];
      const std::uint64_t bits = rank == 0 ? first : rank == ranks - 1 ? last : between;
      std::memcpy(&inputs[rank][i * size], &bits, size);
    }
    operands.push_back(inputs[rank].data());
  }
  find_kernel(InstructionSet::portable, type, Op::sum)(
      {.inputs = operands.data(), .ranks = ranks, .output = result.data(), .bytes = bytes});
}

}  // namespace allfold::numeric
