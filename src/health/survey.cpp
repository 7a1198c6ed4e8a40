#include "health/survey.hpp"

#include "health/diagnosis.hpp"
#include "util/process.hpp"

namespace allfold::health {

Presence Survey::presence(int rank) const {
  RankSet& ended = board_.header().ended;
  // A rank that leaves says so before its lock goes.
  const bool alive =
      !ended.contains(rank) && (processes_[rank] == process_token() || memory_.lock_holder(rank));
  const bool has_left = board_.slot(rank).left.load() != 0;
  if (alive && !has_left) return Presence::present;
  ended.add(rank);
  return has_left ? Presence::left : Presence::dead;
}

void Survey::find_ended_ranks() const {
  const auto test = [&](int rank) { static_cast<void>(presence(rank)); };
  if (is_shared())
    return board_.header().survey.lock_tests.help(board_.size(), board_.inspection_period() / 2,
                                                  test);
  for (int rank = 0; rank < board_.size(); ++rank) test(rank);
}

Survey::Suspicions Survey::take_turn() const {
  if (board_.is_replica()) return {};
  find_ended_ranks();
  if (!is_shared()) return {};
  SurveyCell& cell = board_.header().survey;
  if (cell.turn.restart_if_expired(board_.inspection_period() / 2)) {
    cell.found_mismatch.store(any_histories_differ(board_) ? 1 : 0);
    cell.found_deadlock.store(any_is_stuck(board_, now_nanoseconds()) ? 1 : 0);
  }
  return {cell.found_mismatch.load() != 0, cell.found_deadlock.load() != 0};
}

bool Survey::may_disagree_at_split(std::uint64_t round) const {
  if (!is_shared()) return true;
  std::atomic<std::uint64_t>& agreed = board_.header().survey.agreed_split;
  if (agreed.load() == round) return false;
  if (any_histories_differ(board_)) return true;
  agreed.store(round);
  return false;
}

}  // namespace allfold::health
