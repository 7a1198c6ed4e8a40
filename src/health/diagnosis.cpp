#include "health/diagnosis.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "bootstrap/late_warning.hpp"
#include "health/naming.hpp"
#include "util/text.hpp"

namespace allfold::health {
namespace {

constexpr std::size_t most_ranks_described = 8;

std::string last_calls(const Board& board, const std::vector<int>& ranks) {
  std::string text;
  for (std::size_t i = 0; i < std::min(ranks.size(), most_ranks_described); ++i) {
    const RankSlot& slot = board.slot(ranks[i]);
    const std::vector<PostedCall> calls = slot.history.calls();
    text += concat("; rank ", ranks[i], " (pid ", slot.pid, ") ");
    text += calls.empty() ? "made no call"
                          : concat("last made call ", calls.back().number, ", ",
                                   describe(calls.back().signature));
  }
  return text;
}

std::vector<int> ends_of_chains(const Board& board, const PostedWait& wait) {
  std::set<int> reached(wait.awaited.begin(), wait.awaited.end());
  std::vector<int> ends;
  for (std::vector<int> open = wait.awaited; !open.empty();) {
    const int rank = open.back();
    open.pop_back();
    const auto next = board.slot(rank).wait.load(board.size());
    if (!next || !is_current(*next, wait.seen, board.inspection_period())) {
      ends.push_back(rank);
      continue;
    }
    for (const int further : next->awaited) {
      if (reached.insert(further).second) open.push_back(further);
    }
  }
  std::ranges::sort(ends);
  return ends.empty() ? wait.awaited : ends;
}

Error deadlock_error(const std::map<int, PostedCall>& cycle, std::uint64_t call) {
  std::string text = concat("call ", call, ": ");
  std::vector<int> ranks;
  for (const auto& [rank, posted] : cycle) {
    if (ranks.size() < most_ranks_described) {
      text +=
          concat(ranks.empty() ? "" : ", ", "rank ", rank, " passed ", describe(posted.signature));
    }
    ranks.push_back(rank);
  }
  text += "; each waits for another. Calls that must progress together belong in a group";
  return MismatchError(text, std::move(ranks), call);
}

/// The ranks that stood still a moment ago, and that only others of them could set going.
std::map<int, PostedWait> find_stuck(const Board& board, std::int64_t now) {
  // Waits that all span one moment were all unmet at that moment, whenever they are read.
  const std::chrono::nanoseconds age = board.inspection_period() + 4 * inspection_period;
  const std::int64_t moment = now - age.count();
  std::map<int, PostedWait> stuck;
  for (int rank = 0; rank < board.size(); ++rank) {
    auto wait = board.slot(rank).wait.load(board.size());
    if (wait && wait->standstill && wait->standstill->since <= moment && wait->seen >= moment)
      stuck.emplace(rank, std::move(*wait));
  }
  const auto may_move = [&](const auto& entry) {
    const PostedWait& wait = entry.second;
    const auto held =
        std::ranges::count_if(wait.awaited, [&](int rank) { return stuck.contains(rank); });
    return held == 0 || (!wait.standstill->needs_all && held < std::ssize(wait.awaited));
  };
  for (auto mover = stuck.begin(); (mover = std::ranges::find_if(stuck, may_move)) != stuck.end();)
    stuck.erase(mover);
  return stuck;
}

}  // namespace

std::string heading(const PostedCall& call) {
  return call.number == 0 ? "" : concat("call ", call.number, ", ", describe(call.signature), ": ");
}

bool is_current(const PostedWait& wait, std::int64_t now, std::chrono::nanoseconds period) {
  return now - wait.seen < (2 * period + 8 * inspection_period).count();
}

Error mismatch_error(std::uint64_t call, int rank_a, const Signature& a, int rank_b,
                     const Signature& b) {
  if (rank_b < rank_a) return mismatch_error(call, rank_b, b, rank_a, a);
  std::vector<int> ranks{rank_a};
  if (rank_b != rank_a) ranks.push_back(rank_b);
  return MismatchError(concat("call ", call, ": rank ", rank_a, " passed ", describe(a), ", rank ",
                              rank_b, " passed ", describe(b)),
                       std::move(ranks), call);
}

Error death_error(const Board& board, const std::vector<int>& dead, const PostedCall& call) {
  const bool is_unclear = std::ranges::any_of(dead, [&](int rank) {
    return static_cast<Presence>(board.slot(rank).left.load()) > Presence::dead;
  });
  return PeerLostError(concat(heading(call), format_ranks(dead),
                              is_unclear ? " died or exited" : " died", last_calls(board, dead)),
                       dead, call.number);
}

Error departure_error(const Board& board, const std::vector<int>& gone, const PostedCall& call) {
  return PeerLostError(
      concat(heading(call), format_ranks(gone),
             " exited or destroyed the communicator before this call", last_calls(board, gone)),
      gone, call.number);
}

Error inherited_error(const Error& cause, const PostedCall& call) {
  std::string_view text = cause.what();
  if (const std::size_t end = text.find(": "); text.starts_with("call ") && end != text.npos)
    text.remove_prefix(end + 2);
  return {cause.kind(), concat(heading(call), text), cause.ranks(), call.number};
}

Error timeout_error(const Board& board, const PostedWait& wait, Seconds timeout) {
  const std::vector<int> late = ends_of_chains(board, wait);
  return TimeoutError(concat(heading(wait.call), format_ranks(late), " did not arrive within ",
                             timeout.count(), " s", last_calls(board, late)),
                      late, wait.call.number);
}

void warn_of_late_ranks(const Board& board, int rank, const PostedWait& wait, Seconds delay) {
  const std::vector<int> late = ends_of_chains(board, wait);
  bootstrap::warn_of_wait(heading(wait.call), rank, delay, format_ranks(late),
                          last_calls(board, late) + names_in_brackets(board, rank, late));
}

std::optional<Error> find_mismatch(const Board& board, int rank, std::uint64_t call) {
  std::map<std::uint64_t, PostedCall> mine;
  for (const PostedCall& own : board.slot(rank).history.calls()) {
    if (own.number <= call && own.collective != 0 && !is_point_to_point(own.signature.kind()))
      mine[own.collective] = own;
  }
  std::optional<Error> first;
  for (int peer = 0; peer < board.size(); ++peer) {
    if (board.is_replica() && !board.slot(peer).history.is_mirrored()) continue;
    for (const PostedCall& theirs : board.slot(peer).history.calls()) {
      const auto own = mine.find(theirs.collective);
      if (is_point_to_point(theirs.signature.kind()) || own == mine.end()) continue;
      const auto& [number, collective, signature] = own->second;
      if (signature == theirs.signature || (first && first->call() <= number)) continue;
      first = mismatch_error(number, rank, signature, peer, theirs.signature);
    }
  }
  return first;
}

bool any_histories_differ(const Board& board) {
  std::map<std::uint64_t, Signature> first_seen;
  for (int rank = 0; rank < board.size(); ++rank) {
    for (const auto& [number, collective, signature] : board.slot(rank).history.calls()) {
      if (collective == 0 || is_point_to_point(signature.kind())) continue;
      if (first_seen.try_emplace(collective, signature).first->second != signature) return true;
    }
  }
  return false;
}

bool any_is_stuck(const Board& board, std::int64_t now) { return !find_stuck(board, now).empty(); }

std::optional<Error> find_deadlock(const Board& board, int rank, std::int64_t now) {
  const std::map<int, PostedWait> stuck = find_stuck(board, now);
  // For each rank that this one waits for, directly or not: the rank through which it was reached.
  std::map<int, int> reached_from{{rank, rank}};
  for (std::vector<int> open{rank}; !open.empty();) {
    const int waiter = open.back();
    open.pop_back();
    if (!stuck.contains(waiter)) continue;
    for (const int awaited : stuck.at(waiter).awaited) {
      if (reached_from.emplace(awaited, waiter).second) open.push_back(awaited);
      if (awaited != rank) continue;
      std::map<int, PostedCall> cycle;
      for (int at = waiter; !cycle.contains(at); at = reached_from[at])
        cycle[at] = stuck.at(at).call;
      return deadlock_error(cycle, stuck.at(rank).call.number);
    }
  }
  return std::nullopt;
}

}  // namespace allfold::health
