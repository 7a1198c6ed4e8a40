// Inputs, and the two ways to reduce them: by a vector kernel, and one element at a time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <random>
#include <vector>

#include "allfold/options.hpp"
#include "allfold/types.hpp"
#include "numeric/dispatch.hpp"

namespace allfold::numeric::testing {

using Bytes = std::vector<std::byte>;

struct Problem {
  DataType type;
  Op op;
  std::vector<Bytes> inputs;
  std::vector<std::uint64_t> scalars{};
};

/// Every pair that `supports` allows.
std::vector<TypeAndOp> supported_pairs();

/// Some elements are arbitrary bits, some are extremes, and the rest are close enough in size to
/// cancel and to round.
Problem random_problem(TypeAndOp pair, int ranks, std::size_t count, std::mt19937_64& random);

/// Uses element.hpp on the pair as given, not on its canonical stand-in.
Bytes reduce_by_element(const Problem& problem);

/// Calls the kernel with `inputs` in place of the problem's own.
void run_kernel(InstructionSet set, const Problem& problem,
                const std::vector<const std::byte*>& inputs, std::byte* output,
                std::byte* second_output = nullptr);
Bytes reduce_by_kernel(InstructionSet set, const Problem& problem);

/// The low bytes of each value, as elements of `type`.
Bytes pack(DataType type, const std::vector<std::uint64_t>& values);

}  // namespace allfold::numeric::testing
