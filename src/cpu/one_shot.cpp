// One hop: each rank reads what it needs from every other, and copies or reduces it. That serves
// every collective. packets.cpp does the same for the shortest.
#include <algorithm>

#include "core/failure.hpp"
#include "cpu/broadcast_stream.hpp"
#include "cpu/rounds.hpp"

namespace allfold::cpu {
namespace {

/// The bytes that a rank moves in all, as far as the signature tells.
std::size_t total_bytes(const Call& call, int ranks) {
  const bool counts_one_piece =
      !call.uneven && is_among_all(call.kind) && (scatters(call.kind) || gathers(call.kind));
  const std::size_t count = call.uneven ? call.signature.count : call.count;
  return count * size_of(call.type) * (counts_one_piece ? ranks : 1);
}

class OneShot {
 public:
  OneShot(CpuEngine& engine, const Call& call, plan::CpuPlan plan)
      : engine_(engine),
        call_(call),
        plan_(plan),
        rounds_(engine, call, total_bytes(call, engine.size)),
        route_(call, engine.rank, engine.size),
        stream_(engine, call, rounds_.copier(),
                plan::cpu_broadcast_chunk(call.count * size_of(call.type), engine.topology)),
        addressed_(plan::cpu_one_shot_is_addressed(call.kind, engine.topology)),
        step_(plan.step),
        longest_(call.count * size_of(call.type)) {}

  [[nodiscard]] Rounds& rounds() { return rounds_; }

  /// Fills the first round's slot.
  void open() {
    make_offer();
    rounds_.report(plan_.choice, exported_);
    stage();
  }

  /// Reads what the others said in the first round.
  void read_first_round() {
    rounds_.agree();
    rounds_.collect_offers();
    if (call_.uneven) read_pieces();
    bool all_exported = true;
    for (int peer = 0; peer < engine_.size; ++peer) {
      const bool exported = engine_.offers[peer].input != 0;
      any_exported_ |= exported;
      any_single_copy_ |= exported && uses_single_copy(peer);
      all_exported &= exported || !route_.sends(peer);
    }
    if (all_exported) step_ = plan::cpu_direct_step;
    if (any_exported_ && !route_.sends()) rounds_.report(plan_.choice, true);
  }

  /// Copies the current step of this rank's input into its next slot.
  void stage() {
    if (exported_ || exchanged_ || is_delivered(engine_.rank) || !route_.sends()) return;
    if (streams()) {
      begin_stream(rounds_.next());
      return stream_.write_chunk();
    }
    if (!addressed_) return stage_for(0);
    for (int peer = 0; peer < engine_.size; ++peer) {
      if (peer != engine_.rank) stage_for(peer);
    }
  }

  /// Posts the round of what `stage` has begun, and finishes that.
  Condition post(bool is_first) {
    const Condition posted = is_first ? rounds_.post_first(takes_several_rounds()) : rounds_.post();
    if (streams() && route_.sends()) stream_.write_rest();
    return posted;
  }

  /// After such a round: what is still to be read before `deliver`.
  BroadcastStream& incoming_stream() {
    if (streams() && !route_.sends()) begin_stream(rounds_.latest());
    return stream_;
  }

  /// Writes the current step of this rank's output. False if that was the last.
  bool deliver() {
    const ZeroCopy::ReadGuard reading(engine_.zero_copy, call_, any_exported_);
    if (is_reduction(call_.kind)) {
      reduce();
    } else if (!streams()) {
      exchanged_ = can_exchange();
      copy();
    }
    ++(addressed_ ? engine_.mailbox_phase : engine_.slot_phase);
    at_ += step_;
    return at_ < longest_;
  }

  /// An exporter must know that all have finished reading. And in an uneven all-to-all, only its
  /// receiver knows of a piece with the wrong count.
  [[nodiscard]] bool needs_closing_round() const {
    return any_exported_ || (has_pairwise_counts(call_.kind) && !restarted_);
  }

  /// Fills the closing round's slot.
  void close() const {
    if (!any_single_copy_) return;
    engine_.scratch.header(engine_.rank, rounds_.next()).packet[0] = std::byte{refused_};
  }

  /// After the closing round: whether the kernel refused any rank a copy.
  [[nodiscard]] bool any_copy_refused() const {
    if (!any_single_copy_) return false;
    for (int peer = 0; peer < engine_.size; ++peer) {
      if (peer != engine_.rank &&
          engine_.scratch.header(peer, rounds_.latest()).packet[0] != std::byte{})
        return true;
    }
    return refused_;
  }

