// A reduction over parts. A rank folds each of its subtrees as it stages it, and a rank that
// reduces folds its own parts together with what the others have staged. The rounds are those of
// one_shot.cpp and two_shot.cpp.
#include <vector>

#include "cpu/rounds.hpp"
#include "numeric/partials.hpp"
#include "util/math.hpp"

namespace allfold::cpu {
namespace {

class PartsReduction {
 public:
  PartsReduction(CpuEngine& engine, const Call& call)
      : engine_(engine),
        call_(call),
        parts_(*call.parts),
        plan_(plan::plan_cpu_parts(call, engine.topology)),
        rule_(call.fold_rule(engine.size)),
        rounds_(engine, call, call.count * size_of(call.output_type())),
        route_(call, engine.rank, engine.size),
        span_(is_two_shot()
                  ? round_up(divide_up(call.count, engine.size), plan::shortest_cache_line)
                  : call.count) {
    rule_.scalar = numeric::scalar_of(call);
    rounds_.report(plan_.choice, false);
  }

  [[nodiscard]] Rounds& rounds() { return rounds_; }
  [[nodiscard]] bool is_two_shot() const { return plan_.choice.algorithm == Algorithm::two_shot; }
  [[nodiscard]] bool has_step(std::size_t step) const { return step * plan_.step < span_; }

  void stage(std::size_t step) {
    if (!is_addressed() && route_.sends()) stage_for(engine_.rank, step);
    for (int distance = 1; is_addressed() && distance < engine_.size; ++distance)
      stage_for((engine_.rank + distance) % engine_.size, step);
  }

  void reduce(std::size_t step) {
    if (is_two_shot() || route_.receives_from(0)) fold_all(step);
    ++(is_addressed() ? engine_.mailbox_phase : engine_.slot_phase);
  }

  /// Of a two-shot.
  void gather(std::size_t step) const {
    for (int distance = 1; route_.receives_from(0) && distance < engine_.size; ++distance) {
      const int owner = (engine_.rank + distance) % engine_.size;
      const auto [offset, count] = share_of(owner, step);
      if (count == 0) continue;
      const FoldBuffer slot{engine_.scratch.slot(owner, engine_.slot_phase), true};
      if (call_.narrows_at_root()) {
        numeric::fold_partials(engine_.instruction_set, rule_, {&slot, 1}, {output(offset)}, count);
      } else {
        rounds_.copier().deliver(output(offset), slot.data, count * size_of(rule_.result_type));
      }
    }
    ++engine_.slot_phase;
  }

 private:
  /// Whether each rank reduces other elements.
  [[nodiscard]] bool is_addressed() const { return is_two_shot() || route_.scatters(); }

  /// The elements of a part that `owner` reduces in a step.
  [[nodiscard]] Extent share_of(int owner, std::size_t step) const {
    const Extent piece = route_.piece_to(owner);
    ByteRange share{piece.offset, piece.count};
    if (is_two_shot()) share = share.clip({owner * span_, span_});
    share = share.clip({step * plan_.step, plan_.step});
    return {share.offset, share.bytes};
  }

  [[nodiscard]] std::byte* output(std::size_t element) const {
    return call_.output + element * size_of(rule_.result_type);
  }

  [[nodiscard]] FoldBuffer staging(const Subtree& subtree, int owner) const {
    std::byte* const start =
        is_addressed() ? engine_.scratch.mailbox(subtree.rank, owner, engine_.mailbox_phase)
                       : engine_.scratch.slot(subtree.rank, engine_.slot_phase);
    return {start + subtree.offset * plan_.step, subtree.partial};
  }

  void add_own(const Subtree& subtree, std::size_t element) {
    const bool partial = parts_.is_folded && subtree.partial;
    std::byte* const first = const_cast<std::byte*>(call_.input) +
                             parts_.buffer_of(subtree) * parts_.stride +
                             element * rule_.widths().of_source(partial);
    add_operands(operands_, parts_.buffers_of(subtree), subtree.merges, [&](int index) {
      return FoldBuffer{first + index * parts_.stride, partial};
    });
  }

  void stage_for(int owner, std::size_t step) {
    const auto [offset, count] = share_of(owner, step);
    if (count == 0) return;
    for (const Subtree& subtree : parts_.dealing.of_rank(engine_.rank)) {
      operands_.clear();
      add_own(subtree, offset);
      const FoldBuffer to = staging(subtree, owner);
      if (parts_.is_folded || !subtree.partial) {
        rounds_.copier().stage(to.data, operands_[0].buffer.data,
                               count * rule_.widths().of_source(to.partial));
      } else {
        numeric::fold_subtrees(engine_.instruction_set, rule_, operands_, to, count);
      }
    }
  }

  void fold_all(std::size_t step) {
    const auto [offset, count] = share_of(engine_.rank, step);
    if (count == 0) return;
    operands_.clear();
    for (const Subtree& subtree : parts_.dealing.subtrees()) {
      if (subtree.rank == engine_.rank) {
        add_own(subtree, offset);
      } else {
        operands_.push_back({staging(subtree, engine_.rank), subtree.merges});
      }
    }
    std::byte* const slot = engine_.scratch.slot(engine_.rank, engine_.slot_phase);
    const FoldBuffer to = route_.receives_from(0)
                              ? FoldBuffer{output(is_two_shot() ? offset : step * plan_.step)}
                              : FoldBuffer{slot, true};
    numeric::fold_subtrees(engine_.instruction_set, rule_, operands_, to, count);
    if (is_two_shot() && is_among_all(call_.kind))
      std::memcpy(slot, to.data, count * size_of(rule_.result_type));
  }

  CpuEngine& engine_;
  const Call& call_;
  const CallParts& parts_;
  plan::CpuPlan plan_;
  FoldRule rule_;
  Rounds rounds_;
  Route route_;
  /// The most elements that one rank reduces.
  std::size_t span_;
  std::vector<numeric::SubtreeOperand> operands_;
};

}  // namespace

CallCoroutine reduce_parts(CpuEngine& engine, const Call& call) {
  PartsReduction reduction(engine, call);
  Rounds& rounds = reduction.rounds();
  reduction.stage(0);
  co_await rounds.post_first(reduction.has_step(reduction.is_two_shot() ? 0 : 1));
  rounds.agree();
  for (std::size_t step = 0; reduction.has_step(step); ++step) {
    reduction.reduce(step);
    if (!reduction.is_two_shot() && !reduction.has_step(step + 1)) break;
    reduction.stage(step + 1);
    co_await rounds.post();
    rounds.passed();
    if (reduction.is_two_shot()) reduction.gather(step);
  }
}

}  // namespace allfold::cpu
