#include "health/board.hpp"

#include <algorithm>
#include <bit>
#include <string_view>

namespace allfold::health {

void RankSet::assign(const std::vector<int>& ranks) {
  std::array<std::uint64_t, max_ranks / 64> words{};
  for (const int rank : ranks) words.at(rank / 64) |= std::uint64_t{1} << (rank % 64);
  for (std::size_t i = 0; i < words.size(); ++i)
    words_[i].store(words[i], std::memory_order_release);
}

std::vector<int> RankSet::list(int size) const {
  std::vector<int> ranks;
  for (int first = 0; first < size; first += 64) {
    for (std::uint64_t word = words_[first / 64].load(); word != 0; word &= word - 1) {
      if (const int rank = first + std::countr_zero(word); rank < size) ranks.push_back(rank);
    }
  }
  return ranks;
}

std::optional<PostedCall> CallCell::load() const {
  const PostedCall call{number_.load(), collective_.load(), {word_.load(), count_.load()}};
  if (call.number == 0 || number_.load() != call.number) return std::nullopt;
  return call;
}

std::vector<PostedCall> History::calls() const {
  std::vector<PostedCall> calls;
  for (const CallCell& cell : ring_) {
    if (const auto call = cell.load()) calls.push_back(*call);
  }
  std::ranges::sort(calls, {}, &PostedCall::number);
  return calls;
}

void WaitCell::store(const PostedWait& wait) {
  clear();
  call_.store(wait.call);
  since_.store(wait.since);
  still_since_.store(wait.standstill ? wait.standstill->since : 0);
  needs_all_.store(wait.standstill && wait.standstill->needs_all ? 1 : 0);
  awaited_.assign(wait.awaited);
  seen_.store(wait.seen);
}

std::optional<PostedWait> WaitCell::load(int size) const {
  const std::int64_t seen = seen_.load();
  if (seen <= 0) return std::nullopt;
  PostedWait wait{call_.load().value_or(PostedCall{}), since_.load(), seen, std::nullopt,
                  awaited_.list(size)};
  if (const std::int64_t since = still_since_.load(); since > 0)
    wait.standstill = {since, needs_all_.load() != 0};
  if (seen_.load() != seen || wait.since < 0) return std::nullopt;
  return wait;
}

void FailureReport::store(const Error& error) {
  kind = static_cast<std::uint32_t>(error.kind());
  call = error.call();
  ranks.assign(error.ranks());
  std::string_view text = error.what();
  if (text.size() > message.size()) text = text.substr(0, text.rfind(' ', message.size()));
  text.copy(message.data(), message.size());
}

Error FailureReport::load(int size) const {
  const std::uint32_t number = kind;
  return {bootstrap::is_error_kind(number) ? static_cast<ErrorKind>(number) : ErrorKind::aborted,
          std::string(message.begin(), std::ranges::find(message, '\0')), ranks.list(size), call};
}

std::optional<Error> Board::failure() const {
  if (header().shared_failure.load() == 0) return std::nullopt;
  const std::uint32_t reporter = header().shared_failure.load() - 1;
  if (reporter >= static_cast<std::uint32_t>(size_)) {
    return AbortedError("the communicator's shared memory has been overwritten");
  }
  return slot(static_cast<int>(reporter)).report.load(size_);
}

std::optional<Error> Board::failure_of(int rank) const {
  if (!has_failed(rank)) return std::nullopt;
  return slot(rank).report.load(size_);
}

bool Board::post_failure(int rank, const Error& error) const {
  FailureReport& report = slot(rank).report;
  if (report.claimed.exchange(1) != 0) return false;
  report.store(error);
  if (std::uint32_t none = 0; fails_every_rank(error))
    header().shared_failure.compare_exchange_strong(none, rank + 1);
  header().failed.add(rank);
  ++header().failed_ranks;
  return true;
}

}  // namespace allfold::health
