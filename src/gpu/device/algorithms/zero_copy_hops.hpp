// The two hops around work on the callers' own buffers. Only a rank itself knows whether it has
// registered them, so the first hop is an offer of its addresses, in a separate part of the inbox.
// A rank that makes no offer starts the usual protocol. The ranks that see its header fall back to
// that protocol too, within the same hop. The second hop gives the buffers back.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "gpu/device/algorithms/epilogue.hpp"
#include "gpu/device/algorithms/task.hpp"
#include "gpu/device/protocol/short_hops.hpp"

namespace allfold::algorithms {

/// How far a block has come. A call that is `declined` is still to be made, with staging.
enum class ZeroCopyState : std::uint8_t {
  accepted,
  /// The offers are accepted, but some rank's `PeerBuffers` do not start on a vector.
  misaligned,
  finished,
  declined,
  failed_before_offers,
  failed_in_offers,
  failed_in_release,
};

// An offer is the signature, a vector that the call defines, and `PeerBuffers`.
inline constexpr std::uint32_t detail_part = 1;
inline constexpr std::uint32_t buffers_part = 2;

/// Keeps a thread's part of an offer. Returns false for buffers that are misaligned.
template <protocol::ThreadBlock T>
ALLFOLD_HOST_DEVICE bool keep_offer(T& block, protocol::HeaderThread own, protocol::Vector offer) {
  reinterpret_cast<protocol::Vector*>(&block.workspace().headers_in[own.rank])[own.part] = offer;
  return own.part != buffers_part || (offer.x | offer.z) % sizeof offer == 0;
}

/// One part of an accepted offer.
template <class Part, protocol::ThreadBlock T>
ALLFOLD_HOST_DEVICE Part offered_by(T& block, int rank, std::uint32_t part) {
  return reinterpret_cast<const Part*>(&block.workspace().headers_in[rank])[part];
}

/// Any rank's header ends the wait, or that rank would blame this one for another's lateness.
template <protocol::ThreadBlock T>
ALLFOLD_HOST_DEVICE ZeroCopyState await_offer(T& block, const protocol::Endpoint& at,
                                              protocol::Inboxes<T>& inboxes,
                                              protocol::HeaderThread own, protocol::Vector& offer,
                                              std::uint32_t& looks) {
  int watched = own.rank;
  bool declined = false;
  const auto ready = [&] {
    if (++looks > protocol::short_wait_polls<T>)
      watched = watched + 1 < at.ranks() ? watched + 1 : 0;
    protocol::Vector header;
    const bool offered = inboxes.look(own.rank, protocol::offer_at + own.part, offer);
    declined = inboxes.look(watched, 0, header);
    return offered | declined;
  };
  if (!protocol::wait_for(block, at, own.rank, ready)) return ZeroCopyState::failed_in_offers;
  if (declined) return ZeroCopyState::declined;
  block.acquire(at.system_scope);
  const auto theirs = numeric::bits_as<Signature>(offer);
  if (own.part != 0 || theirs == at.signature) return ZeroCopyState::accepted;
  protocol::disagree(block, at, own.rank, at.signature, theirs);
  return ZeroCopyState::failed_in_offers;
}

/// Ends the hop of offers in any case. After a long wait it looks again: an
/// offer that came early may have been retracted since.
template <protocol::ThreadBlock T>
ALLFOLD_OUT_OF_LINE ZeroCopyState await_offers(T block, const protocol::Endpoint& at, int channel,
                                               std::uint32_t epoch) {
  using enum ZeroCopyState;
  if (!protocol::holds_epoch_before(block, at, epoch)) return failed_in_offers;
  protocol::Inboxes<T> inboxes(block, at, channel, epoch);
  const protocol::HeaderThread own(block, at);
  protocol::begin_block_wait(block, at, channel);
  for (;;) {
    std::uint32_t looks = 0;
    protocol::Vector offer{};
    if (own.has_rank && !own.has_peer)
      offer = offered_by<protocol::Vector>(block, own.rank, own.part);
    const ZeroCopyState answer =
        own.has_peer ? await_offer(block, at, inboxes, own, offer, looks) : accepted;
    const bool is_aligned = !own.has_rank || keep_offer(block, own, offer);
    if (block.sync_all(answer == accepted && looks < protocol::short_wait_polls<T, true>)) {
      inboxes.end_hop();
      return block.sync_all(is_aligned) ? accepted : misaligned;
    }
    if (!block.sync_all(answer != failed_in_offers)) return failed_in_offers;
    protocol::log_block_wait(block, at, channel);
    if (!block.sync_all(answer != declined)) return declined;
  }
}

/// A block for each channel, as for `ShortHops`.
template <protocol::ThreadBlock T>
class ZeroCopyHops : public protocol::ShortHops<T> {
 public:
  using protocol::ShortHops<T>::channel;
  using protocol::ShortHops<T>::inboxes;
  using protocol::ShortHops<T>::own;

  ALLFOLD_HOST_DEVICE ZeroCopyHops(T& block, const GpuTask& task, int channel)
      : protocol::ShortHops<T>(block, task.at, channel), block_(block), task_(task) {}

