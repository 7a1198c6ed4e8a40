#include "simulator/scenario.hpp"

#include <algorithm>
#include <cstring>
#include <functional>
#include <numeric>

#include "numeric/reference.hpp"
#include "numeric/scalar.hpp"
#include "util/math.hpp"
#include "util/text.hpp"

namespace allfold::testing {
namespace {

using enum CallKind;

bool is_any(CallKind kind, std::initializer_list<CallKind> kinds) {
  return std::ranges::find(kinds, kind) != kinds.end();
}

/// Works out a scenario from the definition of each call, sharing no code with the back end.
class Builder {
 public:
  Builder(const Recipe& recipe, Random& random)
      : recipe_(recipe), random_(random), size_(size_of(recipe.type)), parts_(recipe.ranks) {
    for (int i = 0; i < ranks() * ranks(); ++i) {
      uneven_.push_back(random_() % 4 == 0 ? 0 : random_() % (recipe.count + 1));
    }
    for (int rank = 0; rank < ranks(); ++rank) lay_out(rank);
    if (is_reduction(kind())) fill_operands();
    for (Part& part : parts_) part.expected = part.memory;
    for (int rank = 0; rank < ranks(); ++rank)
      is_reduction(kind()) ? reduce_to(rank) : copy_to(rank);
  }

  Scenario take() { return std::move(parts_); }

 private:
  [[nodiscard]] int ranks() const { return recipe_.ranks; }
  [[nodiscard]] CallKind kind() const { return recipe_.kind; }
  [[nodiscard]] bool input_in_pieces() const {
    return is_any(kind(),
                  {reduce_scatter, reduce_scatter_uneven, scatter, all_to_all, all_to_all_uneven});
  }
  [[nodiscard]] bool output_in_pieces() const {
    return is_any(kind(), {all_gather, all_gather_uneven, gather, all_to_all, all_to_all_uneven});
  }

  /// How many elements go from one rank to another.
  [[nodiscard]] std::size_t flow(int from, int to) const {
    switch (kind()) {
      case barrier: return 0;
      case reduce:
      case gather: return to == recipe_.root ? recipe_.count : 0;
      case scatter:
      case broadcast: return from == recipe_.root ? recipe_.count : 0;
      case send: return to == (from + recipe_.root) % ranks() ? recipe_.count : 0;
      case reduce_scatter_uneven: return uneven_[to];
      case all_gather_uneven: return uneven_[from];
      case all_to_all_uneven:
        return uneven_[recipe_.in_place && to < from ? to * ranks() + from : from * ranks() + to];
      default: return recipe_.count;
    }
  }

  /// End to end, or else all at the start. Sets `total` to the length of the buffer.
  std::vector<Extent> pieces(bool end_to_end, const std::function<std::size_t(int)>& count,
                             std::size_t& total) const {
    std::vector<Extent> result;
    for (int rank = 0; rank < ranks(); ++rank) {
      result.push_back({end_to_end ? total : 0, count(rank)});
      total = std::max(total, result.back().offset + count(rank));
    }
    return result;
  }

  std::size_t reserve(Part& part, std::size_t count) {
    const std::size_t shift = recipe_.misaligned ? random_() % 16 / size_ * size_ : 0;
    const std::size_t at = round_up(part.memory.size(), 16) + guard_bytes + shift;
    part.memory.resize(round_up(at + count * size_ + guard_bytes, 16));
    return at;
  }

  void lay_out(int rank) {
    Part& part = parts_[rank];
    part.rank = rank;
    part.source = (rank + ranks() - recipe_.root) % ranks();
    inputs_.push_back(pieces(
        input_in_pieces(), [&](int to) { return flow(rank, to); }, part.input.count));
    outputs_.push_back(pieces(
        output_in_pieces(), [&](int from) { return flow(from, rank); }, part.output.count));
    const bool in_place =
        recipe_.in_place && kind() != send && flow(rank, rank) > 0 && random_() % 4 != 0;
    if (in_place) {
      const std::size_t at = reserve(part, std::max(part.input.count, part.output.count));
      const bool same = input_in_pieces() == output_in_pieces();
      part.input.offset = at + (same ? 0 : outputs_[rank][rank].offset * size_);
      part.output.offset = at + (same ? 0 : inputs_[rank][rank].offset * size_);
    } else {
      part.input.offset = reserve(part, part.input.count);
      part.output.offset = reserve(part, part.output.count);
    }
    if (recipe_.op == Op::premul_sum) part.scalar_at = reserve(part, 1);
    for (std::size_t at = 0; at < part.memory.size(); at += sizeof(std::uint64_t)) {
      const std::uint64_t bits = random_();
      std::memcpy(&part.memory[at], &bits, sizeof bits);
    }
    part.call = make_call(rank, in_place);
    part.results = {{part.output.offset, part.output.count * size_}};
  }

  [[nodiscard]] Call make_call(int rank, bool in_place) const {
    Call call{.kind = kind(), .type = recipe_.type, .op = recipe_.op, .in_place = in_place};
    call.count = kind() == barrier ? 0 : recipe_.count;
    if (is_any(kind(), {reduce, gather, scatter, broadcast})) call.root = recipe_.root;
    if (kind() == send) call.peer = (rank + recipe_.root) % ranks();
    if (is_any(kind(), {reduce_scatter_uneven, all_gather_uneven, all_to_all_uneven})) {
      UnevenPieces pieces;
      if (input_in_pieces()) pieces.input = inputs_[rank];
      if (output_in_pieces()) pieces.output = outputs_[rank];
      call.uneven = std::make_shared<UnevenPieces>(pieces);
      call.count = kind() == all_to_all_uneven
                       ? 0
                       : std::max(parts_[rank].input.count, parts_[rank].output.count);
    }
    return call;
  }

