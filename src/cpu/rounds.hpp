// A collective is a sequence of rounds. In each, every rank fills its slot, posts the round's
// number, waits for everyone else's, and reads their slots. Two slots are enough: a rank that has
// seen all of round r + 1 knows that everyone has finished reading round r. A rank finishes
// reading a round before it writes the next, which may lie in the same place (scratch.hpp).
#pragma once

#include <cstring>

#include "core/route.hpp"
#include "cpu/copy.hpp"
#include "cpu/engine.hpp"
#include "numeric/scalar.hpp"

namespace allfold::cpu {

/// What is left of `range` from `at` on, up to `most` bytes.
inline ByteRange step_of(ByteRange range, std::size_t at, std::size_t most) {
  return at < range.bytes ? ByteRange{range.offset + at, std::min(most, range.bytes - at)}
                          : ByteRange{};
}

inline bool overwrites_input(const Call& call) {
  return call.in_place && overwrites_input_in_place(call.kind);
}

/// What the algorithms share: posting rounds, checking the first one, and reducing.
class Rounds {
 public:
  /// `bytes` is about the length of the call's longer buffer.
  Rounds(CpuEngine& engine, const Call& call, std::size_t bytes)
      : Rounds(engine, call, {call.kind, bytes, engine.size, overwrites_input(call)}) {}
  Rounds(CpuEngine& engine, const Call& call, Copier copier)
      : engine_(engine), call_(call), copier_(copier) {}

  [[nodiscard]] const Copier& copier() const { return copier_; }

  [[nodiscard]] std::uint64_t latest() const { return engine_.round; }
  [[nodiscard]] std::uint64_t next() const { return engine_.round + 1; }

  /// Posts the next round. The result is for `co_await`, after which comes `passed` or `agree`.
  [[gnu::always_inline]] Condition post(bool more_follow = false) {
    // A rank that has failed by now cannot finish, and may have reused a buffer that it exported.
    engine_.zero_copy.check_exporters(call_);
    const std::uint64_t round = ++engine_.round;
    const CpuScratch& scratch = engine_.scratch;
    scratch.header(engine_.rank, round).round.store(round, std::memory_order_release);
    return scratch.all_posted(engine_.rank, round, more_follow);
  }

  /// The same for the call's first round, which carries its signature.
  [[gnu::always_inline]] Condition post_first(bool more_follow) {
    RoundHeader& header = engine_.scratch.header(engine_.rank, next());
    std::uint64_t& scalar = engine_.scalars[engine_.rank];
    scalar = numeric::scalar_of(call_);
    header.signature = call_.signature;
    header.scalar = scalar;
    return post(more_follow);
  }

  /// Only the last rank to post can end another's wait, and it gets here at once.
  void passed() const { engine_.wake_all(); }

  /// After the first round: fails unless every rank has made the same call.
  [[gnu::always_inline]] void agree() {
    passed();
    for (int peer = 0; peer < engine_.size; ++peer) {
      if (peer == engine_.rank) continue;
      const RoundHeader& header = engine_.scratch.header(peer, latest());
      engine_.scalars[peer] = header.scalar;
      if (header.signature != call_.signature)
        fail_on_signature(engine_, call_, peer, header.signature);
    }
  }

  void offer(const RoundHeader::Offer& offer) const {
    engine_.zero_copy.prepare_to_import();
    engine_.offers[engine_.rank] = engine_.scratch.header(engine_.rank, next()).offer = offer;
  }

  /// After the first round: the headers will be reused, so the offers are kept.
  void collect_offers() {
    for (int peer = 0; peer < engine_.size; ++peer) {
      if (peer != engine_.rank) engine_.offers[peer] = engine_.scratch.header(peer, latest()).offer;
    }
  }

  /// Notes for `last_choice` what this rank did.
  void report(Choice planned, bool exported) const {
    if (planned.protocol == Protocol::direct && !exported) planned.protocol = Protocol::simple;
    engine_.last_choice.store(planned, std::memory_order_relaxed);
  }

  /// Takes memory that this rank will soon write back from the several cores that last read it.
  void reclaim(const std::byte* staging, std::size_t bytes) const {
    if (engine_.size <= 2 || engine_.topology.oversubscribed) return;
    for (std::size_t at = 0; at < std::min(bytes, most_reclaimed);
         at += engine_.scratch.cache_line())
      prefetch_to_write(staging + at);
  }

  /// Reduces the engine's operands. `second_output` may be null.
  void reduce(std::byte* output, std::byte* second_output, std::size_t bytes) const {
    if (engine_.size == 1 && call_.op != Op::premul_sum) {
      std::memmove(output, engine_.operands[0], bytes);
      return;
    }
    const std::byte* const prefetched = copier_.cold() ? engine_.operands[engine_.rank]
                                        : copier_.prefetches_peer(bytes)
                                            ? engine_.operands[1 - engine_.rank]
                                            : nullptr;
    numeric::find_kernel(engine_.instruction_set, call_.type,
                         call_.op)({engine_.operands.data(), engine_.size, engine_.scalars.data(),
                                    output, second_output, bytes, prefetched});
  }

 private:
  static constexpr std::size_t most_reclaimed = 2048;

  /// Whichever rank gets here first, rank 0 is one side of the report.
  [[gnu::cold, gnu::noinline]] static void fail_on_signature(const CpuEngine& engine,
                                                             const Call& call, int peer,
                                                             Signature theirs) {
    const int first = engine.rank == 0 || peer == 0 ? engine.rank : 0;
    engine.team.fail_mismatch(call.number, first, call.signature, peer, theirs);
    engine.team.throw_if_failed();
  }

  CpuEngine& engine_;
  const Call& call_;
  Copier copier_;
};

}  // namespace allfold::cpu