  /// Waits for earlier kernels, and exchanges offers, of which `part` is this thread's unless that
  /// is the signature.
  ///
  /// Where the epoch can be predicted, the offers leave before it has been taken. An offer commits
  /// a rank to nothing, since no call succeeds without the second hop.
  ALLFOLD_HOST_DEVICE ZeroCopyState exchange_offers(protocol::Vector part) {
    const protocol::Endpoint& at = task_.at;
    protocol::Vector offer =
        own().part == 0 ? numeric::bits_as<protocol::Vector>(at.signature) : part;
    const bool is_last = block_.thread() == block_.threads() - 1;
    const bool is_predicted =
        task_.predecessor != Predecessor::unknown && inboxes().predict(hops_of(task_.predecessor));
    if (!is_predicted) {
      block_.await_earlier_kernels();
      if (!inboxes().try_open()) [[unlikely]]
        return ZeroCopyState::failed_before_offers;
    }
    this->find_lines();
    this->await_earlier_kernels();
    bool is_usual = !is_last || !is_predicted || inboxes().confirm();
    inboxes().start_hop();
    if (own().has_peer) {
      this->send(protocol::offer_at, offer);
      bool declined = false;
      is_usual &= protocol::wait_briefly<T, true>([&] {
        const bool offered = this->look(protocol::offer_at, offer);
        declined = this->has_signature_begun();
        return offered | declined;
      });
      is_usual &= !declined;
      const bool agrees = this->is_own_signature(offer);
      is_usual &= (own().part != 0) | agrees;
      block_.acquire(at.system_scope);
    }
    if (own().has_rank) is_usual &= keep_offer(block_, own(), offer);
    // That thread has nothing else to do.
    if (block_.thread() == block_.threads() / 2) count();
    ZeroCopyState state = ZeroCopyState::accepted;
    if (!block_.sync_all(is_usual && !inboxes().is_near_wrap())) [[unlikely]] {
      state = await_offers(block_, at, channel(), inboxes().epoch());
      if (state > ZeroCopyState::misaligned) return state;
    }
    block_.let_next_kernel_start();
    this->swap_lines();
    return state;
  }

  /// Starts the second hop, after a barrier that follows the block's last use of peers' buffers.
  /// Loads whose values have been used are over, so only a block that `has_written` needs a fence.
  ALLFOLD_HOST_DEVICE void release(bool has_written) { this->send_signature(has_written); }

  /// Ends it. From then on no peer uses this block's share of the rank's buffers.
  ALLFOLD_HOST_DEVICE ZeroCopyState await_release() {
    if (!this->receive_signatures()) [[unlikely]]
      return ZeroCopyState::failed_in_release;
    inboxes().close();
    return ZeroCopyState::finished;
  }

  /// For one thread, once in a call.
  ALLFOLD_HOST_DEVICE void count() {
    if (channel() == 0) count_in_one_thread(block_, task_.at, task_.at.progress().collectives);
  }

  /// For a block that could not take its epoch.
  ALLFOLD_HOST_DEVICE void refuse() {
    if (block_.thread() == 0) count();
    protocol::report_refused_epoch(block_, task_.at);
  }

  /// Takes the offer back from a call that was declined or has failed. With `peers_write`, the
  /// ranks write to each other's outputs.
  ALLFOLD_HOST_DEVICE void withdraw(ZeroCopyState state, bool peers_write) {
    if (state == ZeroCopyState::failed_before_offers) return refuse();
    if (state == ZeroCopyState::declined) {
      if (channel() == 0 && block_.thread() == 0)
        block_.write(task_.at.mailbox().declined_call, task_.at.call);
      inboxes().undo_hop();
      inboxes().close();
      return;
    }
    if (state == ZeroCopyState::failed_in_offers) {
      // The caller is about to get its buffers back, and a late peer must not touch them.
      if (own().has_peer) inboxes().retract(own().rank, protocol::offer_at + own().part);
      inboxes().start_hop();
    } else if (own().has_signature()) {
      // A peer that is still reading must not take what becomes of the buffers for their contents.
      inboxes().retract(own().rank, 0);
    }
    if (peers_write && own().has_signature()) let_peer_finish(own().rank);
  }

  /// After a declined call has run. The next kernel may start as soon as this one ends, and must
  /// not predict its epoch from one that is still on its way back.
  ALLFOLD_HOST_DEVICE void end_declined() { block_.fence(/*system_scope=*/false); }

 private:
  /// `abort` promises to drain the streams within a second.
  static constexpr std::size_t most_grace = 400'000'000;

  /// After a failure, a peer that has accepted the offers may still be writing to this rank's
  /// output. It gets a nanosecond for each byte to reach the second hop; a dead one never does.
  ALLFOLD_HOST_DEVICE void let_peer_finish(int peer) {
    const std::uint64_t start = block_.nanoseconds();
    const std::uint64_t grace =
        T::grace_nanoseconds + std::min(task_.route.bytes, std::size_t{most_grace});
    protocol::Vector header;
    while (!inboxes().look(peer, 0, header) && block_.nanoseconds() - start < grace) {
    }
  }

  T& block_;
  const GpuTask& task_;
};

}  // namespace allfold::algorithms
