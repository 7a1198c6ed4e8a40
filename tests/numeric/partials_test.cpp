// A tree that is reduced in stages, against the scalar definition of the whole tree.
#include "numeric/partials.hpp"

#include <gtest/gtest.h>

#include <bit>
#include <cstring>
#include <numeric>

#include "core/call.hpp"
#include "numeric/cpu_reduce.hpp"
#include "numeric/reference.hpp"

namespace allfold::numeric::testing {
namespace {

/// The two subtrees below the root, and then the root. A subtree of one rank stays an input.
Bytes reduce_in_stages(InstructionSet set, Problem problem) {
  const int ranks = static_cast<int>(problem.inputs.size());
  const std::size_t count = problem.inputs[0].size() / size_of(problem.type);
  Call call{.kind = CallKind::all_reduce, .type = problem.type, .op = problem.op};
  std::vector<Bytes> partials;
  const auto to_partial = [&](std::span<const FoldBuffer> operands) {
    const FoldBuffer output{
        partials.emplace_back(count * size_of(partial_type(call.type, call.op))).data(), true};
    fold_partials(set, call.fold_rule(ranks), operands, output, count);
    return output;
  };

  std::vector<FoldBuffer> leaves;
  for (int rank = 0; rank < ranks; ++rank) {
    leaves.push_back({problem.inputs[rank].data()});
    if (call.op != Op::premul_sum) continue;
    call.scalar = problem.scalars[rank];
    leaves.back() = to_partial({&leaves.back(), 1});
  }
  const auto subtree = [&](std::span<const FoldBuffer> below) {
    return below.size() == 1 ? below[0] : to_partial(below);
  };
  const std::size_t half = std::bit_floor(leaves.size() - 1);
  const std::array halves{subtree(std::span{leaves}.first(half)),
                          subtree(std::span{leaves}.subspan(half))};
  // In place, as an all-reduce may be.
  fold_partials(set, call.fold_rule(ranks), halves, {problem.inputs.back().data()}, count);
  return problem.inputs.back();
}

void expect_same_in_stages(const Problem& problem) {
  const Bytes expected = reduce_by_element(problem);
  for (const InstructionSet set : cpu_instruction_sets()) {
    EXPECT_TRUE(reduce_in_stages(set, problem) == expected)
        << name(set) << ' ' << name(problem.type) << ' ' << name(problem.op) << ", "
        << problem.inputs.size() << " ranks";
  }
}

TEST(Partials, GiveTheBitsOfTheWholeTreeForEveryPair) {
  std::mt19937_64 random(1);
  for (const TypeAndOp pair : supported_pairs()) {
    for (const int ranks : {2, 3, 6})
      expect_same_in_stages(random_problem(pair, ranks, 1111, random));
    expect_same_in_stages(random_problem(pair, 8, 1, random));
  }
}

TEST(Partials, GiveThemOnManyRanks) {
  std::mt19937_64 random(2);
  for (const TypeAndOp pair : {TypeAndOp{DataType::bfloat16, Op::avg},
                               {DataType::float8_e4m3, Op::sum},
                               {DataType::float64, Op::premul_sum}}) {
    for (const int ranks : {65, 4096})
      expect_same_in_stages(random_problem(pair, ranks, 67, random));
  }
}

TEST(Partials, KeepEveryValueOfANarrowFloat) {
  std::vector<std::uint64_t> codes(65536);
  std::iota(codes.begin(), codes.end(), 0);
  std::vector<std::uint64_t> upper = codes;
  for (std::uint64_t& code : upper) code >>= 8U;
  for (const DataType type :
       {DataType::float8_e4m3, DataType::float8_e5m2, DataType::float16, DataType::bfloat16}) {
    const Bytes zeros(codes.size() * size_of(type));
    for (const Op op : {Op::sum, Op::avg})
      expect_same_in_stages({type, op, {pack(type, codes), zeros, pack(type, upper)}});
  }
}

}  // namespace
}  // namespace allfold::numeric::testing
