#include "health/link_meter.hpp"

#include <algorithm>
#include <utility>

#include "util/clock.hpp"

namespace allfold::health {
namespace {

// A link is slow if it is worse than this, or has this small a share of the median link's rate.
constexpr double worst_latency = 250e-6;
constexpr double worst_rate = 200e6;
constexpr double worst_share = 0.25;
/// The seconds of waiting that it takes to tell.
constexpr double least_evidence = 0.1;

constexpr std::uint64_t shortest_timed = 64 << 10;
constexpr double least_timed_bytes = 16 << 20;
constexpr std::int64_t half_life = 30'000'000'000;

}  // namespace

std::int64_t LinkMeter::CoveredTime::add(const Transit& transit) {
  const std::int64_t added = transit.end - std::max(transit.begin, until);
  until = std::max(until, transit.end);
  return std::max<std::int64_t>(added, 0);
}

std::optional<double> LinkMeter::InboundLink::rate() const {
  if (timed_bytes < least_timed_bytes || timed_seconds <= 0) return std::nullopt;
  return timed_bytes / timed_seconds;
}

void LinkMeter::set_hosts(std::vector<int> host_of) {
  const std::lock_guard lock(mutex_);
  links_.resize(std::ranges::max(host_of) + 1);
  host_of_ = std::move(host_of);
  faded_at_ = now_nanoseconds();
}

void LinkMeter::add(int peer, std::uint64_t bytes, const Transit& transit) {
  const std::lock_guard lock(mutex_);
  InboundLink& link = links_[host_of_[peer]];
  has_news_ = true;
  link.bytes += bytes;
  link.allowed += worst_latency + static_cast<double>(bytes) / worst_rate;
  if (transit.end <= transit.begin) return;
  const std::int64_t waited = link.any.add(transit);
  link.waited += waited;
  link.recent.add(to_seconds(waited));
  if (!transit.is_whole || bytes < shortest_timed) return;
  link.timed_bytes += static_cast<double>(bytes);
  link.timed_seconds += to_seconds(link.timed.add(transit));
}

bool LinkMeter::is_slow(const InboundLink& link) const {
  if (link.recent.sum < least_evidence) return false;
  if (link.recent.sum > link.allowed) return true;
  std::vector<double> others;
  for (const InboundLink& other : links_) {
    if (const auto rate = other.rate(); rate && &other != &link) others.push_back(*rate);
  }
  const std::optional<double> rate = link.rate();
  if (!rate || others.empty()) return false;
  const auto median = others.begin() + std::ssize(others) / 2;
  std::ranges::nth_element(others, median);
  return *rate < worst_share * *median;
}

std::optional<WorstLink> LinkMeter::find_worst() {
  const std::lock_guard lock(mutex_);
  if (!std::exchange(has_news_, false)) return std::nullopt;
  if (const std::int64_t now = now_nanoseconds(); now - faded_at_ > half_life) {
    faded_at_ = now;
    for (InboundLink& link : links_) {
      link.recent.halve();
      link.allowed /= 2;
      link.timed_bytes /= 2;
      link.timed_seconds /= 2;
    }
  }
  const auto worst =
      std::ranges::max_element(links_, {}, [](const InboundLink& link) { return link.recent.sum; });
  if (worst->waited == 0) return std::nullopt;
  return WorstLink{static_cast<std::int32_t>(worst - links_.begin()), is_slow(*worst) ? 1 : 0,
                   worst->bytes, worst->waited};
}

}  // namespace allfold::health
