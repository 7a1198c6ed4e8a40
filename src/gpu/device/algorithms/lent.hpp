// A collective straight between the callers' buffers, if every rank has lent its own. Only a rank
// knows whether it can, so the first hop is an offer, in a place apart. A rank that cannot lend
// knows nothing of offers and starts the usual way. Those that see its header do the same, in the
// same hop.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "gpu/device/algorithms/conclude.hpp"
#include "gpu/device/algorithms/task.hpp"
#include "gpu/device/protocol/inbox.hpp"

namespace allfold::algorithms {

/// A call that is `declined` is still to be made, by `run_channel`.
enum class LentOutcome : std::uint8_t { finished, declined, failed };

/// A block for each channel, with `header_vectors` lanes for each rank or more.
template <protocol::Team T>
class Lent {
 public:
  ALLFOLD_HOST_DEVICE Lent(T& team, const LentTask& lent, int channel)
      : team_(team), lent_(lent), task_(lent.task), inboxes_(team, lent.task.at, channel) {}

  ALLFOLD_HOST_DEVICE LentOutcome run() {
    const protocol::Vector offer = own_offer();
    count_call(team_, task_.at.progress().collectives, inboxes_.channel());
    if (!inboxes_.open()) return LentOutcome::failed;
    inboxes_.start_hop();
    const Answer answer = exchange_offers(offer);
    if (answer == Answer::declined) {
      if (inboxes_.channel() == 0 && team_.lane() == 0)
        team_.write(task_.at.mailbox().declined_call, task_.at.call);
      inboxes_.undo_hop();
      inboxes_.close();
      return LentOutcome::declined;
    }
    if (answer == Answer::none) {
      // The caller is about to get its buffers back, and a late peer must not touch them.
      if (has_peer()) inboxes_.retract(peer(), protocol::offer_at + part());
      inboxes_.start_hop();
      let_peers_finish();
      return LentOutcome::failed;
    }
    inboxes_.end_hop();
    team_.let_next_kernel_start();
    work();
    if (return_loans()) {
      inboxes_.close();
      return LentOutcome::finished;
    }
    // A peer that is still reading must not take what becomes of the buffers for their contents.
    if (has_peer() && part() == 0) inboxes_.retract(peer(), 0);
    let_peers_finish();
    return LentOutcome::failed;
  }

 private:
  enum class Answer : std::uint8_t { accepted, declined, none };

  /// `abort` promises to drain the streams within a second.
  static constexpr std::size_t most_grace = 400'000'000;
  /// How many looks a lane gives its own peer before it also watches the others.
  static constexpr std::uint32_t patience = T::polls_between_looks / 16;

  // A lane for each vector of each rank's offer.
  [[nodiscard]] ALLFOLD_HOST_DEVICE std::uint32_t distance() const {
    return static_cast<std::uint32_t>(team_.lane()) / protocol::header_vectors;
  }
  [[nodiscard]] ALLFOLD_HOST_DEVICE std::uint32_t part() const {
    return static_cast<std::uint32_t>(team_.lane()) % protocol::header_vectors;
  }
  [[nodiscard]] ALLFOLD_HOST_DEVICE bool has_rank() const {
    return static_cast<int>(distance()) < task_.at.ranks();
  }
  [[nodiscard]] ALLFOLD_HOST_DEVICE bool has_peer() const { return distance() > 0 && has_rank(); }
  [[nodiscard]] ALLFOLD_HOST_DEVICE int peer() const { return task_.at.peer_at(distance()); }
  [[nodiscard]] ALLFOLD_HOST_DEVICE protocol::Header& heard(int rank) const {
    return team_.workspace().heard[rank];
  }

  /// This lane's vector of a `Header`.
  [[nodiscard]] ALLFOLD_HOST_DEVICE protocol::Vector own_offer() const {
    using protocol::Vector;
    if (!has_rank() || part() == 0) return numeric::bits_as<Vector>(task_.at.signature);
    if (part() == 2) return numeric::bits_as<Vector>(lent_.loans[peer()]);
    const std::uint64_t scalar = read_scalar(task_.at.signature.type(), task_.scalar);
    return {static_cast<std::uint32_t>(scalar), static_cast<std::uint32_t>(scalar >> 32U), 0, 0};
  }

  ALLFOLD_HOST_DEVICE Answer exchange_offers(protocol::Vector offer) {
    if (has_peer()) inboxes_.send(peer(), protocol::offer_at + part(), offer);
    // After a long wait it looks again: an offer that came early may have been retracted since.
    for (;;) {
      std::uint32_t looks = 0;
      const Answer answer = has_peer() ? await_offer(offer, looks) : Answer::accepted;
      if (has_rank()) reinterpret_cast<protocol::Vector*>(&heard(peer()))[part()] = offer;
      if (team_.sync_all(answer == Answer::accepted && looks < patience)) return answer;
      if (!team_.sync_all(answer != Answer::none)) return Answer::none;
      if (!team_.sync_all(answer != Answer::declined)) return Answer::declined;
    }
  }

