// A collective straight between the callers' buffers, if every rank has registered its own. Only a
// rank itself knows whether it has, so the first hop is an offer of its addresses, in a separate
// part of the inbox. A rank that makes no offer starts the usual protocol. The ranks that see its
// header fall back to that protocol too, within the same hop.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "gpu/device/algorithms/epilogue.hpp"
#include "gpu/device/algorithms/task.hpp"
#include "gpu/device/protocol/inbox.hpp"

namespace allfold::algorithms {

/// Of the offers, or of the whole call. A call that is `declined` is still to be made, by
/// `run_channel`.
enum class ZeroCopyOutcome : std::uint8_t { ok, declined, failed };

/// A block for each channel, with `header_vectors` threads for each rank or more.
template <protocol::ThreadBlock T>
class ZeroCopyCollective {
 public:
  ALLFOLD_HOST_DEVICE ZeroCopyCollective(T& block, const ZeroCopyTask& zero_copy, int channel)
      : block_(block),
        zero_copy_(zero_copy),
        task_(zero_copy.task),
        inboxes_(block, zero_copy.task.at, channel) {}

  ALLFOLD_HOST_DEVICE ZeroCopyOutcome run() {
    const protocol::Vector offer = own_offer();
    count_call(block_, task_.at.progress().collectives, inboxes_.channel());
    if (!inboxes_.open()) return ZeroCopyOutcome::failed;
    inboxes_.start_hop();
    const ZeroCopyOutcome answer = exchange_offers(offer);
    if (answer == ZeroCopyOutcome::declined) {
      if (inboxes_.channel() == 0 && block_.thread() == 0)
        block_.write(task_.at.mailbox().declined_call, task_.at.call);
      inboxes_.undo_hop();
      inboxes_.close();
      return ZeroCopyOutcome::declined;
    }
    if (answer == ZeroCopyOutcome::failed) {
      // The caller is about to get its buffers back, and a late peer must not touch them.
      if (has_peer()) inboxes_.retract(peer(), protocol::offer_at + part());
      inboxes_.start_hop();
      let_peers_finish();
      return ZeroCopyOutcome::failed;
    }
    inboxes_.end_hop();
    block_.let_next_kernel_start();
    work();
    if (release_buffers()) {
      inboxes_.close();
      return ZeroCopyOutcome::ok;
    }
    // A peer that is still reading must not take what becomes of the buffers for their contents.
    if (has_peer() && part() == 0) inboxes_.retract(peer(), 0);
    let_peers_finish();
    return ZeroCopyOutcome::failed;
  }

 private:
  /// `abort` promises to drain the streams within a second.
  static constexpr std::size_t most_grace = 400'000'000;
  /// How many looks a thread gives its own peer before it also watches the others.
  static constexpr std::uint32_t short_wait_polls = T::polls_between_looks / 16;

  // A thread for each vector of each rank's offer.
  [[nodiscard]] ALLFOLD_HOST_DEVICE std::uint32_t distance() const {
    return static_cast<std::uint32_t>(block_.thread()) / protocol::header_vectors;
  }
  [[nodiscard]] ALLFOLD_HOST_DEVICE std::uint32_t part() const {
    return static_cast<std::uint32_t>(block_.thread()) % protocol::header_vectors;
  }
  [[nodiscard]] ALLFOLD_HOST_DEVICE bool has_rank() const {
    return static_cast<int>(distance()) < task_.at.ranks();
  }
  [[nodiscard]] ALLFOLD_HOST_DEVICE bool has_peer() const { return distance() > 0 && has_rank(); }
  [[nodiscard]] ALLFOLD_HOST_DEVICE int peer() const { return task_.at.peer_at(distance()); }
  [[nodiscard]] ALLFOLD_HOST_DEVICE protocol::Header& headers_in(int rank) const {
    return block_.workspace().headers_in[rank];
  }

  /// This thread's vector of a `Header`.
  [[nodiscard]] ALLFOLD_HOST_DEVICE protocol::Vector own_offer() const {
    using protocol::Vector;
    if (!has_rank() || part() == 0) return numeric::bits_as<Vector>(task_.at.signature);
    if (part() == 2) return numeric::bits_as<Vector>(zero_copy_.buffers[peer()]);
    const std::uint64_t scalar = read_scalar(task_.at.signature.type(), task_.scalar);
    return {static_cast<std::uint32_t>(scalar), static_cast<std::uint32_t>(scalar >> 32U), 0, 0};
  }

  ALLFOLD_HOST_DEVICE ZeroCopyOutcome exchange_offers(protocol::Vector offer) {
    if (has_peer()) inboxes_.send(peer(), protocol::offer_at + part(), offer);
    // After a long wait it looks again: an offer that came early may have been retracted since.
    for (;;) {
      std::uint32_t looks = 0;
      const ZeroCopyOutcome answer = has_peer() ? await_offer(offer, looks) : ZeroCopyOutcome::ok;
      if (has_rank()) reinterpret_cast<protocol::Vector*>(&headers_in(peer()))[part()] = offer;
      if (block_.sync_all(answer == ZeroCopyOutcome::ok && looks < short_wait_polls)) return answer;
      if (!block_.sync_all(answer != ZeroCopyOutcome::failed)) return ZeroCopyOutcome::failed;
      if (!block_.sync_all(answer != ZeroCopyOutcome::declined)) return ZeroCopyOutcome::declined;
    }
  }

