#include "health/cuts.hpp"

#include <algorithm>
#include <numeric>

#include "util/text.hpp"

namespace allfold::health {

void Cuts::set_hosts(std::vector<int> host_of, std::vector<std::string> addresses) {
  host_of_ = std::move(host_of);
  addresses_ = std::move(addresses);
}

bool Cuts::add(int finder, int silent) {
  const std::lock_guard lock(mutex_);
  if (std::min(finder, silent) < 0 || std::max(finder, silent) >= hosts() || finder == silent ||
      !cuts_.emplace(finder, silent).second)
    return false;
  count_.store(cuts_.size());
  return true;
}

bool Cuts::separate(int rank_a, int rank_b) const {
  if (count() == 0) return false;
  const std::lock_guard lock(mutex_);
  return is_cut(host_of(rank_a), host_of(rank_b));
}

Error Cuts::error(int rank, const PostedCall& call) const {
  const std::lock_guard lock(mutex_);
  std::set<int> lost;
  for (int host = 0; host < hosts(); ++host) {
    if (is_cut(host_of(rank), host)) lost.insert(host);
  }
  std::string witness;
  if (lost.empty()) {
    lost.insert(cuts_.begin()->second);
    witness = concat(", as seen from ", addresses_[cuts_.begin()->first]);
  }
  std::vector<int> ranks;
  for (int other = 0; other < std::ssize(host_of_); ++other) {
    if (lost.contains(host_of(other))) ranks.push_back(other);
  }
  const bool several = lost.size() > 1;
  return PeerLostError(concat(call.number == 0 ? "" : concat("call ", call.number, ": "),
                              several ? "the hosts of " : "the host of ", format_ranks(ranks), " (",
                              addresses_[*lost.begin()], several ? " and more) have" : ") has",
                              " gone silent", witness),
                       ranks, call.number);
}

// The exact answer is a heaviest clique. This takes hosts greedily, those that shut out the fewest
// ranks first, and tries several for the start. Every rank that knows the same cuts gets the same.
std::vector<int> Cuts::largest_connected(const std::vector<int>& ranks) const {
  if (count() == 0) return ranks;
  const std::lock_guard lock(mutex_);
  std::vector<long> weight(hosts());
  for (const int rank : ranks) ++weight[host_of(rank)];
  std::vector<std::set<int>> rivals(hosts());
  std::vector<long> shuts_out(hosts());
  for (const auto& [a, b] : cuts_) {
    if (rivals[a].insert(b).second) shuts_out[a] += weight[b];
    if (rivals[b].insert(a).second) shuts_out[b] += weight[a];
  }
  std::vector<int> order(hosts());
  std::iota(order.begin(), order.end(), 0);
  std::erase_if(order, [&](int host) { return weight[host] == 0; });
  std::ranges::stable_sort(
      order, [&](int a, int b) { return shuts_out[a] * weight[b] < shuts_out[b] * weight[a]; });

  constexpr int most_starts = 16;
  std::vector<int> best;
  int starts = 0;
  for (const int start : order) {
    if (starts > 0 && shuts_out[start] == 0) continue;
    std::vector<bool> is_out(hosts());
    const auto take = [&](int host) {
      if (is_out[host]) return;
      for (const int rival : rivals[host]) is_out[rival] = true;
    };
    take(start);
    std::ranges::for_each(order, take);
    std::vector<int> kept = ranks;
    std::erase_if(kept, [&](int rank) { return is_out[host_of(rank)]; });
    if (kept.size() > best.size() || (kept.size() == best.size() && kept < best)) best = kept;
    if (++starts == most_starts) break;
  }
  return best;
}

}  // namespace allfold::health
