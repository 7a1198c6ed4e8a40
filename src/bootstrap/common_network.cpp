#include "bootstrap/common_network.hpp"

#include <algorithm>
#include <set>

#include "bootstrap/connection.hpp"
#include "bootstrap/devices.hpp"

namespace allfold::bootstrap {
namespace {

using std::chrono::milliseconds;

/// How long an address may take to answer: the likeliest one by itself, and then all together.
constexpr milliseconds time_for_likeliest{300};
constexpr milliseconds time_for_all{1500};
constexpr std::size_t max_candidates = 128;

struct ProbeTarget {
  /// As the bootstrap server sees the rank.
  Address address;
  std::uint16_t port;
  std::uint16_t prefers_first;
};

/// For each target, the address from which this rank has reached it, or none.
std::vector<Address> probe(Bootstrap& bootstrap, const std::vector<Address>& targets,
                           std::uint16_t port, milliseconds limit) {
  std::vector<Connection> connections;
  connections.reserve(targets.size());
  for (const Address& target : targets)
    connections.push_back(target == Address{} ? Connection{} : Connection::open({target, port}));
  std::vector<Address> sources(targets.size());
  for (const Clock::time_point deadline = Clock::now() + limit;; bootstrap.check()) {
    const bool is_last_look = Clock::now() >= deadline;
    std::vector<pollfd> events;
    for (std::size_t index = 0; index < targets.size(); ++index) {
      Connection& connection = connections[index];
      // The listener challenges whoever connects.
      if (connection.receive()) sources[index] = std::exchange(connection, {}).own_address();
      if (connection) events.push_back(connection.event());
    }
    if (events.empty() || is_last_look) return sources;
    wait_for_any(events, inspection_period);
  }
}

/// Collective. The indices at which every rank has a source.
std::vector<std::size_t> reached_by_all(Bootstrap& bootstrap, const std::vector<Address>& sources) {
  const std::vector<std::vector<Address>> all = bootstrap.all_gather_lists(sources);
  std::vector<std::size_t> indices;
  for (std::size_t index = 0; index < sources.size(); ++index) {
    const auto has_reached = [&](const std::vector<Address>& theirs) {
      return index < theirs.size() && theirs[index] != Address{};
    };
    if (std::ranges::all_of(all, has_reached)) indices.push_back(index);
  }
  return indices;
}

/// The first rank of the host that follows `rank`'s, in a ring of all hosts.
int neighbour_of(int rank, const std::vector<std::uint64_t>& hosts) {
  std::set<std::uint64_t> seen;
  for (int other = 0; other < std::ssize(hosts); ++other) {
    const bool has_passed_own = seen.contains(hosts[rank]);
    if (seen.insert(hosts[other]).second && has_passed_own) return other;
  }
  return 0;
}

/// A network is known by rank 0's address on it. All ranks must reach that, and each host the next
/// one where UCX would listen, since links may lead to rank 0's host and no further.
class NetworkSearch {
 public:
  NetworkSearch(Bootstrap& bootstrap, std::vector<ProbeTarget> ranks,
                std::vector<Interface> allowed)
      : bootstrap_(bootstrap), ranks_(std::move(ranks)), allowed_(std::move(allowed)) {}

  /// Collective. This rank's address on the first of the networks that serves.
  std::optional<Address> try_networks(const std::vector<Address>& targets, milliseconds limit) {
    std::vector<Address> sources = probe(bootstrap_, targets, ranks_[0].port, limit);
    for (Address& source : sources) {
      if (!has_address(allowed_, source)) source = {};
    }
    const std::vector<std::size_t> shared = reached_by_all(bootstrap_, sources);
    if (shared.empty()) return std::nullopt;
    second_best_ = sources[shared.front()];
    std::vector<Address> offers(shared.size());
    std::ranges::transform(shared, offers.begin(),
                           [&](std::size_t index) { return offer_for(sources[index]); });
    const int neighbour = neighbour_of(bootstrap_.rank(), bootstrap_.hosts());
    std::vector<Address> theirs = bootstrap_.all_gather_lists(offers)[neighbour];
    theirs.resize(offers.size());
    std::vector<Address> onward = probe(bootstrap_, theirs, ranks_[neighbour].port, limit);
    for (std::size_t index = 0; index < offers.size(); ++index) {
      if (offers[index] == Address{}) onward[index] = {};
    }
    const std::vector<std::size_t> serving = reached_by_all(bootstrap_, onward);
    return serving.empty() ? std::nullopt : std::optional{offers[serving.front()]};
  }