  /// All ranks start again with just the buffers that the kernel was to copy, and stage those.
  /// Other inputs may have been overwritten.
  void restart_with_staging() {
    engine_.zero_copy.disable_single_copy();
    rounds_.report(plan_.choice, false);
    restarted_ = true;
    exported_ = any_exported_ = false;
    step_ = plan_.step;
    at_ = 0;
  }

 private:
  /// As far as this rank can tell before the first.
  [[nodiscard]] bool takes_several_rounds() const {
    return exported_ || (call_.uneven ? has_pairwise_counts(call_.kind) : longest_ > step_);
  }

  /// Whether it is a broadcast that its root stages.
  [[nodiscard]] bool streams() const {
    return call_.kind == CallKind::broadcast && engine_.size > 1 && !exported_ && !any_exported_;
  }
  void begin_stream(std::uint64_t round) {
    stream_.begin(at_, step_of({0, longest_}, at_, step_).bytes, round);
  }

  [[nodiscard]] bool uses_single_copy(int rank) const {
    return ZeroCopy::is_single_copy(engine_.offers[rank].input);
  }
  /// Whether the rank's data has arrived already.
  [[nodiscard]] bool is_delivered(int rank) const { return restarted_ && !uses_single_copy(rank); }

  [[nodiscard]] std::byte* staging(int from, int to) const {
    const CpuScratch& scratch = engine_.scratch;
    return addressed_ ? scratch.mailbox(from, to, engine_.mailbox_phase)
                      : scratch.slot(from, engine_.slot_phase);
  }

  void make_offer() {
    std::size_t end = 0;
    std::size_t longest = 0;
    for (int peer = 0; peer < (route_.scatters() ? engine_.size : 1); ++peer) {
      const auto [offset, bytes] = route_.outgoing(peer);
      end = std::max(end, offset + bytes);
      longest = std::max(longest, bytes);
    }
    if (call_.uneven && route_.scatters()) {
      std::ranges::copy(call_.uneven->input, engine_.scratch.pieces(engine_.rank, rounds_.next()));
    }
    const bool exports =
        plan_.choice.protocol == Protocol::direct && route_.sends() && !overwrites_input(call_);
    BufferHandle handle = exports ? engine_.zero_copy.export_buffer(call_.input, end) : 0;
    if (exports && handle == 0 &&
        plan::cpu_uses_single_copy(call_.kind, longest, !call_.in_place, engine_.topology))
      handle = engine_.zero_copy.export_single_copy(call_.input, end);
    exported_ = handle != 0;
    rounds_.offer({handle, 0, longest, 0});
  }

  void read_pieces() {
    longest_ = std::ranges::max(engine_.offers, {}, &RoundHeader::Offer::longest).longest;
    if (!route_.scatters()) return;
    for (int peer = 0; peer < engine_.size; ++peer) {
      if (peer == engine_.rank) continue;
      const Extent piece = engine_.scratch.pieces(peer, rounds_.latest())[engine_.rank];
      engine_.piece_offsets[peer] = route_.in_bytes(piece).offset;
      if (route_.in_bytes(piece).bytes != route_.incoming(peer).bytes)
        fail_on_piece(peer, piece.count);
    }
  }

  void fail_on_piece(int peer, std::size_t sent) const {
    const std::size_t expected = route_.incoming(peer).bytes / size_of(call_.type);
    engine_.team.monitor().fail(piece_mismatch(call_, engine_.team.in_communicator(peer), sent,
                                               engine_.communicator_rank, expected));
    engine_.team.throw_if_failed();
  }

  /// Whether staging memory has the same writer in every round.
  [[nodiscard]] bool is_one_way() const {
    return route_.has_root() || (!addressed_ && engine_.size > 2 && !is_reduction(call_.kind));
  }

  void stage_for(int peer) const {
    const auto [offset, bytes] = step_of(route_.outgoing(peer), at_, step_);
    if (bytes == 0 || engine_.size == 1) return;
    std::byte* to = staging(engine_.rank, peer);
    const std::byte* from = call_.input + offset;
    if (is_one_way()) {
      engine_.one_way.stage(to, from, bytes);
    } else {
      rounds_.copier().stage(to, from, bytes);
    }
  }

