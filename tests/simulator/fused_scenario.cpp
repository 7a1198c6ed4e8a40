// An all-reduce with RMSNorm on every rank. Its result is worked out one element at a time.
#include <algorithm>
#include <cstring>
#include <span>

#include "allfold/narrow_float.hpp"
#include "numeric/norm_reference.hpp"
#include "simulator/scenario.hpp"
#include "util/math.hpp"
#include "util/text.hpp"

namespace allfold::testing {
namespace {

/// Values of many sizes, whose sums and squares round.
Bytes random_floats(DataType type, std::size_t count, Random& random) {
  std::vector<float> values(count);
  for (float& value : values) {
    const std::uint64_t bits = random();
    value = std::ldexp(static_cast<float>(static_cast<std::int32_t>(bits)),
                       static_cast<int>(bits >> 61U) - 35);
  }
  Bytes bytes(count * size_of(type));
  if (type == DataType::float32) {
    std::ranges::copy(std::as_bytes(std::span{values}), bytes.begin());
  } else {
    narrow(values.data(), bytes.data(), type, count);
  }
  return bytes;
}

/// Appends a buffer that holds `before`, and is to hold `after`. Returns where it starts.
std::size_t add_buffer(Part& part, std::span<const std::byte> before,
                       std::span<const std::byte> after, std::size_t shift) {
  const std::size_t at = part.memory.size() + guard_bytes + shift;
  const std::size_t end = round_up(at + after.size() + guard_bytes, 16);
  part.memory.resize(end, std::byte{0x5A});
  part.expected.resize(end, std::byte{0x5A});
  std::ranges::copy(before, &part.memory[at]);
  std::ranges::copy(after, &part.expected[at]);
  return at;
}

}  // namespace

FusedRecipe random_fused_recipe(int ranks, std::size_t rows, std::uint32_t row_length,
                                Random& random) {
  constexpr std::array types{DataType::bfloat16, DataType::bfloat16, DataType::float16,
                             DataType::float32};
  return {.ranks = ranks,
          .rows = rows,
          .row_length = row_length,
          .type = types.at(random() % types.size()),
          .quantization = static_cast<Quantization>(random() % 2 == 0 ? 0 : 1 + random() % 3),
          .has_residual = random() % 4 != 0,
          .in_place = random() % 2 == 0,
          .misaligned = random() % 4 == 0};
}

std::string describe(const FusedRecipe& recipe) {
  return concat(recipe.rows, " × ", recipe.row_length, " × ", recipe.type, " on ", recipe.ranks,
                " ranks, quantization ", static_cast<int>(recipe.quantization),
                recipe.has_residual ? ", residual" : "", recipe.in_place ? ", in place" : "",
                recipe.misaligned ? ", misaligned" : "");
}

Scenario make_scenario(const FusedRecipe& recipe, Random& random) {
  const DataType type = recipe.type;
  const std::size_t count = recipe.rows * recipe.row_length;
  FusedNorm norm{};
  norm.rows = recipe.rows;
  norm.row_length = recipe.row_length;
  norm.type = type;
  norm.quantization = recipe.quantization;
  norm.has_residual = recipe.has_residual;
  norm.eps = 1e-5F;
  norm.weight_offset = static_cast<float>(random() % 2);
  norm.scale = 0.017F;
  numeric::testing::Problem sum{type, Op::sum, {}, std::vector<std::uint64_t>(recipe.ranks)};
  for (int rank = 0; rank < recipe.ranks; ++rank)
    sum.inputs.push_back(random_floats(type, count, random));
  const numeric::testing::NormProblem problem{norm, reduce_by_element(sum),
                                              random_floats(type, norm.row_length, random),
                                              random_floats(type, count, random)};
  const numeric::testing::NormResult result = normalize_by_element(problem);

  Scenario parts(recipe.ranks);
  for (int rank = 0; rank < recipe.ranks; ++rank) {
    Part& part = parts[rank];
    const bool is_misaligned = recipe.misaligned && random() % 2 == 0;
    const auto add = [&](std::span<const std::byte> before, std::span<const std::byte> after,
                         std::size_t width) {
      return add_buffer(part, before, after,
                        is_misaligned && random() % 2 == 0 ? random() % 16 / width * width : 0);
    };
    const auto add_result = [&](std::span<const std::byte> before, std::span<const std::byte> after,
                                std::size_t width) {
      return part.results.emplace_back(ByteRange{add(before, after, width), after.size()}).offset;
    };
    const Bytes& input = sum.inputs[rank];
    const std::size_t width = size_of(type);
    const bool in_place = recipe.in_place && !norm.is_quantized() && random() % 4 != 0;
    part.rank = rank;
    part.call = {.kind = CallKind::all_reduce_rms_norm, .type = type, .count = count};
    part.call.in_place = in_place && count != 0;
    part.output = {
        add_result(in_place ? input : Bytes{}, result.output, norm.is_quantized() ? 1 : width),
        count};
    part.input = {in_place ? part.output.offset : add(input, input, width), count};
    FusedPlaces& places = part.fused.emplace(FusedPlaces{.norm = norm});
    places.weight = add(problem.weight, problem.weight, width);
    if (norm.has_residual) places.residual = add_result(problem.residual, result.residual, width);
    const auto scale = std::as_bytes(std::span{&norm.scale, 1});
    if (norm.quantization == Quantization::scale_in_memory)
      places.scale = add(scale, scale, sizeof(float));
    if (norm.quantization == Quantization::row_scales)
      places.row_scales =
          add_result({}, std::as_bytes(std::span{result.row_scales}), sizeof(float));
  }
  return parts;
}

FusedNorm FusedPlaces::at(std::byte* base) const {
  const auto address = [&](std::size_t offset) { return offset != 0 ? base + offset : nullptr; };
  FusedNorm placed = norm;
  placed.weight = address(weight);
  placed.residual = address(residual);
  placed.row_scales = reinterpret_cast<float*>(address(row_scales));
  placed.scale_address = reinterpret_cast<const float*>(address(scale));
  return placed;
}

}  // namespace allfold::testing
