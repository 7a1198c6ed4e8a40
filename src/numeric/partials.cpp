#include "numeric/partials.hpp"

#include <algorithm>
#include <cstring>
#include <vector>

#include "numeric/cpu_reduce.hpp"
#include "numeric/dispatch.hpp"
#include "numeric/float_mode.hpp"
#include "numeric/scalar.hpp"

namespace allfold::numeric {
namespace {

/// Elements converted at a time, so that they stay in the nearest cache.
constexpr std::size_t tile = 1024;

struct Converters {
  void (*make_leaves)(const std::byte* from, std::byte* to, std::size_t count,
                      std::uint64_t scalar);
  void (*finish)(const std::byte* from, std::byte* to, std::size_t count, int ranks);
};

template <class From, class Convert>
void convert_each(const std::byte* from, std::byte* to, std::size_t count, Convert convert) {
  for (std::size_t index = 0; index < count; ++index) {
    From value;
    std::memcpy(&value, from + index * sizeof value, sizeof value);
    const auto converted = convert(value);
    std::memcpy(to + index * sizeof converted, &converted, sizeof converted);
  }
}

/// Whether leaves, subtrees and the root all look alike.
constexpr bool is_plain(DataType type, Op op) {
  return partial_type(type, op) == type && op != Op::avg && op != Op::premul_sum;
}

Converters converters_for(DataType type, Op op) {
  return dispatch(type, op, []<class R>(R) {
    if constexpr (is_plain(R::type, R::op)) {
      return Converters{};
    } else {
      return Converters{
          [](const std::byte* from, std::byte* to, std::size_t count, std::uint64_t scalar) {
            convert_each<typename R::Storage>(from, to, count,
                                              [=](auto value) { return R::leaf(value, scalar); });
          },
          [](const std::byte* from, std::byte* to, std::size_t count, int ranks) {
            convert_each<typename R::Accumulator>(
                from, to, count, [=](auto value) { return R::finish(value, ranks); });
          }};
    }
  });
}

}  // namespace

void fold_partials(InstructionSet instruction_set, const Call& call, int ranks,
                   std::span<const FoldBuffer> operands, FoldBuffer output, std::size_t count) {
  const DataType type = call.type;
  const Op op = call.op;
  const bool is_root = !output.partial;
  std::vector<const std::byte*> inputs(operands.size());
  const int many = static_cast<int>(operands.size());
  if (is_plain(type, op) || (is_root && std::ranges::none_of(operands, &FoldBuffer::partial))) {
    std::ranges::transform(operands, inputs.begin(), &FoldBuffer::data);
    return find_kernel(instruction_set, type, op)(
        {inputs.data(), many, nullptr, output.data, nullptr, count * size_of(type)});
  }

  const std::uint64_t scalar = scalar_of(call);
  const DefaultFloatMode mode;
  const Converters converters = converters_for(type, op);
  const DataType wide_type = partial_type(type, op);
  const std::size_t narrow = size_of(type);
  const std::size_t wide = size_of(wide_type);
  const ReduceKernel combine =
      find_kernel(instruction_set, wide_type, op == Op::prod ? op : Op::sum);
  const std::size_t tile_bytes = std::min(tile, count) * wide;
  std::vector<std::byte> tiles(many * tile_bytes);
  for (std::size_t at = 0; at < count; at += tile) {
    const std::size_t part = std::min(tile, count - at);
    for (int index = 0; index < many; ++index) {
      const auto [data, partial] = operands[index];
      std::byte* leaves = &tiles[index * tile_bytes];
      if (!partial) converters.make_leaves(data + at * narrow, leaves, part, scalar);
      inputs[index] = partial ? data + at * wide : leaves;
    }
    combine({inputs.data(), many, nullptr, is_root ? tiles.data() : output.data + at * wide,
             nullptr, part * wide});
    if (is_root) converters.finish(tiles.data(), output.data + at * narrow, part, ranks);
  }
}

}  // namespace allfold::numeric