  /// Any rank's header ends the wait, or that rank would blame this one for another's lateness.
  ALLFOLD_HOST_DEVICE ZeroCopyOutcome await_offer(protocol::Vector& offer, std::uint32_t& looks) {
    const protocol::Endpoint& at = task_.at;
    int watched = peer();
    bool declined = false;
    const auto ready = [&] {
      if (++looks > short_wait_polls) watched = watched + 1 < at.ranks() ? watched + 1 : 0;
      protocol::Vector header;
      const bool offered = inboxes_.look(peer(), protocol::offer_at + part(), offer);
      declined = inboxes_.look(watched, 0, header);
      return offered | declined;
    };
    if (!protocol::wait_for(block_, at, peer(), ready)) return ZeroCopyOutcome::failed;
    if (declined) return ZeroCopyOutcome::declined;
    block_.acquire(at.system_scope);
    const auto theirs = numeric::bits_as<Signature>(offer);
    if (part() != 0 || theirs == at.signature) return ZeroCopyOutcome::ok;
    protocol::disagree(block_, at, peer(), at.signature, theirs);
    return ZeroCopyOutcome::failed;
  }

  ALLFOLD_HOST_DEVICE void work() {
    const std::size_t step = std::size_t{zero_copy_.chunk} * task_.channels;
    for (std::size_t at = std::size_t{zero_copy_.chunk} * inboxes_.channel(); at < zero_copy_.bytes;
         at += step) {
      const std::size_t bytes = std::min<std::size_t>(zero_copy_.chunk, zero_copy_.bytes - at);
      is_reduction(task_.kind()) ? reduce(at, bytes) : copy(at, bytes);
    }
  }

  ALLFOLD_HOST_DEVICE void reduce(std::size_t at, std::size_t bytes) {
    const auto operand = [&](int rank) {
      return protocol::RankOperand{headers_in(rank).input + at, headers_in(rank).scalar};
    };
    const auto output = [&](int i) {
      std::byte* buffer = headers_in(task_.at.peer_at(i)).output;
      return buffer != nullptr ? buffer + at : nullptr;
    };
    const Signature& call = task_.at.signature;
    const int ranks = task_.at.ranks();
    block_.reduce(call.type(), call.op(), ranks, operand, writes_to_peers() ? ranks : 1, output,
                  bytes);
  }

  ALLFOLD_HOST_DEVICE void copy(std::size_t at, std::size_t bytes) {
    const RouteSide side = task_.route.output;
    block_.copy(side.only == RouteSide::everyone ? task_.at.ranks() : 1, bytes, [&](int i) {
      const int from = side.only == RouteSide::everyone ? task_.at.peer_at(i) : side.only;
      return protocol::ByteMove{task_.output + (side.whole ? 0 : from * zero_copy_.bytes) + at,
                                headers_in(from).input + at, bytes};
    });
  }

  [[nodiscard]] ALLFOLD_HOST_DEVICE bool writes_to_peers() const {
    return has_slices(task_.kind());
  }

  /// The second hop. Loads whose values have been stored are over, so only stores need a fence.
  ALLFOLD_HOST_DEVICE bool release_buffers() {
    inboxes_.start_hop();
    block_.sync();
    const bool takes_part = has_peer() && part() == 0;
    if (takes_part) {
      if (writes_to_peers()) block_.fence(task_.at.system_scope);
      inboxes_.send(peer(), 0, numeric::bits_as<protocol::Vector>(task_.at.signature));
    }
    // After a long wait it looks again: a late peer may have read the buffers of one that gave up.
    for (;;) {
      std::uint32_t looks = 0;
      bool received = true;
      if (takes_part) {
        received = protocol::wait_for(block_, task_.at, peer(), [&] {
          protocol::Vector header;
          ++looks;
          return inboxes_.look(peer(), 0, header);
        });
        block_.acquire(task_.at.system_scope);
      }
      if (block_.sync_all(received && looks < short_wait_polls)) break;
      if (!block_.sync_all(received)) return false;
    }
    inboxes_.end_hop();
    return true;
  }

  /// After a failure, a peer that has accepted the offers may still be writing to this rank's
  /// output. It gets a nanosecond for each byte to reach the second hop; a dead one never does.
  ALLFOLD_HOST_DEVICE void let_peers_finish() {
    if (!writes_to_peers() || !has_peer() || part() != 0) return;
    const std::uint64_t start = block_.nanoseconds();
    const std::uint64_t grace =
        T::grace_nanoseconds + std::min(task_.route.bytes, std::size_t{most_grace});
    protocol::Vector header;
    while (!inboxes_.look(peer(), 0, header) && block_.nanoseconds() - start < grace) {
    }
  }

  T& block_;
  const ZeroCopyTask& zero_copy_;
  const GpuTask& task_;
  protocol::Inboxes<T> inboxes_;
};

}  // namespace allfold::algorithms