  /// Random bits would hide a wrong order; these cancel and round.
  void fill_operands() {
    auto problem = numeric::testing::random_problem({recipe_.type, recipe_.op}, ranks(),
                                                    parts_[0].input.count + 1, random_);
    for (Part& part : parts_) {
      const Bytes& values = problem.inputs[part.rank];
      std::memcpy(&part.memory[part.input.offset], values.data(), part.input.count * size_);
      if (recipe_.op != Op::premul_sum) continue;
      std::memcpy(&part.memory[part.scalar_at], &values[part.input.count * size_], size_);
      part.call.scalar = numeric::load_scalar(recipe_.type, &part.memory[part.scalar_at]);
      if (random_() % 2 == 0) continue;
      part.scalar_at = 0;
      part.call.scalar = numeric::encode_scalar(recipe_.type, std::int64_t{part.rank + 2});
    }
  }

  [[nodiscard]] Bytes sent(int from, int to) const {
    const Part& part = parts_[from];
    const std::byte* first = &part.memory[part.input.offset + inputs_[from][to].offset * size_];
    return {first, first + flow(from, to) * size_};
  }

  void deliver(int from, int to, const Bytes& bytes) {
    Part& part = parts_[to];
    std::ranges::copy(bytes,
                      &part.expected[part.output.offset + outputs_[to][from].offset * size_]);
  }

  void copy_to(int to) {
    for (int from = 0; from < ranks(); ++from) deliver(from, to, sent(from, to));
  }

  void reduce_to(int to) {
    if (ranks() == 1 && recipe_.op != Op::premul_sum) return copy_to(to);
    numeric::testing::Problem problem{recipe_.type, recipe_.op, {}};
    for (const Part& part : parts_) {
      problem.inputs.push_back(sent(part.rank, to));
      problem.scalars.push_back(part.call.scalar);
    }
    if (to == 0 || kind() != all_reduce) result_ = numeric::testing::reduce_by_element(problem);
    deliver(0, to, result_);
  }

  const Recipe& recipe_;
  Random& random_;
  std::size_t size_;
  Scenario parts_;
  std::vector<std::size_t> uneven_;
  /// By rank, then by peer.
  std::vector<std::vector<Extent>> inputs_, outputs_;
  Bytes result_;
};

}  // namespace

Recipe random_recipe(int ranks, std::size_t most_bytes, Random& random) {
  static constexpr std::array kinds{all_reduce,
                                    all_reduce,
                                    all_reduce,
                                    reduce,
                                    reduce_scatter,
                                    reduce_scatter_uneven,
                                    all_gather,
                                    all_gather_uneven,
                                    gather,
                                    scatter,
                                    broadcast,
                                    all_to_all,
                                    all_to_all_uneven,
                                    barrier,
                                    send};
  static constexpr std::array floats{DataType::float8_e4m3, DataType::float8_e5m2,
                                     DataType::float16, DataType::bfloat16, DataType::float32};
  static const auto pairs = numeric::testing::supported_pairs();
  Recipe recipe{.kind = kinds[random() % kinds.size()], .ranks = ranks};
  // Half the calls are of the sort that programs make, and that has code of its own.
  const bool usual = random() % 2 == 0;
  const numeric::TypeAndOp float_sum{floats[random() % floats.size()],
                                     random() % 2 == 0 ? Op::sum : Op::avg};
  const auto [type, op] = usual ? float_sum : pairs[random() % pairs.size()];
  recipe.type = type;
  recipe.op = is_reduction(recipe.kind) ? op : Op::sum;
  // Short messages are as likely as long ones.
  recipe.count = random() % ((most_bytes >> random() % 4 * 3) / size_of(type) + 2);
  recipe.root = static_cast<int>(random() % ranks);
  recipe.in_place = random() % 2 == 0;
  recipe.misaligned = random() % (usual ? 8 : 2) == 0;
  if (usual && random() % 4 != 0) recipe.count = round_up(recipe.count, 16 / size_of(type));
  return recipe;
}

std::string describe(const Recipe& recipe) {
  return concat(recipe.kind, " (kind ", static_cast<int>(recipe.kind), ") of ", recipe.count, " × ",
                recipe.type, ", ", recipe.op, ", root ", recipe.root, ", on ", recipe.ranks,
                " ranks", recipe.in_place ? ", in place" : "",
                recipe.misaligned ? ", misaligned" : "");
}

std::vector<Call> Part::calls_at(std::byte* base) const {
  std::vector<Call> calls{call};
  calls[0].input = base + input.offset;
  calls[0].output = base + output.offset;
  if (scalar_at != 0) calls[0].scalar_address = base + scalar_at;
  if (fused) {
    calls[0].norm = std::make_shared<FusedNorm>(fused->at(base));
    calls[0].signature = signature_of(*calls[0].norm, calls[0].type, nullptr);
    return calls;
  }
  if (call.kind == send) {
    calls.push_back(calls[0]);
    calls[1].kind = recv;
    calls[1].peer = source;
  }
  for (Call& each : calls) {
    each.signature =
        Signature::make(each.kind, each.type, each.op,
                        is_point_to_point(each.kind) ? each.peer : each.root, each.count);
  }
  return calls;
}

Bytes Part::after_failure() const {
  Bytes filled = memory;
  for (const ByteRange range : results)
    std::fill_n(&filled[range.offset], range.bytes, std::byte{0xFF});
  return filled;
}

Scenario make_scenario(const Recipe& recipe, Random& random) {
  return Builder(recipe, random).take();
}

}  // namespace allfold::testing