  [[nodiscard]] BufferHandle handle_of(int peer) const {
    return any_exported_ && peer != engine_.rank ? engine_.offers[peer].input : 0;
  }

  /// Where the current step lies in what `peer` has exported.
  [[nodiscard]] std::size_t exported_offset(int peer) const {
    const bool own_offsets = call_.uneven && route_.scatters();
    return at_ + (own_offsets ? engine_.piece_offsets[peer] : route_.outgoing(engine_.rank).offset);
  }

  /// Where the current step from `peer` can be read.
  [[nodiscard]] const std::byte* source(int peer, std::size_t bytes) const {
    const int rank = engine_.rank;
    if (peer == rank) return call_.input + route_.outgoing(rank).offset + at_;
    const BufferHandle handle = handle_of(peer);
    if (handle == 0) return staging(peer, rank);
    return engine_.zero_copy.import_bytes(peer, handle, exported_offset(peer), bytes);
  }

  void reduce() const {
    const auto [offset, bytes] = step_of(route_.incoming(0), at_, step_);
    if (bytes == 0 || !route_.receives_from(0)) return;
    for (int peer = 0; peer < engine_.size; ++peer) engine_.operands[peer] = source(peer, bytes);
    rounds_.reduce(call_.output + offset, nullptr, bytes);
  }

  /// Whether a whole next step for each peer is to be staged just where this one lies.
  [[nodiscard]] bool can_exchange() const {
    const bool is_mutual = is_among_all(call_.kind) && gathers(call_.kind) && !call_.uneven &&
                           (route_.scatters() || engine_.size == 2);
    return rounds_.copier().cold() && is_mutual && !any_exported_ && !restarted_ &&
           at_ + 2 * step_ <= longest_;
  }

  void copy() {
    // Each rank starts with its own piece, which spreads the readers over the senders.
    for (int distance = 0, peer = engine_.rank; distance < engine_.size;
         ++distance, peer = peer + 1 == engine_.size ? 0 : peer + 1) {
      if (!route_.receives_from(peer) || is_delivered(peer)) continue;
      const auto [offset, bytes] = step_of(route_.incoming(peer), at_, step_);
      if (bytes == 0) continue;
      std::byte* to = call_.output + offset;
      if (const BufferHandle handle = handle_of(peer); handle != 0) {
        refused_ |= !engine_.zero_copy.copy(peer, handle, exported_offset(peer), bytes, to,
                                            rounds_.copier());
      } else if (exchanged_ && peer != engine_.rank) {
        const std::byte* next = call_.input + route_.outgoing(peer).offset + at_ + step_;
        rounds_.copier().exchange(to, staging(peer, engine_.rank), next, bytes);
      } else if (const std::byte* from = source(peer, bytes); from != to) {
        distance == 0 ? rounds_.copier().deliver(to, from, bytes)
                      : rounds_.copier().fetch(to, from, bytes);
      }
    }
  }

  CpuEngine& engine_;
  const Call& call_;
  plan::CpuPlan plan_;
  Rounds rounds_;
  Route route_;
  BroadcastStream stream_;
  /// It stages in the mailboxes, and not in the slots.
  bool addressed_;
  /// Every transfer advances by `step_` bytes a round, and has come to `at_`.
  std::size_t step_;
  std::size_t at_ = 0;
  std::size_t longest_;
  bool exported_ = false;
  bool any_exported_ = false;
  bool any_single_copy_ = false;
  /// The kernel has refused this rank a copy.
  bool refused_ = false;
  bool restarted_ = false;
  /// `deliver` has staged the next step too.
  bool exchanged_ = false;
};

}  // namespace

CallCoroutine one_shot(CpuEngine& engine, const Call& call, plan::CpuPlan plan) {
  OneShot shot(engine, call, plan);
  Rounds& rounds = shot.rounds();
  shot.open();
  co_await shot.post(true);
  shot.read_first_round();
  for (;;) {
    for (BroadcastStream& stream = shot.incoming_stream(); !stream.finished(); stream.read_staged())
      co_await stream.next_chunk_staged();
    if (!shot.deliver()) {
      if (!shot.needs_closing_round()) co_return;
      shot.close();
      co_await rounds.post();
      rounds.passed();
      if (!shot.any_copy_refused()) co_return;
      shot.restart_with_staging();
    }
    shot.stage();
    co_await shot.post(false);
    rounds.passed();
  }
}

}  // namespace allfold::cpu
