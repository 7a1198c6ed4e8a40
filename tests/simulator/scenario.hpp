// One call on every rank, with its data and the right result, for the simulator and the GPU tests.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "core/route.hpp"

namespace allfold::testing {

using Bytes = std::vector<std::byte>;
using Random = std::mt19937_64;

/// `send` stands for a ring: each rank sends to the rank `root` places on, and receives likewise.
struct Recipe {
  CallKind kind = CallKind::all_reduce;
  int ranks = 1;
  /// Elements in a piece; the most, if they are uneven.
  std::size_t count = 0;
  DataType type = DataType::bfloat16;
  Op op = Op::sum;
  int root = 0;
  /// Lets each rank choose the in-place form, and addresses that are only element-aligned.
  bool in_place = false;
  bool misaligned = false;
};

/// Any kind of call, type and operator, with pieces of up to `most_bytes`.
Recipe random_recipe(int ranks, std::size_t most_bytes, Random& random);
std::string describe(const Recipe& recipe);

/// An all-reduce with RMSNorm.
struct FusedRecipe {
  int ranks = 1;
  std::size_t rows = 0;
  std::uint32_t row_length = 1;
  DataType type = DataType::bfloat16;
  Quantization quantization = Quantization::none;
  bool has_residual = true;
  /// As in `Recipe`.
  bool in_place = false;
  bool misaligned = false;
};

/// Any type and variant.
FusedRecipe random_fused_recipe(int ranks, std::size_t rows, std::uint32_t row_length,
                                Random& random);
std::string describe(const FusedRecipe& recipe);

/// Where a fused call's other buffers are in a rank's memory, or 0.
struct FusedPlaces {
  [[nodiscard]] FusedNorm at(std::byte* base) const;

  FusedNorm norm;
  std::size_t weight = 0, residual = 0, row_scales = 0, scale = 0;
};

inline constexpr std::size_t guard_bytes = 32;

/// One rank's memory holds its buffers, with guard bytes around them.
struct Part {
  /// The calls, for a copy of `memory` at `base`, which is 16-byte aligned.
  [[nodiscard]] std::vector<Call> calls_at(std::byte* base) const;
  /// `memory` with all bits set in `results`.
  [[nodiscard]] Bytes after_failure() const;

  Bytes memory;
  Bytes expected;
  /// Its addresses are not yet set.
  Call call;
  int rank = 0;
  /// In a ring, the rank to receive from.
  int source = 0;
  /// Offsets in bytes, and lengths in elements.
  Extent input, output;
  /// Where the scalar is, if it is read from memory.
  std::size_t scalar_at = 0;
  std::optional<FusedPlaces> fused;
  /// All that the call may write.
  std::vector<ByteRange> results;
};

/// A part for each rank.
using Scenario = std::vector<Part>;

Scenario make_scenario(const Recipe& recipe, Random& random);
Scenario make_scenario(const FusedRecipe& recipe, Random& random);

}  // namespace allfold::testing
