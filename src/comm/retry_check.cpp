#include "comm/retry_check.hpp"

#include <algorithm>
#include <tuple>

#include "comm/state.hpp"
#include "health/diagnosis.hpp"
#include "util/math.hpp"
#include "util/text.hpp"

namespace allfold::comm {
namespace {

using SurvivorProgress = RetryCheck::SurvivorProgress;

bool carries_data(const Signature& signature) { return moves_data(signature.kind()); }

/// Counts and roots may change with the number of ranks. A lone element in place of many is rather
/// the number of a step.
bool resembles(const Signature& call, const Signature& old, std::size_t old_ranks) {
  return call.kind() == old.kind() && call.type() == old.type() && call.op() == old.op() &&
         (call.elements() != 1 || old.elements() <= old_ranks);
}

bool any_has(const std::vector<SurvivorProgress>& all, std::uint8_t SurvivorProgress::*flag) {
  return std::ranges::any_of(all, [&](const SurvivorProgress& each) { return each.*flag != 0; });
}

std::string format_progress(const SurvivorProgress& survivor, std::ptrdiff_t rank, int old_rank) {
  const std::string who = concat("rank ", rank, " (then rank ", old_rank, ")");
  const std::uint64_t call = survivor.last_finished_call + 1;
  if (survivor.failed_in_message != 0) return concat(who, " failed in call ", call, ", a message");
  if (survivor.failed_collective.kind() == CallKind::none)
    return concat(who, " stopped after call ", survivor.last_finished_call);
  return concat(who, " failed in call ", call, ", ", describe(survivor.failed_collective));
}

}  // namespace

void Descendants::Trace::add(const health::Monitor& monitor) {
  if (const std::optional<Error> failure = monitor.failure())
    was_interrupted |=
        failure->kind() == ErrorKind::peer_lost || failure->kind() == ErrorKind::timeout;
  for (const health::PostedCall& call : monitor.board().slot(monitor.rank()).history.calls()) {
    if (std::ranges::count(signatures, call.signature) == 0) signatures.push_back(call.signature);
  }
}

void Descendants::add(std::weak_ptr<const CommunicatorState> state) {
  const std::lock_guard lock(mutex_);
  std::erase_if(states_, [](const auto& each) { return each.expired(); });
  states_.push_back(std::move(state));
}

void Descendants::keep_trace(const health::Monitor& monitor) {
  constexpr std::ptrdiff_t most_kept = 256;
  const std::lock_guard lock(mutex_);
  of_ended_.add(monitor);
  std::vector<Signature>& kept = of_ended_.signatures;
  if (std::ssize(kept) > most_kept) kept.erase(kept.begin(), kept.end() - most_kept);
}

Descendants::Trace Descendants::trace() const {
  std::unique_lock lock(mutex_);
  Trace trace = of_ended_;
  const auto states = states_;
  lock.unlock();
  for (const auto& each : states) {
    if (const auto state = each.lock()) state->add_trace(trace);
  }
  return trace;
}

SurvivorProgress RetryCheck::progress_of(const ParentHistory& history) {
  const Position& position = history.position;
  const auto weight = [](int from, int to) { return mix_into(mix_into(0, from), to) | 1U; };
  std::uint64_t balance = 0;
  for (const int peer : history.members) {
    balance += position.sent[peer] * weight(history.rank, peer) -
               position.received[peer] * weight(peer, history.rank);
  }
  const auto is_used = [](std::uint64_t count) { return count != 0; };
  const bool failed_in_message =
      position.failed_call != 0 && position.failed_collective.kind() == CallKind::none;
  const bool has_messages =
      failed_in_message || std::ranges::any_of(position.sent, is_used) ||
      std::ranges::any_of(position.received, is_used) ||
      (history.earlier && history.earlier->suspects_messages_) ||
      std::ranges::any_of(history.latest_calls, is_point_to_point, &Signature::kind);
  const auto flag = [](bool holds) { return static_cast<std::uint8_t>(holds); };
  return {position.collectives,
          history.last_finished_call,
          position.failed_collective,
          balance,
          flag(history.has_failed),
          flag(failed_in_message),
          flag(has_messages),
          flag(history.earlier != nullptr),
          flag(history.descendant_failed)};
}

RetryCheck::RetryCheck(const ParentHistory& history, const std::vector<SurvivorProgress>& all) {
  std::uint64_t balance = 0;
  for (const SurvivorProgress& each : all) {
    survivors_.push_back(
        {history.members[survivors_.size()], each.last_finished_call, each.collectives});
    balance += each.message_balance;
  }
  const auto progress = [](const SurvivorProgress& each) {
    return std::tuple{each.collectives, each.failed_in_message == 0, each.last_finished_call};
  };
  const auto [behind, ahead] = std::ranges::minmax_element(all, {}, progress);
  const std::uint64_t lead = ahead->collectives - behind->collectives;
  // Collectives are counted alike everywhere. Among messages, only equal numbers show equal steps.
  const bool differ =
      lead != 0 || (behind->failed_in_message != 0 && progress(*behind) != progress(*ahead));
  const bool is_apart = any_has(all, &SurvivorProgress::has_failed) && (differ || balance != 0);
  const bool was_apart = any_has(all, &SurvivorProgress::was_out_of_step);
  const bool is_unknown = any_has(all, &SurvivorProgress::descendant_failed);
  if (all.size() == 1 || (!is_apart && !was_apart && !is_unknown)) return;

  const auto describe_survivor = [&](auto each) {
    const std::ptrdiff_t rank = each - all.begin();
    ranks_.push_back(static_cast<int>(rank));
    return format_progress(*each, rank, history.members[rank]);
  };
  reason_ =
      concat("before shrink, ", describe_survivor(behind), differ ? ", but " : ", and ",
             describe_survivor(ahead), balance != 0 ? ", and messages were on their way" : "");
  std::ranges::sort(ranks_);
  if (!is_apart && is_unknown)
    reason_ =
        "before shrink, a communicator that was split from the old one failed, perhaps in "
        "different steps";
  if (!is_apart && history.earlier)
    reason_ = concat("in an earlier communicator, ", history.earlier->reason_);
  suspects_messages_ = any_has(all, &SurvivorProgress::has_messages);
  choose_suspects(history, all, lead == 1 && !was_apart && !is_unknown && !suspects_messages_);
  is_armed_ = true;
}

// With a lead of exactly one call, the ranks are at different steps only if a step begins with the
// call that failed on those ahead. Otherwise any recent call may begin one.
void RetryCheck::choose_suspects(const ParentHistory& history,
                                 const std::vector<SurvivorProgress>& all, bool is_exact) {
  old_ranks_ = history.position.sent.size();
  const std::uint64_t most = std::ranges::max(all, {}, &SurvivorProgress::collectives).collectives;
  const auto leader = std::ranges::find_if(all, [&](const SurvivorProgress& each) {
    return each.collectives == most && carries_data(each.failed_collective);
  });
  if (is_exact && leader != all.end()) {
    suspects_ = {leader->failed_collective};
    return;
  }
  const auto suspect = [&](const Signature& signature) {
    if (std::ranges::count(suspects_, signature) == 0) suspects_.push_back(signature);
  };
  if (history.earlier) std::ranges::for_each(history.earlier->suspects_, suspect);
  std::ranges::for_each(all, suspect, &SurvivorProgress::failed_collective);
  std::ranges::for_each(history.latest_calls, suspect);
}

std::optional<Error> RetryCheck::check(const Call& call, std::uint64_t number) {
  const auto is_retried = [&](const Signature& old) {
    return resembles(call.signature, old, old_ranks_);
  };
  if (carries_data(call.signature)) {
    if (std::ranges::none_of(suspects_, is_retried)) is_armed_ = false;
  } else if (!is_point_to_point(call.kind) || !suspects_messages_) {
    return std::nullopt;
  }
  if (!is_armed()) return std::nullopt;
  return MismatchError(
      concat(health::heading({number, 0, call.signature}), "this could mix the data of different ",
             "steps: ", reason_, ". Bring the ranks to the same step first, and tell shrink so by ",
             "turning check_retry off, or with ALLFOLD_SHRINK_CHECK_RETRY=0"),
      ranks_, number);
}

}  // namespace allfold::comm
