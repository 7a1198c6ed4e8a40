#include "comm/retry_check.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "control/diagnosis.hpp"

namespace allfold::comm {
namespace {

bool carries_data(const Signature& signature) {
  const CallKind kind = signature.kind();
  return kind != CallKind::none && kind != CallKind::barrier && kind != CallKind::split &&
         !is_point_to_point(kind);
}

std::vector<int> pair_of(int a, int b) {
  return a == b ? std::vector{a} : std::vector{std::min(a, b), std::max(a, b)};
}

/// The counts of an uneven call, and a root, change with the ranks.
bool resembles(const Signature& a, const Signature& b) {
  const CallKind kind = a.kind();
  // These have a count for each rank, which a program may well keep the total of.
  const bool has_pieces = kind != CallKind::all_reduce && kind != CallKind::reduce &&
                          kind != CallKind::broadcast && kind != CallKind::all_gather &&
                          kind != CallKind::gather;
  return kind == b.kind() && a.type() == b.type() && a.op() == b.op() &&
         (a.count == b.count || has_pieces);
}

}  // namespace

RetryCheck::Standing RetryCheck::standing_of(const Past& past) {
  return {past.position.collectives,
          past.last_finished_call,
          past.position.failed_collective,
          past.rank,
          static_cast<std::uint16_t>(past.has_failed || past.earlier != nullptr),
          static_cast<std::uint16_t>(past.earlier != nullptr && !past.earlier->suspects_.empty())};
}

RetryCheck::Page RetryCheck::page_of(const Past& past, std::size_t from) {
  Page page{};
  std::size_t index = 0;
  for (std::size_t peer = 0; peer < past.position.sent.size(); ++peer) {
    const auto count = static_cast<std::uint16_t>(past.position.sent[peer]);
    if (count == 0 || index++ < from) continue;
    page.more = index > from + page.sends.size() ? 1 : 0;
    if (page.more != 0) break;
    page.sends[index - 1 - from] = {static_cast<std::uint16_t>(peer), count};
  }
  return page;
}

std::optional<int> RetryCheck::new_rank_of(int old_rank) const {
  const auto found = std::ranges::lower_bound(survivors_, old_rank, {}, &Survivor::old_rank);
  if (found == survivors_.end() || found->old_rank != old_rank) return std::nullopt;
  return static_cast<int>(found - survivors_.begin());
}

bool RetryCheck::compare_collectives(const Past& past, const std::vector<Standing>& standings) {
  for (const Standing& each : standings)
    survivors_.push_back({each.rank, each.last_finished_call, each.collectives});
  const auto any = [&](auto flag) {
    return std::ranges::any_of(standings, [&](const Standing& each) { return each.*flag != 0; });
  };
  if (!any(&Standing::has_failed)) return false;
  const auto behind = std::ranges::min_element(standings, {}, &Standing::collectives);
  const auto ahead = std::ranges::max_element(standings, {}, &Standing::collectives);
  const std::uint64_t lead = ahead->collectives - behind->collectives;
  const bool was_out_of_step = any(&Standing::was_out_of_step);
  if (lead == 0 && !was_out_of_step) return true;

  const auto spell = [&](auto each) {
    const Signature& failed = each->failed_collective;
    const std::string who =
        concat("rank ", each - standings.begin(), " (then rank ", each->rank, ")");
    if (failed.kind() == CallKind::none)
      return concat(who, " stopped after call ", each->last_finished_call);
    return concat(who, " failed in call ", each->last_finished_call + 1, ", ", describe(failed));
  };
  out_of_step_ = {concat("before shrink, ", spell(behind), ", but ", spell(ahead)),
                  pair_of(static_cast<int>(behind - standings.begin()),
                          static_cast<int>(ahead - standings.begin()))};
  if (past.earlier != nullptr) {
    suspects_ = past.earlier->suspects_;
    if (lead == 0)
      out_of_step_ = {concat("in an earlier communicator, ", past.earlier->out_of_step_.reason),
                      {}};
  }
  // With a lead of one call, the ranks are at different steps only if a step begins with the call
  // that failed on those ahead. Otherwise any recent call may begin one.
  const auto leader = std::ranges::find_if(standings, [&](const Standing& each) {
    return each.collectives == ahead->collectives && carries_data(each.failed_collective);
  });
  if (lead == 1 && !was_out_of_step && leader != standings.end()) {
    suspects_.push_back(leader->failed_collective);
    return true;
  }
  for (const Standing& each : standings) suspects_.push_back(each.failed_collective);
  for (const control::PostedCall& call : past.latest_calls) suspects_.push_back(call.signature);
  return true;
}

std::size_t RetryCheck::read_pages(const Past& past, const std::vector<Page>& pages,
                                   std::vector<Sends>& heard) const {
  std::size_t more = 0;
  for (std::size_t rank = 0; rank < pages.size(); ++rank) {
    for (const auto& [peer, count] : pages[rank].sends) {
      if (peer == past.rank) heard[rank].to_this_rank += count;
      if (!new_rank_of(peer)) heard[rank].to_dropped_ranks += count;
    }
    more += pages[rank].more != 0 ? 1 : 0;
  }
  return more;
}

void RetryCheck::compare_messages(const Past& past, const std::vector<Sends>& heard) {
  const std::vector<std::uint64_t>& received = past.position.received;
  std::uint64_t from_dropped = 0;
  for (int rank = 0; rank < std::ssize(received); ++rank)
    from_dropped += new_rank_of(rank) ? 0 : received[rank];
  const int self = new_rank_of(past.rank).value_or(0);
  for (int rank = 0; rank < std::ssize(survivors_); ++rank) {
    const int old_rank = survivors_[rank].old_rank;
    if (old_rank < 0 || old_rank >= std::ssize(received)) continue;
    // A new neighbour takes the place of one that was dropped, as in a ring.
    const bool is_new = heard[rank].to_this_rank == 0 && received[old_rank] == 0;
    const std::uint64_t taken = is_new ? from_dropped : received[old_rank];
    const std::uint16_t sent = is_new ? heard[rank].to_dropped_ranks : heard[rank].to_this_rank;
    if (const auto lead = static_cast<std::int16_t>(sent - taken); lead != 0) {
      lost_messages_[rank] = {
          concat("before shrink, rank ", rank, " (then rank ", old_rank, ") had finished ",
                 static_cast<std::int64_t>(taken) + lead, " sends to ",
                 is_new ? "dropped ranks" : "this one", ", up to call ",
                 survivors_[rank].last_finished_call, ", but rank ", self, " had finished ", taken,
                 " receives from ", is_new ? "those" : "it", ", up to call ",
                 past.last_finished_call),
          pair_of(rank, self)};
    } else if (past.earlier != nullptr && past.earlier->lost_messages_.contains(old_rank)) {
      lost_messages_[rank] = {
          concat("in an earlier communicator, ", past.earlier->lost_messages_.at(old_rank).reason),
          pair_of(rank, self)};
    }
  }
}

std::optional<Error> RetryCheck::check(const Call& call, std::uint64_t number) {
  const Refusal* refusal = nullptr;
  if (call.kind == CallKind::recv && lost_messages_.contains(call.root)) {
    refusal = &lost_messages_.at(call.root);
  } else if (carries_data(call.signature)) {
    const auto is_retried = [&](const Signature& old) { return resembles(call.signature, old); };
    if (std::ranges::any_of(suspects_, is_retried)) refusal = &out_of_step_;
    if (refusal == nullptr) cleared_by_ = number;
  }
  if (refusal == nullptr) return std::nullopt;
  return MismatchError(
      concat(control::heading({number, 0, call.signature}), "this would mix the data of different ",
             "steps: ", refusal->reason, ". Bring the ranks to the same step first, and tell ",
             "shrink so by turning check_retry off, or with ALLFOLD_SHRINK_CHECK_RETRY=0"),
      refusal->ranks, number);
}

}  // namespace allfold::comm
