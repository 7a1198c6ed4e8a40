#include "numeric/norm_reference.hpp"

#include <algorithm>
#include <cstring>
#include <span>

#include "allfold/narrow_float.hpp"
#include "numeric/cpu_rms_norm.hpp"
#include "numeric/rms_norm.hpp"

namespace allfold::numeric::testing {
namespace {

std::vector<float> floats_of(DataType type, const Bytes& bytes) {
  std::vector<float> values(bytes.size() / size_of(type));
  if (type == DataType::float32) {
    std::memcpy(values.data(), bytes.data(), bytes.size());
  } else {
    widen(bytes.data(), type, values.data(), values.size());
  }
  return values;
}

Bytes stored_as(DataType type, std::vector<float> values) {
  Bytes bytes(values.size() * size_of(type));
  if (type == DataType::float32) {
    std::ranges::transform(values, values.begin(), Format<DataType::float32>::narrow);
    std::memcpy(bytes.data(), values.data(), bytes.size());
  } else {
    narrow(values.data(), bytes.data(), type, values.size());
  }
  return bytes;
}

}  // namespace

std::vector<NormProblem> random_norm_problems(DataType type, std::uint32_t length,
                                              std::mt19937_64& random) {
  const auto row = [&](float size) {
    std::vector<float> values(length);
    for (float& value : values) value = std::normal_distribution<float>{0, size}(random);
    return stored_as(type, values);
  };
  const auto rows = [&] {
    Bytes all(3 * length * size_of(type));
    auto end = std::ranges::copy(row(1), all.begin()).out;
    end = std::ranges::copy(row(type == DataType::float16 ? 0x1p-20F : 0x1p-76F), end).out;
    std::ranges::copy(random_problem({type, Op::sum}, 1, length, random).inputs[0], end);
    return all;
  };
  NormProblem problem{{}, rows(), row(1), rows()};
  FusedNorm& norm = problem.norm;
  norm.rows = 3;
  norm.row_length = length;
  norm.type = type;
  norm.scale = 0.017F;
  std::vector<NormProblem> problems;
  for (unsigned variant = 0; variant < 8; ++variant) {
    norm.has_residual = variant % 2 == 0;
    norm.quantization = static_cast<Quantization>(variant / 2);
    norm.eps = random() % 2 == 0 ? 0 : 1e-6F;
    norm.weight_offset = static_cast<float>(random() % 2);
    problems.push_back(problem);
  }
  return problems;
}

NormResult normalize_by_element(const NormProblem& problem) {
  const FusedNorm& norm = problem.norm;
  const std::vector<float> weight = floats_of(norm.type, problem.weight);
  std::vector<float> values = floats_of(norm.type, problem.sums);
  NormResult result{{}, problem.residual, std::vector<std::uint32_t>(norm.rows)};
  if (norm.has_residual) {
    std::ranges::transform(values, floats_of(norm.type, problem.residual), values.begin(),
                           add<float>);
    result.residual = stored_as(norm.type, values);
    values = floats_of(norm.type, result.residual);
  }
  for (std::size_t index = 0; index < norm.rows; ++index) {
    const auto row = std::span{values}.subspan(index * norm.row_length, norm.row_length);
    const auto square = [&](int at) { return multiply(row[at], row[at]); };
    const float factor = norm_factor(fold(static_cast<int>(row.size()), square, add<float>),
                                     norm.row_length, norm.eps);
    std::vector<float> output(row.size());
    for (std::size_t at = 0; at < row.size(); ++at)
      output[at] = normalized(row[at], factor, weight[at], norm.weight_offset);
    const Bytes narrowed = stored_as(norm.type, output);
    if (!norm.is_quantized()) {
      result.output.insert(result.output.end(), narrowed.begin(), narrowed.end());
      continue;
    }
    output = floats_of(norm.type, narrowed);
    float scale = norm.scale;
    if (norm.quantization == Quantization::row_scales) {
      scale = row_scale(magnitude_bits(std::ranges::max(output, {}, magnitude_bits)));
      result.row_scales[index] = bits_as<std::uint32_t>(scale);
    }
    for (const float value : output)
      result.output.push_back(std::byte{quantized(value, reciprocal(scale))});
  }
  return result;
}

NormResult normalize_by_kernel(InstructionSet set, const NormProblem& problem) {
  FusedNorm norm = problem.norm;
  NormResult result{Bytes(norm.rows * norm.output_row_bytes()), problem.residual, {}};
  std::vector<float> scales(norm.rows);
  norm.weight = problem.weight.data();
  norm.residual = result.residual.data();
  norm.row_scales = scales.data();
  norm.scale_address = &problem.norm.scale;
  normalize_rows(norm, 0, norm.rows, problem.sums.data(), result.output.data(), set);
  for (const float scale : scales) result.row_scales.push_back(bits_as<std::uint32_t>(scale));
  return result;
}

}  // namespace allfold::numeric::testing
