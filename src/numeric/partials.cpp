#include "numeric/partials.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>
#include <vector>

#include "core/signature.hpp"
#include "numeric/cpu_reduce.hpp"
#include "numeric/dispatch.hpp"
#include "numeric/float_mode.hpp"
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

bool converts(const FoldRule& rule, FoldBuffer output) {
  return !output.partial && rule.result_type != rule.type;
}

/// Whether the kernel for the rule's type and operator does all that this fold must.
bool is_plain(const FoldRule& rule, std::span<const FoldBuffer> operands, FoldBuffer output) {
  if (rule.op == Op::premul_sum || converts(rule, output)) return false;
  return (partial_type(rule.type, rule.op) == rule.type && rule.op != Op::avg) ||
         (!output.partial && std::ranges::none_of(operands, &FoldBuffer::partial));
}

/// `inputs` has room for a pointer to each operand.
void fold_in_tiles(InstructionSet set, const FoldRule& rule, std::span<const FoldBuffer> operands,
                   FoldBuffer output, std::size_t count, const std::byte** inputs) {
  const DefaultFloatMode mode;
  const DataType wide_type =
      converts(rule, output) ? DataType::float32 : partial_type(rule.type, rule.op);
  const std::size_t wide = size_of(wide_type);
  const auto widen = find_conversions(set, rule.type).widen;
  const auto narrow = find_conversions(set, rule.result_type).narrow;
  const bool sums = rule.op == Op::avg || rule.op == Op::premul_sum;
  const ReduceKernel combine = find_kernel(set, wide_type, sums ? Op::sum : rule.op);
  const bool narrows = !output.partial && rule.result_type != wide_type;

  alignas(64) std::array<std::byte, tile_bytes> tiles;
  const int many = static_cast<int>(operands.size());
  const std::size_t tile = std::min(std::bit_floor(tile_bytes / wide / many), longest_tile);
  for (std::size_t at = 0; at < count; at += tile) {
    const std::size_t part = std::min(tile, count - at);
    for (int index = 0; index < many; ++index) {
      const auto [data, partial] = operands[index];
      const std::size_t width = rule.widths().of_source(partial);
      const std::byte*& input = inputs[index] = data + at * width;
      std::byte* leaves = &tiles[index * tile * wide];
      if (width != wide) widen(std::exchange(input, leaves), leaves, part);
      if (!partial && rule.op == Op::premul_sum) {
        find_kernel(set, wide_type,
                    rule.op)({&input, 1, &rule.scalar, leaves, nullptr, part * wide});
        input = leaves;
      }
    }
    std::byte* roots = narrows ? tiles.data() : output.data + at * wide;
    combine({inputs, many, nullptr, roots, nullptr, part * wide});
    if (!output.partial && rule.op == Op::avg)
      divisions[static_cast<std::size_t>(wide_type)](roots, part, rule.leaves);
    if (narrows) narrow(roots, output.data + at * size_of(rule.result_type), part);
  }
}

}  // namespace

void fold_partials(InstructionSet instruction_set, const FoldRule& rule,
                   std::span<const FoldBuffer> operands, FoldBuffer output, std::size_t count,
                   const std::byte* cold_input) {
  StackMemory memory;
  std::pmr::vector<const std::byte*> inputs(operands.size(), &memory);
  if (!is_plain(rule, operands, output))
    return fold_in_tiles(instruction_set, rule, operands, output, count, inputs.data());
  std::ranges::transform(operands, inputs.begin(), &FoldBuffer::data);
  find_kernel(instruction_set, rule.type,
              rule.op)({inputs.data(), static_cast<int>(inputs.size()), nullptr, output.data,
                        nullptr, count * size_of(rule.type), cold_input});
}

void fold_subtrees(InstructionSet instruction_set, const FoldRule& rule,
                   std::span<const SubtreeOperand> operands, FoldBuffer output, std::size_t count) {
  if (count == 0) return;
  if (rule.copies() && !output.partial) {
    std::memmove(output.data, operands[0].buffer.data, count * size_of(rule.type));
    return;
  }
  // Each place on the stack has a tile, so the values between steps stay in the nearest caches.
  constexpr std::size_t place_bytes = 4096;
  alignas(64) std::array<std::byte, most_stacked * place_bytes> stack;
  const bool is_one_step = operands.size() <= most_step_sources && are_like_leaves(operands);
  const std::size_t tile = is_one_step ? count : place_bytes / rule.widths().partial;
  StackMemory memory;
  std::pmr::vector<SubtreeOperand> tiles(operands.begin(), operands.end(), &memory);
  for (;; count -= tile) {
    fold_in_steps<FoldBuffer>(tiles, [&](std::span<const FoldBuffer> sources, int place) {
      const FoldBuffer to = place < 0 ? output : FoldBuffer{&stack[place * place_bytes], true};
      fold_partials(instruction_set, rule, sources, to, std::min(tile, count));
      return to;
    });
    if (count <= tile) return;
    for (auto& [buffer, merges] : tiles)
      buffer.data += tile * rule.widths().of_source(buffer.partial);
    output.data += tile * rule.widths().of_output(output.partial);
  }
}

void push_part(InstructionSet instruction_set, const StackPush& push) {
  if (push.copies) {
    std::memcpy(push.to, push.part, push.count * size_of(push.rule.type));
    return;
  }
  std::array<SubtreeOperand, most_stacked> operands{};
  for (int index = 0; index < push.merges; ++index)
    operands[index].buffer = {push.to + index * push.stride, true};
  operands[push.merges] = {{const_cast<std::byte*>(push.part)}, push.merges};
  fold_subtrees(instruction_set, push.rule, std::span{operands}.first(push.merges + 1),
                {push.to, true}, push.count);
}

}  // namespace allfold::numeric
