#include "health/sender_blame.hpp"

#include <algorithm>

namespace allfold::health {
namespace {

/// Ranks change their pace and their roles, so the comparison starts afresh after this long.
constexpr std::int64_t longest_comparison = 300'000'000'000;
/// A sample takes every rank's counts out of its cache.
constexpr std::int64_t sample_period_per_rank = 100'000;

/// A peer wrote it, and differences must not overflow.
std::int64_t waited_of(const RankCounts& counts) {
  return std::clamp<std::int64_t>(counts.waited_anywhere, 0, std::int64_t{1} << 60U);
}

}  // namespace

std::int64_t SenderBlame::add(const Board& board, int peer, std::int64_t delay, std::int64_t now) {
  if (now >= next_start_) start(board, now);
  if (now >= next_sample_) {
    sample(board);
    next_sample_ = now + board.size() * sample_period_per_rank;
  }
  RankAccount& sender = ranks_[peer];
  sender.held_back += delay;
  const std::int64_t allowed =
      median_wait_ < 0 ? sender.held_back : median_wait_ - sender.waited - sender.blamed;
  const std::int64_t blamed = std::clamp<std::int64_t>(allowed, 0, sender.held_back);
  sender.held_back -= blamed;
  if (median_wait_ >= 0) sender.blamed += blamed;
  return blamed;
}

void SenderBlame::start(const Board& board, std::int64_t now) {
  ranks_.resize(board.size());
  for (int rank = 0; rank < board.size(); ++rank) {
    const RankCounts& counts = board.slot(rank).counts;
    ranks_[rank] = {.first_calls = counts.all_calls(), .first_waited = waited_of(counts)};
  }
  next_start_ = now + longest_comparison;
  next_sample_ = now;
}

void SenderBlame::sample(const Board& board) {
  std::vector<std::int64_t> waits;
  for (int rank = 0; rank < board.size(); ++rank) {
    const RankCounts& counts = board.slot(rank).counts;
    RankAccount& account = ranks_[rank];
    account.waited = std::max<std::int64_t>(waited_of(counts) - account.first_waited, 0);
    if (counts.all_calls() != account.first_calls) waits.push_back(account.waited);
  }
  median_wait_ = -1;
  if (waits.size() < 3) return;
  const auto middle = waits.begin() + std::ssize(waits) / 2;
  std::ranges::nth_element(waits, middle);
  median_wait_ = *middle;
}

}  // namespace allfold::health