  /// Any rank's header ends the wait, or that rank would blame this one for another's lateness.
  ALLFOLD_HOST_DEVICE Answer await_offer(protocol::Vector& offer, std::uint32_t& looks) {
    const protocol::Endpoint& at = task_.at;
    int watched = peer();
    bool declined = false;
    const auto ready = [&] {
      if (++looks > patience) watched = watched + 1 < at.ranks() ? watched + 1 : 0;
      protocol::Vector header;
      const bool offered = inboxes_.look(peer(), protocol::offer_at + part(), offer);
      declined = inboxes_.look(watched, 0, header);
      return offered | declined;
    };
    if (!protocol::wait_for(team_, at, peer(), ready)) return Answer::none;
    if (declined) return Answer::declined;
    team_.acquire(at.far);
    const auto theirs = numeric::bits_as<Signature>(offer);
    if (part() != 0 || theirs == at.signature) return Answer::accepted;
    protocol::disagree(team_, at, peer(), at.signature, theirs);
    return Answer::none;
  }

  ALLFOLD_HOST_DEVICE void work() {
    const std::size_t step = std::size_t{lent_.chunk} * task_.channels;
    for (std::size_t at = std::size_t{lent_.chunk} * inboxes_.channel(); at < lent_.bytes;
         at += step) {
      const std::size_t bytes = std::min<std::size_t>(lent_.chunk, lent_.bytes - at);
      is_reduction(task_.kind()) ? reduce(at, bytes) : copy(at, bytes);
    }
  }

  ALLFOLD_HOST_DEVICE void reduce(std::size_t at, std::size_t bytes) {
    const auto operand = [&](int rank) {
      return protocol::Operand{heard(rank).input + at, heard(rank).scalar};
    };
    const auto output = [&](int i) {
      std::byte* buffer = heard(task_.at.peer_at(i)).output;
      return buffer != nullptr ? buffer + at : nullptr;
    };
    const Signature& call = task_.at.signature;
    const int ranks = task_.at.ranks();
    team_.reduce(call.type(), call.op(), ranks, operand, writes_to_peers() ? ranks : 1, output,
                 bytes);
  }

  ALLFOLD_HOST_DEVICE void copy(std::size_t at, std::size_t bytes) {
    const Side side = task_.route.output;
    team_.copy(side.only == Side::everyone ? task_.at.ranks() : 1, bytes, [&](int i) {
      const int from = side.only == Side::everyone ? task_.at.peer_at(i) : side.only;
      return protocol::Move{task_.output + (side.whole ? 0 : from * lent_.bytes) + at,
                            heard(from).input + at, bytes};
    });
  }

  [[nodiscard]] ALLFOLD_HOST_DEVICE bool writes_to_peers() const {
    return has_slices(task_.kind());
  }

  /// The second hop. Loads whose values have been stored are over, so only stores need a fence.
  ALLFOLD_HOST_DEVICE bool return_loans() {
    inboxes_.start_hop();
    team_.sync();
    const bool takes_part = has_peer() && part() == 0;
    if (takes_part) {
      if (writes_to_peers()) team_.fence(task_.at.far);
      inboxes_.send(peer(), 0, numeric::bits_as<protocol::Vector>(task_.at.signature));
    }
    // After a long wait it looks again: a late peer may have read the buffers of one that gave up.
    for (;;) {
      std::uint32_t looks = 0;
      bool received = true;
      if (takes_part) {
        received = protocol::wait_for(team_, task_.at, peer(), [&] {
          protocol::Vector header;
          ++looks;
          return inboxes_.look(peer(), 0, header);
        });
        team_.acquire(task_.at.far);
      }
      if (team_.sync_all(received && looks < patience)) break;
      if (!team_.sync_all(received)) return false;
    }
    inboxes_.end_hop();
    return true;
  }

  /// After a failure, a peer that has accepted the offers may still be writing to this rank's
  /// output. It gets a nanosecond for each byte to reach the second hop; a dead one never does.
  ALLFOLD_HOST_DEVICE void let_peers_finish() {
    if (!writes_to_peers() || !has_peer() || part() != 0) return;
    const std::uint64_t start = team_.nanoseconds();
    const std::uint64_t grace =
        T::grace_nanoseconds + std::min(task_.route.bytes, std::size_t{most_grace});
    protocol::Vector header;
    while (!inboxes_.look(peer(), 0, header) && team_.nanoseconds() - start < grace) {
    }
  }

  T& team_;
  const LentTask& lent_;
  const Task& task_;
  protocol::Inboxes<T> inboxes_;
};

}  // namespace allfold::algorithms
