#include "comm/retry_check.hpp"

#include <algorithm>
#include <tuple>

#include "health/diagnosis.hpp"
#include "util/math.hpp"
#include "util/text.hpp"

namespace allfold::comm {
namespace {

using Standing = RetryCheck::Standing;

bool carries_data(const Signature& signature) { return moves_data(signature.kind()); }

/// Counts and roots may change with the number of ranks. A lone element in place of many is rather
/// the number of a step.
bool resembles(const Signature& call, const Signature& old, std::size_t old_ranks) {
  return call.kind() == old.kind() && call.type() == old.type() && call.op() == old.op() &&
         (call.count != 1 || old.count <= old_ranks);
}

bool any_has(const std::vector<Standing>& standings, std::uint8_t Standing::*flag) {
  return std::ranges::any_of(standings, [&](const Standing& each) { return each.*flag != 0; });
}

std::string format_standing(const Standing& standing, std::ptrdiff_t rank, int old_rank) {
  const std::string who = concat("rank ", rank, " (then rank ", old_rank, ")");
  const std::uint64_t call = standing.last_finished_call + 1;
  if (standing.failed_in_message != 0) return concat(who, " failed in call ", call, ", a message");
  if (standing.failed_collective.kind() == CallKind::none)
    return concat(who, " stopped after call ", standing.last_finished_call);
  return concat(who, " failed in call ", call, ", ", describe(standing.failed_collective));
}

}  // namespace

Standing RetryCheck::standing_of(const Past& past) {
  const Position& position = past.position;
  const auto weight = [](int from, int to) { return mix_into(mix_into(0, from), to) | 1U; };
  std::uint64_t balance = 0;
  for (const int peer : past.members) {
    balance += position.sent[peer] * weight(past.rank, peer) -
               position.received[peer] * weight(peer, past.rank);
  }
  const auto is_used = [](std::uint64_t count) { return count != 0; };
  const bool failed_in_message =
      position.failed_call != 0 && position.failed_collective.kind() == CallKind::none;
  const bool has_messages =
      failed_in_message || std::ranges::any_of(position.sent, is_used) ||
      std::ranges::any_of(position.received, is_used) ||
      (past.earlier && past.earlier->suspects_messages_) ||
      std::ranges::any_of(past.latest_calls, is_point_to_point, &Signature::kind);
  const auto flag = [](bool holds) { return static_cast<std::uint8_t>(holds); };
  return {position.collectives,        past.last_finished_call,
          position.failed_collective,  balance,
          flag(past.has_failed),       flag(failed_in_message),
          flag(has_messages),          flag(past.earlier != nullptr),
          flag(past.descendant_failed)};
}

RetryCheck::RetryCheck(const Past& past, const std::vector<Standing>& standings) {
  std::uint64_t balance = 0;
  for (const Standing& each : standings) {
    survivors_.push_back(
        {past.members[survivors_.size()], each.last_finished_call, each.collectives});
    balance += each.message_balance;
  }
  const auto progress = [](const Standing& each) {
    return std::tuple{each.collectives, each.failed_in_message == 0, each.last_finished_call};
  };
  const auto [behind, ahead] = std::ranges::minmax_element(standings, {}, progress);
  const std::uint64_t lead = ahead->collectives - behind->collectives;
  // Collectives are counted alike everywhere. Among messages, only equal numbers show equal steps.
  const bool differ =
      lead != 0 || (behind->failed_in_message != 0 && progress(*behind) != progress(*ahead));
  const bool is_apart = any_has(standings, &Standing::has_failed) && (differ || balance != 0);
  const bool was_apart = any_has(standings, &Standing::was_out_of_step);
  const bool is_unknown = any_has(standings, &Standing::descendant_failed);
  if (standings.size() == 1 || (!is_apart && !was_apart && !is_unknown)) return;

  const auto spell = [&](auto each) {
    const std::ptrdiff_t rank = each - standings.begin();
    ranks_.push_back(static_cast<int>(rank));
    return format_standing(*each, rank, past.members[rank]);
  };
  reason_ = concat("before shrink, ", spell(behind), differ ? ", but " : ", and ", spell(ahead),
                   balance != 0 ? ", and messages were on their way" : "");
  std::ranges::sort(ranks_);
  if (!is_apart && is_unknown)
    reason_ =
        "before shrink, a communicator that was split from the old one failed, perhaps in "
        "different steps";
  if (!is_apart && past.earlier)
    reason_ = concat("in an earlier communicator, ", past.earlier->reason_);
  suspects_messages_ = any_has(standings, &Standing::has_messages);
  choose_suspects(past, standings, lead == 1 && !was_apart && !is_unknown && !suspects_messages_);
  is_armed_ = true;
}

// With a lead of exactly one call, the ranks are at different steps only if a step begins with the
// call that failed on those ahead. Otherwise any recent call may begin one.
void RetryCheck::choose_suspects(const Past& past, const std::vector<Standing>& standings,
                                 bool is_exact) {
  old_ranks_ = past.position.sent.size();
  const std::uint64_t most = std::ranges::max(standings, {}, &Standing::collectives).collectives;
  const auto leader = std::ranges::find_if(standings, [&](const Standing& each) {
    return each.collectives == most && carries_data(each.failed_collective);
  });
  if (is_exact && leader != standings.end()) {
    suspects_ = {leader->failed_collective};
    return;
  }
  const auto suspect = [&](const Signature& signature) {
    if (std::ranges::count(suspects_, signature) == 0) suspects_.push_back(signature);
  };
  if (past.earlier) std::ranges::for_each(past.earlier->suspects_, suspect);
  std::ranges::for_each(standings, suspect, &Standing::failed_collective);
  std::ranges::for_each(past.latest_calls, suspect);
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
