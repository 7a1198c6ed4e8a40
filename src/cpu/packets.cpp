// The `ll` protocol: a one-shot whose data travels beside and behind each round's flag. Such a call
// is even and never zero-copy, and so short that any test for those would show in its time.
#include "cpu/rounds.hpp"
#include "cpu/waiter.hpp"

namespace allfold::cpu {
namespace {

class Packets {
 public:
  Packets(CpuEngine& engine, const Call& call, std::size_t step)
      : engine_(engine),
        call_(call),
        rounds_(engine, call, Copier{}),
        peers_(peers_of(call, engine.rank, engine.size)),
        scatters_(scatters(call.kind)),
        piece_(call.count * size_of(call.type)),
        step_(step) {
    rounds_.report({Algorithm::one_shot, Protocol::ll}, false);
  }

  [[nodiscard]] Rounds& rounds() { return rounds_; }
  [[nodiscard]] bool is_last_step() const { return at_ + step_ >= piece_; }
  void advance() { at_ += step_; }

  [[gnu::always_inline]] void stage() const {
    const int rank = engine_.rank;
    if (!sends()) return;
    std::byte* const packet = engine_.scratch.packet(rank, rounds_.next());
    if (!scatters_) return write(packet, call_.input + at_);
    // Downwards, so that the line with the flag, which the others poll, is written last.
    for (int peer = engine_.size - 1; peer >= 0; --peer) {
      if (peer != rank) write(packet + offset_for(rank, peer), call_.input + peer * piece_ + at_);
    }
  }

  [[gnu::always_inline]] void deliver() const {
    if (peers_.from == FlowPeers::nobody || piece_ == 0) return;
    std::byte* const output = call_.output + at_;
    if (is_reduction(call_.kind)) {
      for (int peer = 0; peer < engine_.size; ++peer) engine_.operands[peer] = source(peer);
      rounds_.reduce(output, nullptr, bytes());
    } else if (peers_.from != FlowPeers::everyone) {
      read(output, peers_.from);
    } else {
      for (int peer = 0; peer < engine_.size; ++peer) read(output + peer * piece_, peer);
    }
  }

  /// What a sole peer sends beyond the line with its flag. Polling a longer packet, or several,
  /// would take lines away while they are being written.
  [[nodiscard]] std::span<const std::byte> payload_to_poll() const {
    constexpr std::size_t longest = 128;
    const int peer = 1 - engine_.rank;
    if (engine_.size != 2 || step_ <= head || step_ > longest || !peers_.receives_from(peer))
      return {};
    return {source(peer) + head, step_ - head};
  }

  /// The next call is likely to be as long. The line with the flag is left to those that poll it.
  void reclaim_next_packet() const {
    if (step_ <= head || !sends()) return;
    rounds_.reclaim(engine_.scratch.packet(engine_.rank, rounds_.next()) + head, step_ - head);
  }

 private:
  static constexpr std::size_t head = sizeof(RoundHeader::packet);

  [[nodiscard]] bool sends() const {
    return peers_.to != FlowPeers::nobody && peers_.to != engine_.rank && piece_ != 0;
  }
  [[nodiscard]] std::size_t bytes() const { return std::min(step_, piece_ - at_); }
  /// A rank's own piece takes no room in its packet.
  [[nodiscard]] std::size_t offset_for(int from, int to) const {
    return (to > from ? to - 1 : to) * step_;
  }

  [[gnu::always_inline]] void write(std::byte* to, const std::byte* from) const {
    if (bytes() > head) copy_short(to + head, from + head, bytes() - head);
    copy_short(to, from, std::min(head, bytes()));
  }

  [[nodiscard]] const std::byte* source(int peer) const {
    const int rank = engine_.rank;
    if (peer == rank) return call_.input + (scatters_ ? rank * piece_ : 0) + at_;
    return engine_.scratch.packet(peer, rounds_.latest()) +
           (scatters_ ? offset_for(peer, rank) : 0);
  }

  [[gnu::always_inline]] void read(std::byte* to, int peer) const {
    if (const std::byte* from = source(peer); from != to) copy_short(to, from, bytes());
  }

  CpuEngine& engine_;
  const Call& call_;
  Rounds rounds_;
  FlowPeers peers_;
  bool scatters_;
  /// What one rank has for another advances by `step_` bytes a round, and has come to `at_`.
  std::size_t piece_;
  std::size_t step_;
  std::size_t at_ = 0;
};

}  // namespace

CallCoroutine exchange_packets(CpuEngine& engine, const Call& call, std::size_t step) {
  Packets packets(engine, call, step);
  Rounds& rounds = packets.rounds();
  packets.stage();
  co_await rounds.post_first(!packets.is_last_step());
  rounds.agree();
  packets.reclaim_next_packet();
  for (packets.deliver(); !packets.is_last_step(); packets.deliver()) {
    packets.advance();
    packets.stage();
    co_await rounds.post();
    rounds.passed();
  }
}

[[gnu::flatten]] void run_one_packet(CpuEngine& engine, const Call& call, std::size_t step) {
  Packets packets(engine, call, step);
  packets.stage();
  const Condition posted = packets.rounds().post_first(false);
  engine.counters.count(call);
  block_until(engine, call, posted, packets.payload_to_poll());
  packets.rounds().agree();
  packets.reclaim_next_packet();
  packets.deliver();
}

}  // namespace allfold::cpu
