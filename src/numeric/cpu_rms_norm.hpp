// The residual and RMSNorm on host memory, with the bits that docs/numerics.md defines.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "allfold/options.hpp"
#include "core/fused_norm.hpp"

namespace allfold::numeric {

/// Normalizes `rows` rows of a call, from row `first` on, and updates their part of its residual
/// and row scales. `sums` and `output` point to the first of these rows, and may be equal if the
/// output is not float8. It works in any floating-point mode, and leaves the mode as it was.
void normalize_rows(const FusedNorm& norm, std::size_t first, std::size_t rows,
                    const std::byte* sums, std::byte* output,
                    InstructionSet set = InstructionSet::portable);

/// A row whose factor is known.
struct WeightedRow {
  const std::byte* values;
  const std::byte* weight;
  std::size_t length;
  float factor;
  float weight_offset;
  const std::byte* ahead;
};

/// The passes over one row of one type. They need the default floating-point mode.
///
/// A pass has enough arithmetic to hide the cache misses of the next one. So it prefetches as many
/// bytes at `ahead` as the row has, which may be any address.
struct RowKernels {
  /// Returns the tree sum of the row's squares.
  float (*sum_squares)(const std::byte* sums, std::size_t length, const std::byte* ahead);
  /// The same for the new residual, which it stores.
  float (*add_residual)(const std::byte* sums, std::byte* residual, std::size_t length,
                        const std::byte* ahead);
  /// The greatest `magnitude_bits` of what `write` would store.
  std::uint32_t (*largest)(const WeightedRow& row);
  void (*write)(const WeightedRow& row, std::byte* output);
  void (*write_float8)(const WeightedRow& row, float inverse_scale, std::byte* output);
};
using RowKernelTable = std::array<RowKernels, all_data_types.size()>;
// clang-format off
namespace portable { extern const RowKernelTable row_kernels; }
namespace avx2 { extern const RowKernelTable row_kernels; }
namespace avx512 { extern const RowKernelTable row_kernels; }
namespace neon { extern const RowKernelTable row_kernels; }
// clang-format on

}  // namespace allfold::numeric
