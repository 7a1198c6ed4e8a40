// Reductions on host memory, with the bits that docs/numerics.md defines.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "allfold/options.hpp"
#include "allfold/types.hpp"

namespace allfold::numeric {

/// No alignment is needed, and no byte outside the `bytes` of each pointer is touched. An output
/// may be exactly one of the inputs.
struct Reduction {
  /// One for each rank, in rank order. A single one is reduced like any other number, not copied.
  const std::byte* const* inputs = nullptr;
  int ranks = 0;
  /// For the pre-multiplied sum, each rank's scalar (scalar.hpp).
  const std::uint64_t* scalars = nullptr;
  std::byte* output = nullptr;
  /// Null, or a second place for the result.
  std::byte* second_output = nullptr;
  std::size_t bytes = 0;
  /// Null, or an input that is probably in no cache, like `output` and what follows them both.
  const std::byte* cold_input = nullptr;
};

/// Works in any floating-point mode, and leaves the mode as it was.
using ReduceKernel = void (*)(const Reduction&);

/// How far ahead a loop asks for memory that is in no cache. The CPU's own prefetcher stops at the
/// end of each page, which costs such a loop a third of its speed.
inline constexpr std::size_t prefetch_distance = 2048;

/// What each build of simd/kernels.cpp offers, by type and then operator. It is plain data, so that
/// reading it runs none of that build's code.
using KernelTable = std::array<std::array<ReduceKernel, all_ops.size()>, all_data_types.size()>;

/// For a float type that is narrower than float32. Both need the default floating-point mode, and
/// `narrow` needs NaNs to be quiet.
struct ConversionKernels {
  void (*widen)(const std::byte* from, std::byte* to, std::size_t count);
  void (*narrow)(const std::byte* from, std::byte* to, std::size_t count);
};
using ConversionTable = std::array<ConversionKernels, all_data_types.size()>;

// clang-format off
namespace portable { extern const KernelTable kernels; extern const ConversionTable conversions; }
namespace avx2 { extern const KernelTable kernels; extern const ConversionTable conversions; }
namespace avx512 { extern const KernelTable kernels; extern const ConversionTable conversions; }
namespace neon { extern const KernelTable kernels; extern const ConversionTable conversions; }
// clang-format on

/// `set` must be one of `cpu_instruction_sets()`, and `supports(type, op)` must hold.
ReduceKernel find_kernel(InstructionSet set, DataType type, Op op);
ConversionKernels find_conversions(InstructionSet set, DataType type);

/// Those that this CPU runs, best first.
std::vector<InstructionSet> cpu_instruction_sets();

}  // namespace allfold::numeric
