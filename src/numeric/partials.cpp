#include "numeric/partials.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>
#include <vector>

#include "numeric/cpu_reduce.hpp"
#include "numeric/dispatch.hpp"
#include "numeric/float_mode.hpp"
#include "numeric/scalar.hpp"
#include "util/stack_memory.hpp"

namespace allfold::numeric {
namespace {

/// For the operands that are converted at a time, so that they stay in the nearest cache. It holds
/// an element of every rank.
constexpr std::size_t tile_bytes = max_ranks * sizeof(double);
constexpr std::size_t longest_tile = 1024;

/// Turns sums into averages.
using Divide = void (*)(std::byte* sums, std::size_t count, int ranks);

constexpr auto divisions = [] {
  std::array<Divide, all_data_types.size()> table{};
  for (const DataType type : all_data_types) {
    table[static_cast<std::size_t>(type)] = dispatch(type, Op::avg, []<class R>(R) -> Divide {
      if constexpr (R::op == Op::avg && partial_type(R::type, R::op) == R::type) {
        return [](std::byte* sums, std::size_t count, int ranks) {
          for (std::size_t index = 0; index < count; ++index) {
            typename R::Accumulator value;
            std::memcpy(&value, sums + index * sizeof value, sizeof value);
            value = R::finish(value, ranks);
            std::memcpy(sums + index * sizeof value, &value, sizeof value);
          }
        };
      } else {
        return nullptr;
      }
    });
  }
  return table;
}();

/// Whether the kernel for the call's type and operator does all that this fold must.
bool is_plain(const Call& call, std::span<const FoldBuffer> operands, FoldBuffer output) {
  if (call.op == Op::premul_sum) return false;
  return (partial_type(call.type, call.op) == call.type && call.op != Op::avg) ||
         (!output.partial && std::ranges::none_of(operands, &FoldBuffer::partial));
}

/// `inputs` has room for a pointer to each operand.
void fold_in_tiles(InstructionSet set, const Call& call, int ranks,
                   std::span<const FoldBuffer> operands, FoldBuffer output, std::size_t count,
                   const std::byte** inputs) {
  const DefaultFloatMode mode;
  const std::uint64_t scalar = scalar_of(call);
  const DataType wide_type = partial_type(call.type, call.op);
  const std::size_t narrow = size_of(call.type);
  const std::size_t wide = size_of(wide_type);
  const ConversionKernels conversions = find_conversions(set, call.type);
  const ReduceKernel combine = find_kernel(set, wide_type, call.op == Op::prod ? call.op : Op::sum);
  const bool narrows = !output.partial && narrow != wide;

  alignas(64) std::array<std::byte, tile_bytes> tiles;
  const int many = static_cast<int>(operands.size());
  const std::size_t tile = std::min(std::bit_floor(tile_bytes / wide / many), longest_tile);
  for (std::size_t at = 0; at < count; at += tile) {
    const std::size_t part = std::min(tile, count - at);
    for (int index = 0; index < many; ++index) {
      const auto [data, partial] = operands[index];
      const std::byte*& input = inputs[index] = data + at * (partial ? wide : narrow);
      std::byte* leaves = &tiles[index * tile * wide];
      if (!partial && narrow != wide) conversions.widen(std::exchange(input, leaves), leaves, part);
      if (!partial && call.op == Op::premul_sum) {
        find_kernel(set, wide_type, call.op)({&input, 1, &scalar, leaves, nullptr, part * wide});
        input = leaves;
      }
    }
    std::byte* sums = narrows ? tiles.data() : output.data + at * wide;
    combine({inputs, many, nullptr, sums, nullptr, part * wide});
    if (!output.partial && call.op == Op::avg)
      divisions[static_cast<std::size_t>(wide_type)](sums, part, ranks);
    if (narrows) conversions.narrow(sums, output.data + at * narrow, part);
  }
}

}  // namespace

void fold_partials(InstructionSet instruction_set, const Call& call, int ranks,
                   std::span<const FoldBuffer> operands, FoldBuffer output, std::size_t count,
                   const std::byte* cold_input) {
  StackMemory memory;
  std::pmr::vector<const std::byte*> inputs(operands.size(), &memory);
  if (!is_plain(call, operands, output))
    return fold_in_tiles(instruction_set, call, ranks, operands, output, count, inputs.data());
  std::ranges::transform(operands, inputs.begin(), &FoldBuffer::data);
  find_kernel(instruction_set, call.type,
              call.op)({inputs.data(), static_cast<int>(inputs.size()), nullptr, output.data,
                        nullptr, count * size_of(call.type), cold_input});
}

}  // namespace allfold::numeric