  /// This rank's address on a network on which all have at least reached rank 0.
  [[nodiscard]] std::optional<Address> second_best() const { return second_best_; }

 private:
  /// Where UCX would listen, or none.
  [[nodiscard]] Address offer_for(const Address& source) const {
    const auto own = std::ranges::find(allowed_, source, &Interface::address);
    if (const auto address = usable_address_on(*own)) return *address;
    // The packets of a routed address on lo leave through some other interface.
    for (const Interface& each : device_of(*own) == "lo" ? all_ : allowed_) {
      const auto address = usable_address_on(each);
      if (address && is_ipv4(*address) == is_ipv4(source)) return *address;
    }
    return {};
  }

  [[nodiscard]] std::optional<Address> usable_address_on(const Interface& interface) const {
    const std::optional<Address> address = ucx_address_on(interface, all_);
    const bool is_usable =
        address && !is_loopback(*address) && is_listed_in_sysfs(device_of(interface));
    return is_usable ? address : std::nullopt;
  }

  Bootstrap& bootstrap_;
  std::vector<ProbeTarget> ranks_;
  std::vector<Interface> allowed_;
  std::vector<Interface> all_ = interfaces();
  std::optional<Address> second_best_;
};

/// The address from which a rank reached the bootstrap server, unless that is not allowed or, after
/// address translation, not its own.
Address likeliest_of(const std::vector<Address>& allowed, const Address& seen) {
  return allowed.empty() || std::ranges::count(allowed, seen) > 0 ? seen : allowed.front();
}

}  // namespace

Address choose_address(Bootstrap& bootstrap, std::uint16_t port, const Settings& settings) {
  const AllowedInterfaces allowed = allowed_interfaces(settings);
  if (!allowed.problem.empty()) throw InvalidArgumentError(allowed.problem);
  std::vector<Address> own(allowed.interfaces.size());
  std::ranges::transform(allowed.interfaces, own.begin(), &Interface::address);

  std::vector<ProbeTarget> ranks = bootstrap.all_gather(
      ProbeTarget{bootstrap.address(), port, static_cast<std::uint16_t>(allowed.prefers_first)});
  std::vector<Address> offered = own;
  offered.resize(bootstrap.rank() == 0 ? std::min(own.size(), max_candidates) : 0);
  std::vector<Address> candidates = bootstrap.all_gather_lists(offered).front();

  const auto is_elsewhere = [all = interfaces()](const ProbeTarget& each) {
    return !is_loopback(each.address) && !has_address(all, each.address);
  };
  if (allowed.is_loopback_only() && std::ranges::any_of(ranks, is_elsewhere))
    throw InvalidArgumentError(allowed.variable + " leaves only loopback, but the job spans hosts");

  const Address fallback = likeliest_of(own, bootstrap.address());
  const Address likeliest = likeliest_of(candidates, ranks[0].address);
  if (is_loopback(likeliest)) return fallback;
  std::erase_if(candidates, is_loopback);
  if (candidates.empty()) candidates.push_back(likeliest);
  std::stable_partition(candidates.begin() + (ranks[0].prefers_first != 0 ? 1 : 0),
                        candidates.end(), [&](const Address& each) { return each == likeliest; });
  NetworkSearch search(bootstrap, std::move(ranks), allowed.interfaces);
  if (const auto address = search.try_networks({candidates.front()}, time_for_likeliest))
    return *address;
  if (const auto address = search.try_networks(candidates, time_for_all)) return *address;
  return search.second_best().value_or(fallback);
}

}  // namespace allfold::bootstrap
