// Hosts with several interfaces may reach the bootstrap server over different networks, which need
// not reach each other. So the ranks look for a network that all hosts share.
#include <algorithm>
#include <set>

#include "bootstrap/bootstrap.hpp"
#include "bootstrap/connection.hpp"
#include "bootstrap/devices.hpp"
#include "bootstrap/interface_wait.hpp"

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

/// Where UCX would listen for the network of `source`, or none.
Address offer_for(const Address& source, const std::vector<Interface>& allowed,
                  const std::vector<Interface>& all) {
  const auto usable_address_on = [&](const Interface& interface) {
    const std::optional<Address> address = ucx_address_on(interface, all);
    const bool is_usable =
        address && !is_loopback(*address) && is_listed_in_sysfs(device_of(interface));
    return is_usable ? address : std::nullopt;
  };
  const auto own = std::ranges::find(allowed, source, &Interface::address);
  if (const auto address = usable_address_on(*own)) return *address;
  // The packets of a routed address on lo leave through some other interface.
  for (const Interface& each : device_of(*own) == "lo" ? all : allowed) {
    const auto address = usable_address_on(each);
    if (address && is_ipv4(*address) == is_ipv4(source)) return *address;
  }
  return {};
}

/// Collective. This rank's address on the first network that serves. A network is known by rank 0's
/// address on it. All ranks must reach that, and each host the next one where UCX would listen,
/// since links may lead to rank 0's host and no further. Failing that, the first condition will do.
std::optional<Address> search_networks(Bootstrap& bootstrap, const std::vector<ProbeTarget>& ranks,
                                       const std::vector<Interface>& allowed,
                                       const std::vector<Address>& candidates) {
  const std::vector<Interface> all = interfaces();
  std::optional<Address> second_best;
  for (const auto& [targets, limit] :
       {std::pair{std::vector<Address>{candidates.front()}, time_for_likeliest},
        {candidates, time_for_all}}) {
    std::vector<Address> sources = probe(bootstrap, targets, ranks[0].port, limit);
    for (Address& source : sources) {
      if (!has_address(allowed, source)) source = {};
    }
    const std::vector<std::size_t> shared = reached_by_all(bootstrap, sources);
    if (shared.empty()) continue;
    second_best = sources[shared.front()];

    std::vector<Address> offers(shared.size());
    std::ranges::transform(shared, offers.begin(), [&](std::size_t index) {
      return offer_for(sources[index], allowed, all);
    });
    const int neighbour = neighbour_of(bootstrap.rank(), bootstrap.hosts());
    std::vector<Address> theirs = bootstrap.all_gather_lists(offers)[neighbour];
    theirs.resize(offers.size());
    std::vector<Address> onward = probe(bootstrap, theirs, ranks[neighbour].port, limit);
    for (std::size_t index = 0; index < offers.size(); ++index) {
      if (offers[index] == Address{}) onward[index] = {};
    }
    const std::vector<std::size_t> serving = reached_by_all(bootstrap, onward);
    if (!serving.empty()) return offers[serving.front()];
  }
  return second_best;
}

/// The address from which a rank reached the bootstrap server, unless that is not allowed or, after
/// address translation, not its own.
Address likeliest_of(const std::vector<Address>& allowed, const Address& seen) {
  return allowed.empty() || std::ranges::count(allowed, seen) > 0 ? seen : allowed.front();
}

Address best_address(Bootstrap& bootstrap, std::uint16_t port, const Settings& settings) {
  const AllowedInterfaces allowed = allowed_interfaces(settings);
  if (!allowed.problem.empty()) throw InvalidArgumentError(allowed.problem);
  std::vector<Address> own(allowed.interfaces.size());
  std::ranges::transform(allowed.interfaces, own.begin(), &Interface::address);

  const std::vector<ProbeTarget> ranks = bootstrap.all_gather(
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
  return search_networks(bootstrap, ranks, allowed.interfaces, candidates).value_or(fallback);
}

}  // namespace

Address choose_address(Bootstrap& bootstrap, std::uint16_t port, const Settings& settings) {
  const auto check = [&] { bootstrap.check(); };
  InterfaceWait wait(settings);
  wait.wait(!is_loopback(bootstrap.address()), check);
  const Address address = best_address(bootstrap, port, settings);
  wait.wait_for(address, check);
  return address;
}

}  // namespace allfold::bootstrap
