#include "numeric/reference.hpp"

#include <array>
#include <cstring>
#include <utility>

#include "numeric/cpu_reduce.hpp"
#include "numeric/element.hpp"
#include "numeric/scalar.hpp"

namespace allfold::numeric::testing {
namespace {

template <class R>
Bytes reduce_as(const Problem& problem) {
  typename R::Storage element;
  const int ranks = static_cast<int>(problem.inputs.size());
  Bytes output(problem.inputs[0].size());
  for (std::size_t at = 0; at < output.size(); at += sizeof element) {
    const auto leaf = [&](int rank) {
      std::memcpy(&element, &problem.inputs[rank][at], sizeof element);
      return R::leaf(element, R::needs_scalars ? problem.scalars[rank] : 0);
    };
    element = R::finish(fold(ranks, leaf, R{}), ranks);
    std::memcpy(&output[at], &element, sizeof element);
  }
  return output;
}

using Reference = Bytes (*)(const Problem&);

template <DataType Type, Op Operator>
constexpr Reference reference_for() {
  if constexpr (supports(Type, Operator)) return &reduce_as<ElementReducer<Type, Operator>>;
  return nullptr;
}

template <std::size_t... Index>
constexpr auto all_references(std::index_sequence<Index...>) {
  return std::array{
      reference_for<all_data_types[Index / all_ops.size()], all_ops[Index % all_ops.size()]>()...};
}

std::uint64_t random_element(int width, std::uint64_t kind, std::uint64_t bits) {
  const std::uint64_t sign = std::uint64_t{1} << (width - 1);
  switch (kind % 8) {
    case 0: return bits;
    case 1: return (bits & sign) | (bits & 3);                    // Zeros and subnormals.
    case 2: return (bits & sign) | (sign - 1 - bits % 6);         // NaNs and the largest.
    case 3: return (bits & sign) | (sign - (sign >> bits % 12));  // Infinities among others.
    case 4: return bits & (sign | ((sign >> 6) - 1));             // The lowest exponents.
    default: return (bits & (sign | ((sign >> 4) - 1))) + (sign >> 1) - (sign >> 5);  // Around 1.
  }
}

}  // namespace

std::vector<TypeAndOp> supported_pairs() {
  std::vector<TypeAndOp> pairs;
  for (const DataType type : all_data_types) {
    for (const Op op : all_ops) {
      if (supports(type, op)) pairs.push_back({type, op});
    }
  }
  return pairs;
}

Problem random_problem(TypeAndOp pair, int ranks, std::size_t count, std::mt19937_64& random) {
  Problem problem{pair.type, pair.op, {}};
  const int width = static_cast<int>(8 * size_of(pair.type));
  std::vector<std::uint64_t> values(count);
  const std::uint64_t first_kind = random() % 8;
  for (int rank = 0; rank < ranks; ++rank) {
    for (std::size_t i = 0; i < count; ++i)
      values[i] = random_element(width, first_kind + i, random());
    problem.inputs.push_back(pack(pair.type, values));
    const auto whole = static_cast<std::int64_t>(random() % 2001) - 1000;
    problem.scalars.push_back(is_floating(pair.type)
                                  ? encode_scalar(pair.type, static_cast<double>(whole) / 700)
                                  : encode_scalar(pair.type, whole));
  }
  return problem;
}

Bytes reduce_by_element(const Problem& problem) {
  static constexpr auto references =
      all_references(std::make_index_sequence<all_data_types.size() * all_ops.size()>{});
  return references[static_cast<std::size_t>(problem.type) * all_ops.size() +
                    static_cast<std::size_t>(problem.op)](problem);
}

void run_kernel(InstructionSet set, const Problem& problem,
                const std::vector<const std::byte*>& inputs, std::byte* output,
                std::byte* second_output) {
  find_kernel(set, problem.type, problem.op)({.inputs = inputs.data(),
                                              .ranks = static_cast<int>(inputs.size()),
                                              .scalars = problem.scalars.data(),
                                              .output = output,
                                              .second_output = second_output,
                                              .bytes = problem.inputs[0].size()});
}

Bytes reduce_by_kernel(InstructionSet set, const Problem& problem) {
  std::vector<const std::byte*> inputs;
  inputs.reserve(problem.inputs.size());
  for (const Bytes& input : problem.inputs) inputs.push_back(input.data());
  Bytes output(problem.inputs[0].size(), std::byte{0xA5});
  run_kernel(set, problem, inputs, output.data());
  return output;
}

Bytes pack(DataType type, const std::vector<std::uint64_t>& values) {
  const std::size_t size = size_of(type);
  Bytes bytes(values.size() * size);
  for (std::size_t i = 0; i < values.size(); ++i) std::memcpy(&bytes[i * size], &values[i], size);
  return bytes;
}

}  // namespace allfold::numeric::testing
