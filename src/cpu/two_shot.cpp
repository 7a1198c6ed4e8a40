// Two hops, for a large all-reduce or reduce: each rank reduces one slice, and the slices are then
// gathered. The hops are pipelined: in one round a rank posts step k of its input in the other
// ranks' mailboxes, and step k - 1 of its result in its slot.
//
// Ranks that prefer mailboxes and stage everything relay instead: each writes its result over the
// operands that it was sent, and the next operands go over those. No rank then writes a line that
// another was the last to read.

#include "cpu/rounds.hpp"
#include "util/math.hpp"

namespace allfold::cpu {
namespace {

class TwoShot {
 public:
  TwoShot(CpuEngine& engine, const Call& call, plan::CpuPlan plan)
      : engine_(engine),
        call_(call),
        plan_(plan),
        rounds_(engine, call, call.count * size_of(call.type)),
        bytes_(call.count * size_of(call.type)),
        slice_bytes_(round_up(divide_up(bytes_, engine.size), plan::shortest_cache_line)),
        step_(plan.step) {}

  [[nodiscard]] Rounds& rounds() { return rounds_; }
  [[nodiscard]] std::size_t step() const { return step_; }
  [[nodiscard]] std::size_t slice_bytes() const { return slice_bytes_; }
  [[nodiscard]] bool any_output_exported() const { return any_output_exported_; }

  // Zero-copy is safe in place too: a step of the input is overwritten only by its own result,
  // which its one reader has by then made.
  void make_offer() {
    if (plan_.choice.protocol == Protocol::direct) {
      mine_.input = engine_.zero_copy.export_buffer(call_.input, bytes_);
      if (is_among_all(call_.kind))
        mine_.output = engine_.zero_copy.export_buffer(call_.output, bytes_);
    }
    rounds_.offer(mine_);
    rounds_.report(plan_.choice, mine_.input != 0 || mine_.output != 0);
  }

  /// For a longer slice it was measured to cost more than it saves.
  void reclaim_slot() const {
    constexpr std::size_t longest = 512;
    if (slice_bytes_ <= longest)
      rounds_.reclaim(engine_.scratch.slot(engine_.rank, engine_.slot_phase), slice_bytes_);
  }

  void read_first_round() {
    rounds_.agree();
    rounds_.collect_offers();
    bool all_exported = true;
    for (const RoundHeader::Offer& offer : engine_.offers) {
      any_input_exported_ |= offer.input != 0;
      any_output_exported_ |= offer.output != 0;
      all_exported &= offer.input != 0 && offer.output != 0;
    }
    if (all_exported)
      step_ = plan::cpu_direct_step / engine_.size / plan::shortest_cache_line *
              plan::shortest_cache_line;
  }

  void stage_inputs(std::size_t at) const {
    if (mine_.input != 0) return;
    for (int distance = 1; distance < engine_.size; ++distance) {
      const int owner = peer_at(distance);
      const auto [offset, bytes] = slice(owner, at);
      if (bytes > 0)
        rounds_.copier().stage(engine_.scratch.mailbox(engine_.rank, owner, engine_.mailbox_phase),
                               call_.input + offset, bytes);
    }
  }

  void reduce_own_slice(std::size_t at) const {
    const int rank = engine_.rank;
    const auto [offset, bytes] = slice(rank, at);
    if (bytes == 0) return;
    const ZeroCopy::ReadGuard reading(engine_.zero_copy, call_, any_input_exported_);
    for (int peer = 0; peer < engine_.size; ++peer) {
      const BufferHandle handle = engine_.offers[peer].input;
      engine_.operands[peer] = peer == rank ? call_.input + offset
                               : handle != 0
                                   ? engine_.zero_copy.import_bytes(peer, handle, offset, bytes)
                                   : engine_.scratch.mailbox(peer, rank, engine_.mailbox_phase);
    }
    std::byte* slot = engine_.scratch.slot(rank, engine_.slot_phase);
    if (call_.output == nullptr) return rounds_.reduce(slot, nullptr, bytes);
    const bool stages = is_among_all(call_.kind) && mine_.output == 0;
    rounds_.reduce(call_.output + offset, stages ? slot : nullptr, bytes);
  }

