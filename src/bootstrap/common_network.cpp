#include "bootstrap/common_network.hpp"

#include <algorithm>
#include <set>

#include "bootstrap/devices.hpp"

namespace allfold::bootstrap {
namespace {

using std::chrono::milliseconds;

/// How long an address may take to answer: the likeliest one by itself, and then all together.
constexpr milliseconds time_for_likeliest{300};
constexpr milliseconds time_for_all{1500};
constexpr std::size_t max_candidates = 128;

/// What each rank says first. Rank 0's addresses follow its own.
struct Introduction {
  std::uint64_t host;
  std::uint32_t port;
  std::uint32_t prefers_first;
};

std::vector<Address> addresses_in(std::span<const std::byte> bytes) {
  std::vector<Address> addresses(std::min(bytes.size() / sizeof(Address), max_candidates));
  std::ranges::copy(bytes.first(addresses.size() * sizeof(Address)),
                    std::as_writable_bytes(std::span{addresses}).begin());
  return addresses;
}

/// For each target, the address from which this rank has reached it, or none.
std::vector<Address> probe(Client& guest, const std::vector<Address>& targets, std::uint16_t port,
                           milliseconds limit) {
  std::vector<Connection> connections;
  connections.reserve(targets.size());
  for (const Address& target : targets)
    connections.push_back(target == Address{} ? Connection{} : Connection::open(target, port));
  std::vector<Address> sources(targets.size());
  for (const Clock::time_point deadline = Clock::now() + limit;; guest.check()) {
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
std::vector<std::size_t> reached_by_all(Client& guest, const std::vector<Address>& sources) {
  std::vector<std::byte> reached(sources.size());
  for (std::size_t index = 0; index < sources.size(); ++index)
    reached[index] = static_cast<std::byte>(sources[index] != Address{});
  const std::vector<Client::Record> records = guest.exchange(reached);
  std::vector<std::size_t> indices;
  for (std::size_t index = 0; index < sources.size(); ++index) {
    const auto has_reached = [&](const Client::Record& record) {
      return index < record.bytes.size() && record.bytes[index] != std::byte{};
    };
    if (std::ranges::all_of(records, has_reached)) indices.push_back(index);
  }
  return indices;
}

/// The first rank of the host that follows `rank`'s, in a ring of all hosts.
int neighbour_of(int rank, const std::vector<Introduction>& ranks) {
  std::set<std::uint64_t> seen;
  for (int other = 0; other < std::ssize(ranks); ++other) {
    const bool has_passed_own = seen.contains(ranks[rank].host);
    if (seen.insert(ranks[other].host).second && has_passed_own) return other;
  }
  return 0;
}

/// A network is known by rank 0's address on it. All ranks must reach that, and each host the next
/// one where UCX would listen, since links may lead to rank 0's host and no further.
class NetworkSearch {
 public:
  NetworkSearch(Client& guest, std::vector<Introduction> ranks, std::vector<Interface> allowed)
      : guest_(guest), ranks_(std::move(ranks)), allowed_(std::move(allowed)) {}

  /// Collective. This rank's address on the first of the networks that serves.
  std::optional<Address> try_networks(const std::vector<Address>& targets, milliseconds limit) {
    std::vector<Address> sources = probe(guest_, targets, ranks_[0].port, limit);
    for (Address& source : sources) {
      if (!has_address(allowed_, source)) source = {};
    }
    const std::vector<std::size_t> shared = reached_by_all(guest_, sources);
    if (shared.empty()) return std::nullopt;
    second_best_ = sources[shared.front()];
    std::vector<Address> offers(shared.size());
    std::ranges::transform(shared, offers.begin(),
                           [&](std::size_t index) { return offer_for(sources[index]); });
    const int neighbour = neighbour_of(guest_.rank(), ranks_);
    std::vector<Address> theirs =
        addresses_in(guest_.exchange(std::as_bytes(std::span{offers}))[neighbour].bytes);
    theirs.resize(offers.size());
    std::vector<Address> onward = probe(guest_, theirs, ranks_[neighbour].port, limit);
    for (std::size_t index = 0; index < offers.size(); ++index) {
      if (offers[index] == Address{}) onward[index] = {};
    }
    const std::vector<std::size_t> serving = reached_by_all(guest_, onward);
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

  Client& guest_;
  std::vector<Introduction> ranks_;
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

Address choose_address(Client& guest, std::uint16_t port, const Settings& settings) {
  const AllowedInterfaces allowed = allowed_interfaces(settings);
  if (!allowed.problem.empty()) throw InvalidArgumentError(allowed.problem);
  std::vector<Address> own(allowed.interfaces.size());
  std::ranges::transform(allowed.interfaces, own.begin(), &Interface::address);

  const Introduction introduction{guest.host(), port, allowed.prefers_first ? 1U : 0U};
  std::vector<std::byte> record(sizeof introduction);
  std::memcpy(record.data(), &introduction, sizeof introduction);
  if (guest.rank() == 0) {
    const auto bytes = std::as_bytes(std::span{own}.first(std::min(own.size(), max_candidates)));
    record.insert(record.end(), bytes.begin(), bytes.end());
  }
  const std::vector<Client::Record> records = guest.exchange(record);
  std::vector<Introduction> ranks;
  ranks.reserve(records.size());
  for (const Client::Record& each : records)
    ranks.push_back(Client::read<Introduction>(each, ranks.size()));
  const Client::Record& first = records.front();
  std::vector<Address> candidates =
      addresses_in(std::span{first.bytes}.subspan(sizeof introduction));

  const auto is_elsewhere = [all = interfaces()](const Client::Record& each) {
    return !is_loopback(each.address) && !has_address(all, each.address);
  };
  if (allowed.is_loopback_only() && std::ranges::any_of(records, is_elsewhere))
    throw InvalidArgumentError(allowed.variable + " leaves only loopback, but the job spans hosts");

  const Address fallback = likeliest_of(own, records[guest.rank()].address);
  const Address likeliest = likeliest_of(candidates, first.address);
  if (is_loopback(likeliest)) return fallback;
  std::erase_if(candidates, is_loopback);
  if (candidates.empty()) candidates.push_back(likeliest);
  std::stable_partition(candidates.begin() + (ranks[0].prefers_first != 0 ? 1 : 0),
                        candidates.end(), [&](const Address& each) { return each == likeliest; });
  NetworkSearch search(guest, std::move(ranks), allowed.interfaces);
  if (const auto address = search.try_networks({candidates.front()}, time_for_likeliest))
    return *address;
  if (const auto address = search.try_networks(candidates, time_for_all)) return *address;
  return search.second_best().value_or(fallback);
}

}  // namespace allfold::bootstrap
