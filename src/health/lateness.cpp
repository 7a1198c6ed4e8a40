#include "health/lateness.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "allfold/error.hpp"
#include "core/signature.hpp"
#include "util/clock.hpp"
#include "util/math.hpp"
#include "util/text.hpp"

namespace allfold {
namespace health {
namespace {

constexpr std::int64_t shortest_delay = 5'000;
constexpr double recent_seconds = 60;

// Stragglers cost this share of the time together, and each is this many times as late as any rank
// that is none. The difference is also this many standard errors, which takes repeated delays.
constexpr double least_slowdown = 0.02;
constexpr double least_ratio = 2;
constexpr double least_standard_errors = 3;
/// No straggler is less late than this share of the worst.
constexpr double least_share_of_worst = 0.1;

}  // namespace

Arrivals Arrivals::of(std::uint64_t collective, int rank, std::int64_t waited, std::int64_t work,
                      int ranks) {
  // These few nanoseconds break ties, which would otherwise always go to the same rank.
  const auto chance = static_cast<std::int64_t>(mix_into(mix_into(0, collective), rank) % 256);
  return {collective, ranks, rank, work * ranks, work + chance, waited, waited};
}

void Arrivals::merge(const Arrivals& others) {
  if (others.most_work > most_work) {
    slowest = others.slowest;
    wait_of_slowest = others.wait_of_slowest;
  }
  ranks += others.ranks;
  total_work += others.total_work;
  most_work = std::max(most_work, others.most_work);
  longest_wait = std::max(longest_wait, others.longest_wait);
}

std::optional<Delay> Arrivals::delay(std::int64_t time) const {
  if (ranks < 2) return std::nullopt;
  const std::int64_t extra_work = most_work - (total_work - most_work) / (ranks - 1);
  const std::int64_t delay = std::min(extra_work, longest_wait - wait_of_slowest);
  if (delay < shortest_delay) return std::nullopt;
  return Delay{slowest, to_seconds(delay), to_seconds(time)};
}

void TrimmedSum::add(double seconds) {
  for (double& kept : longest) {
    if (seconds > kept) std::swap(seconds, kept);
  }
  sum += seconds;
  squares += seconds * seconds;
}

void TrimmedSum::halve() {
  sum /= 2;
  squares /= 4;
}

void DelayTally::add(const Delay& delay) {
  Lateness& lateness = ranks[delay.rank];
  ++lateness.count;
  lateness.seconds += delay.seconds;
  lateness.recent.add(delay.seconds);
  pass(delay.time);
}

void DelayTally::pass(double time) {
  if (span.time != 0 && time <= span.time) return;
  if (span.time != 0) span.gaps.add(time - span.time);
  span.time = time;
}

void DelayTally::age() {
  // Enough steps must remain to show a straggler, however long each is.
  constexpr double least_gaps = 32;
  TrimmedSum& gaps = span.gaps;
  if (gaps.sum < recent_seconds || gaps.sum * gaps.sum < least_gaps * gaps.squares) return;
  gaps.halve();
  for (Lateness& rank : ranks) rank.recent.halve();
}

std::vector<double> DelayTally::slowdowns() const {
  std::vector<double> slowdowns(ranks.size());
  const auto is_valid = [](const Lateness& rank) { return std::isfinite(rank.recent.sum); };
  if (!(span.gaps.sum > 0) || !std::ranges::all_of(ranks, is_valid)) return slowdowns;
  std::vector<std::size_t> order(ranks.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, std::greater{},
                    [&](std::size_t rank) { return ranks[rank].recent.sum; });
  const auto recent = [&](std::size_t place) { return ranks[order[place]].recent; };

  std::size_t stragglers = 0;
  double total = 0;
  for (std::size_t count = 1; count <= ranks.size() / 2; ++count) {
    const TrimmedSum last = recent(count - 1);
    const TrimmedSum next = recent(count);
    if (last.sum <= least_share_of_worst * recent(0).sum) break;
    total += last.sum;
    if (total - static_cast<double>(count) * next.sum >= least_slowdown * span.gaps.sum &&
        last.sum >= least_ratio * next.sum &&
        last.sum - next.sum >= least_standard_errors * std::sqrt(last.squares + next.squares))
      stragglers = count;
  }
  for (std::size_t place = 0; place < stragglers; ++place)
    slowdowns[order[place]] = std::min(recent(place).sum / span.gaps.sum, 1.0);
  return slowdowns;
}

}  // namespace health

std::vector<double> find_slowdowns(int size, std::span<const Delay> delays) {
  if (size < 1 || size > max_ranks)
    throw InvalidArgumentError(concat("size is ", size, ", but must be from 1 to ", max_ranks));
  health::DelayTally tally{std::vector<health::Lateness>(size)};
  for (const Delay& delay : delays) {
    if (delay.rank < 0 || delay.rank >= size) {
      throw InvalidArgumentError(
          concat("a delay is of rank ", delay.rank, ", but the ranks are 0 to ", size - 1));
    }
    tally.add(delay);
  }
  return tally.slowdowns();
}

}  // namespace allfold
