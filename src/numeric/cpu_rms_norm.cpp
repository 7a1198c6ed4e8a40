#include "numeric/cpu_rms_norm.hpp"

#include "numeric/float_mode.hpp"
#include "numeric/rms_norm.hpp"

namespace allfold::numeric {
namespace {

const RowKernelTable& row_kernels_of([[maybe_unused]] InstructionSet set) {
#ifdef __x86_64__
  if (set == InstructionSet::avx512) return avx512::row_kernels;
  if (set == InstructionSet::avx2) return avx2::row_kernels;
#elif defined(__aarch64__)
  if (set == InstructionSet::neon) return neon::row_kernels;
#endif
  return portable::row_kernels;
}

float scale_of_row(const FusedNorm& norm, const RowKernels& kernels, const WeightedRow& row,
                   std::size_t index) {
  if (norm.quantization == Quantization::row_scales)
    return norm.row_scales[index] = row_scale(kernels.largest(row));
  return norm.quantization == Quantization::scale_given ? norm.scale : *norm.scale_address;
}

}  // namespace

void normalize_rows(const FusedNorm& norm, std::size_t first, std::size_t rows,
                    const std::byte* sums, std::byte* output, InstructionSet set) {
  const RowKernels& kernels = row_kernels_of(set)[static_cast<std::size_t>(norm.type)];
  const DefaultFloatMode mode;
  for (std::size_t index = first; index < first + rows; ++index) {
    WeightedRow row{sums, norm.weight, norm.row_length, 0, norm.weight_offset, nullptr};
    float squares = 0;
    if (norm.has_residual) {
      std::byte* residual = norm.residual + index * norm.row_bytes();
      squares = kernels.add_residual(sums, residual, row.length, output);
      row.values = residual;
    } else {
      squares = kernels.sum_squares(sums, row.length, output);
    }
    row.ahead = row.values + norm.row_bytes();
    row.factor = norm_factor(squares, norm.row_length, norm.eps);
    if (norm.is_quantized()) {
      kernels.write_float8(row, reciprocal(scale_of_row(norm, kernels, row, index)), output);
    } else {
      kernels.write(row, output);
    }
    sums += norm.row_bytes();
    output += norm.output_row_bytes();
  }
}

}  // namespace allfold::numeric
