#include "net/common_network.hpp"

#include <algorithm>

#include "net/devices.hpp"

namespace allfold::net {
namespace {

using std::chrono::milliseconds;

/// How long an address may take to answer: the likeliest one by itself, and then all together.
constexpr milliseconds time_for_likeliest{300};
constexpr milliseconds time_for_all{1500};
constexpr std::size_t max_candidates = 128;

/// For each target, the allowed address from which this rank has reached it, or none.
std::vector<Address> probe(Guest& guest, const std::vector<Address>& targets, std::uint16_t port,
                           const std::vector<Interface>& allowed, milliseconds limit) {
  std::vector<Connection> connections;
  connections.reserve(targets.size());
  for (const Address& target : targets) connections.push_back(Connection::open(target, port));
  std::vector<Address> sources(targets.size());
  for (const Clock::time_point deadline = Clock::now() + limit;; guest.check()) {
    const bool is_last_look = Clock::now() >= deadline;
    std::vector<pollfd> events;
    for (std::size_t index = 0; index < targets.size(); ++index) {
      Connection& connection = connections[index];
      // The listener challenges whoever connects.
      if (connection.receive()) {
        const Address source = std::exchange(connection, {}).own_address();
        if (has_address(allowed, source)) sources[index] = source;
      }
      if (connection) events.push_back(connection.event());
    }
    if (events.empty() || is_last_look) return sources;
    wait_for_any(events, inspection_period);
  }
}

/// Collective. This rank's source for the first target that all have reached.
std::optional<Address> agree_on_source(Guest& guest, const std::vector<Address>& sources) {
  std::vector<std::byte> reached(sources.size());
  for (std::size_t index = 0; index < sources.size(); ++index)
    reached[index] = static_cast<std::byte>(sources[index] != Address{});
  const std::vector<Guest::Record> records = guest.exchange(reached);
  for (std::size_t index = 0; index < sources.size(); ++index) {
    const auto has_reached = [&](const Guest::Record& record) {
      return index < record.bytes.size() && record.bytes[index] != std::byte{};
    };
    if (std::ranges::all_of(records, has_reached)) return sources[index];
  }
  return std::nullopt;
}

/// The address from which a rank reached the bootstrap server, unless that is not allowed or, after
/// address translation, not its own.
Address likeliest_of(const std::vector<Address>& allowed, const Address& seen) {
  return allowed.empty() || std::ranges::count(allowed, seen) > 0 ? seen : allowed.front();
}

}  // namespace

Address choose_address(Guest& guest, std::uint16_t port, const Settings& settings) {
  const AllowedInterfaces allowed = allowed_interfaces(settings);
  if (!allowed.problem.empty()) throw InvalidArgumentError(allowed.problem);
  std::vector<Address> own(allowed.interfaces.size());
  std::ranges::transform(allowed.interfaces, own.begin(), &Interface::address);

  // Each record is a port. Rank 0's addresses follow its own.
  std::vector<std::byte> record(sizeof port);
  std::memcpy(record.data(), &port, sizeof port);
  if (guest.rank() == 0) {
    const auto bytes = std::as_bytes(std::span{own}.first(std::min(own.size(), max_candidates)));
    record.insert(record.end(), bytes.begin(), bytes.end());
  }
  const std::vector<Guest::Record> records = guest.exchange(record);
  const Guest::Record& first = records.front();
  const auto first_port = Guest::read<std::uint16_t>(first, 0);
  std::vector<Address> candidates(
      std::min((first.bytes.size() - sizeof port) / sizeof(Address), max_candidates));
  std::ranges::copy(
      std::span{first.bytes}.subspan(sizeof port, candidates.size() * sizeof(Address)),
      std::as_writable_bytes(std::span{candidates}).begin());

  const auto is_elsewhere = [all = interfaces()](const Guest::Record& each) {
    return !is_loopback(each.address) && !has_address(all, each.address);
  };
  if (allowed.is_loopback_only() && std::ranges::any_of(records, is_elsewhere))
    throw InvalidArgumentError(allowed.variable + " leaves only loopback, but the job spans hosts");

  const Address fallback = likeliest_of(own, records[guest.rank()].address);
  const Address likeliest = likeliest_of(candidates, first.address);
  if (is_loopback(likeliest)) return fallback;
  const auto try_targets = [&](const std::vector<Address>& targets, milliseconds limit) {
    return agree_on_source(guest, probe(guest, targets, first_port, allowed.interfaces, limit));
  };
  if (const auto source = try_targets({likeliest}, time_for_likeliest)) return *source;
  std::erase_if(candidates, is_loopback);
  if (candidates.size() < 2) return fallback;
  return try_targets(candidates, time_for_all).value_or(fallback);
}

}  // namespace allfold::net