  void gather_results(std::size_t at) const {
    if (call_.output == nullptr) return;
    const ZeroCopy::ReadGuard reading(engine_.zero_copy, call_, any_output_exported_);
    for (int distance = 1; distance < engine_.size; ++distance) {
      const int owner = peer_at(distance);
      const auto [offset, bytes] = slice(owner, at);
      if (bytes == 0) continue;
      const BufferHandle handle = engine_.offers[owner].output;
      const std::byte* from = handle != 0
                                  ? engine_.zero_copy.import_bytes(owner, handle, offset, bytes)
                                  : engine_.scratch.slot(owner, engine_.slot_phase);
      rounds_.copier().fetch(call_.output + offset, from, bytes);
    }
  }

  [[nodiscard]] bool relays() const {
    return plan::cpu_prefers_mailboxes(engine_.topology) && is_among_all(call_.kind) &&
           !any_input_exported_ && !any_output_exported_;
  }

  void reduce_in_mailbox(std::size_t at) const {
    const auto [offset, bytes] = slice(engine_.rank, at);
    if (bytes == 0) return;
    for (int peer = 0; peer < engine_.size; ++peer) engine_.operands[peer] = mailbox_from(peer);
    engine_.operands[engine_.rank] = call_.input + offset;
    rounds_.reduce(call_.output + offset, mailbox_from(peer_at(1)), bytes);
    for (int distance = 2; distance < engine_.size; ++distance)
      std::memcpy(mailbox_from(peer_at(distance)), call_.output + offset, bytes);
  }

  void swap_result_for_next_input(std::size_t at) const {
    const Copier& copier = rounds_.copier();
    for (int distance = 1; distance < engine_.size; ++distance) {
      const int owner = peer_at(distance);
      const ByteRange result = slice(owner, at);
      const ByteRange input = slice(owner, at + step_);
      std::byte* const output = call_.output + result.offset;
      std::byte* const mailbox = mailbox_from(owner);
      if (copier.cold() && result.bytes == input.bytes) {
        copier.exchange(output, mailbox, call_.input + input.offset, input.bytes);
      } else {
        copier.fetch(output, mailbox, result.bytes);
        std::memcpy(mailbox, call_.input + input.offset, input.bytes);
      }
    }
  }

 private:
  [[nodiscard]] int peer_at(int distance) const { return (engine_.rank + distance) % engine_.size; }
  /// A phase later it is the mailbox to that rank.
  [[nodiscard]] std::byte* mailbox_from(int peer) const {
    return engine_.scratch.mailbox(peer, engine_.rank, engine_.mailbox_phase);
  }

  /// The step at `at` of the slice that `owner` reduces.
  [[nodiscard]] ByteRange slice(int owner, std::size_t at) const {
    return step_of(step_of({0, bytes_}, owner * slice_bytes_, slice_bytes_), at, step_);
  }

  CpuEngine& engine_;
  const Call& call_;
  plan::CpuPlan plan_;
  Rounds rounds_;
  std::size_t bytes_;
  std::size_t slice_bytes_;
  std::size_t step_;
  RoundHeader::Offer mine_{};
  bool any_input_exported_ = false;
  bool any_output_exported_ = false;
};

}  // namespace

CallCoroutine two_shot(CpuEngine& engine, const Call& call, plan::CpuPlan plan) {
  TwoShot shot(engine, call, plan);
  Rounds& rounds = shot.rounds();
  shot.make_offer();
  shot.stage_inputs(0);
  const Condition posted = rounds.post_first(shot.slice_bytes() > 0);
  shot.reclaim_slot();
  co_await posted;
  shot.read_first_round();
  for (std::size_t at = 0; shot.relays();) {
    shot.reduce_in_mailbox(at);
    ++engine.mailbox_phase;
    co_await rounds.post();
    rounds.passed();
    shot.swap_result_for_next_input(at);
    ++engine.mailbox_phase;
    at += shot.step();
    if (at >= shot.slice_bytes()) co_return;
    co_await rounds.post();
    rounds.passed();
  }
  for (std::size_t at = 0; at < shot.slice_bytes(); at += shot.step()) {
    shot.reduce_own_slice(at);
    ++engine.mailbox_phase;
    shot.stage_inputs(at + shot.step());
    co_await rounds.post();
    rounds.passed();
    shot.gather_results(at);
    ++engine.slot_phase;
  }
  if (shot.any_output_exported()) {
    co_await rounds.post();
    rounds.passed();
  }
}

}  // namespace allfold::cpu
