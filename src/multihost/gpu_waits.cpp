#include "multihost/gpu_waits.hpp"

#include <algorithm>

#include "gpu/runtime/mismatch.hpp"

namespace allfold::multihost {
namespace {

/// As much of a call as its signature tells.
Call call_with(std::uint64_t number, const Signature& signature) {
  const auto detail = static_cast<int>(signature.detail() % max_ranks);
  return {.kind = signature.kind(),
          .root = detail,
          .peer = detail,
          .signature = signature,
          .number = number};
}

}  // namespace

// A call's other lanes start new transfers for as long as it moves.
std::map<int, GpuWaits::StalledCall> GpuWaits::stalled_in(
    std::span<const ProxyTransfer* const> transfers, Clock::time_point now) {
  std::map<int, StalledCall> calls;
  for (const ProxyTransfer* transfer : transfers) {
    const protocol::TransferRequest& asked = transfer->asked;
    const Call call = call_with(asked.call, asked.serial.toggled(asked.signature));
    StalledCall& stalled =
        calls.try_emplace(call.queue_key(), StalledCall{call, {}, {}}).first->second;
    stalled.since =
        std::max(stalled.since, Clock::time_point{std::chrono::nanoseconds{transfer->since}});
    stalled.awaited[asked.peer] |= asked.sends;
  }
  std::erase_if(calls,
                [&](const auto& entry) { return now - entry.second.since < inspection_period; });
  return calls;
}

void GpuWaits::count_finished() {
  Position& done = losses_.done();
  done.collectives = load_word(mailbox_.finished_collectives);
  for (int peer = 0; peer < monitor_.size(); ++peer) {
    done.sent[peer] = load_word(mailbox_.finished_messages(CallKind::send, peer));
    done.received[peer] = load_word(mailbox_.finished_messages(CallKind::recv, peer));
  }
}

health::FinishedCounts GpuWaits::finished() {
  count_finished();
  return losses_.finished();
}

// Ranks that disagree may wait for different peers, and never get each other's data. But all of
// them stall in the same collective, and some two are neighbours in gossip.
void GpuWaits::compare_running(std::uint64_t begun) {
  protocol::StallReport& running = mailbox_.running;
  const std::uint64_t call = load_word(running.call);
  const Signature signature{load_word(running.signature.word), load_word(running.signature.count)};
  const protocol::Serial serial{static_cast<std::uint32_t>(load_word(running.serial))};
  // The kernel writes these in no order, but only as the call begins.
  const bool is_stalled = std::exchange(begun_before_, begun) == begun &&
                          load_word(mailbox_.finished_collectives) < begun;
  monitor_.board()
      .slot(monitor_.rank())
      .running.store({call, begun, is_stalled ? signature : Signature{}});
  for (int peer = 0; is_stalled && peer < monitor_.size(); ++peer) {
    const auto theirs = monitor_.board().slot(peer).running.load();
    if (!theirs || theirs->collective != begun || theirs->signature == Signature{} ||
        theirs->signature == signature)
      continue;
    return monitor_.fail(gpu::mismatch_between(call, monitor_.rank(), serial.toggled(signature),
                                               serial, peer, theirs->signature));
  }
}

void GpuWaits::show(const std::map<int, StalledCall>& stalled,
                    const std::optional<health::Wait>& on_host, std::uint64_t begun) {
  std::optional<health::Wait> oldest = on_host;
  for (const auto& [key, each] : stalled) {
    if (!oldest || each.since < oldest->since)
      oldest = {each.call.number, each.call.signature, each.since, nullptr};
  }
  if (!oldest) {
    if (std::exchange(is_showing_, false)) monitor_.end_wait();
    return;
  }
  is_showing_ = true;
  health::Wait& wait = *oldest;
  // `losses_` knows which call needs a lost rank on another host.
  wait.needs = [&](int rank) { return on_host && on_host->awaits(rank); };
  wait.awaits = [&](int rank) {
    return wait.needs(rank) || std::ranges::any_of(stalled, [&](const auto& entry) {
             return entry.second.awaited.contains(rank);
           });
  };
  // A rank hears from few others, so at the timeout it also blames those that gossip shows late.
  wait.is_late = [&](int rank) {
    if (wait.awaits(rank)) return true;
    return !is_point_to_point(wait.signature.kind()) && !monitor_.is_lost(rank) &&
           monitor_.board().slot(rank).running.load().value_or(health::PostedCall{}).collective <
               begun;
  };
  monitor_.inspect(wait);
}

void GpuWaits::inspect(std::span<const ProxyTransfer* const> transfers,
                       const std::optional<health::Wait>& on_host) {
  losses_.check_listeners();
  const std::uint64_t begun = load_word(mailbox_.begun_collectives);
  const Clock::time_point now = Clock::now();
  std::map<int, StalledCall> stalled = stalled_in(transfers, now);
  compare_running(begun);
  show(stalled, on_host, begun);

  // A collective that waits only on its host may yet need a lost rank on another.
  if (on_host && !is_point_to_point(on_host->signature.kind()) &&
      now - on_host->since >= inspection_period) {
    const Call call = call_with(on_host->call, on_host->signature);
    stalled.try_emplace(call.queue_key(), StalledCall{call, on_host->since, {}});
  }
  if (!stalled.empty()) count_finished();
  for (const auto& [key, each] : stalled)
    losses_.check_blocked(
        {each.call, is_point_to_point(each.call.kind) ? 0 : begun, each.since, each.awaited}, now);
}

}  // namespace allfold::multihost
