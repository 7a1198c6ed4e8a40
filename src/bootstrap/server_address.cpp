// Where the TCP server is: in the process that generated a unique id, at an address that the user
// has typed, or on the head node of a launcher's job.

#include <algorithm>
#include <fstream>
#include <map>
#include <set>
#include <sstream>

#include "bootstrap/devices.hpp"
#include "bootstrap/handshake.hpp"
#include "bootstrap/interface_wait.hpp"
#include "bootstrap/rendezvous.hpp"
#include "bootstrap/server.hpp"
#include "util/standard_descriptors.hpp"
#include "util/text.hpp"

namespace allfold::bootstrap {
namespace {

/// The names of the interfaces that have a default route.
std::set<std::string> default_route_interfaces() {
  const StandardDescriptorGuard guard;
  std::set<std::string> names;
  for (const bool ipv6 : {false, true}) {
    std::ifstream table(concat("/proc/thread-self/net/", ipv6 ? "ipv6_route" : "route"));
    for (std::string line; std::getline(table, line);) {
      std::istringstream stream(line);
      std::array<std::string, 10> fields;
      for (std::string& field : fields) stream >> field;
      if (ipv6 ? fields[1] == "00" : fields[7] == "00000000") names.insert(fields[ipv6 ? 9 : 0]);
    }
  }
  return names;
}

/// For interfaces whose addresses do not all fit in an id: their indices, the most needed first.
/// Those are the launcher's address, the default routes, and then one of each kind in turn, so that
/// eth0 is not crowded out by rail0 to rail99.
auto by_need(const std::vector<Interface>& all, const std::string& head) {
  const std::vector<Address> heads = resolve(head, true);
  const std::set<std::string> routed = default_route_interfaces();
  std::map<std::pair<std::string, bool>, int> seen_of_kind;
  std::multimap<std::tuple<bool, bool, int, bool>, std::size_t> sorted;
  for (std::size_t index = 0; index < all.size(); ++index) {
    const auto& [name, address, is_running] = all[index];
    const bool is_routed = routed.contains(name);
    const std::string kind = is_routed ? name : name.substr(0, name.find_first_of("0123456789"));
    const int turn = seen_of_kind[{kind, is_ipv4(address)}]++;
    sorted.emplace(
        std::tuple{std::ranges::count(heads, address) == 0, !is_running, turn, !is_routed}, index);
  }
  return sorted;
}

/// The addresses that go into an id, in the interfaces' order. `head` is what a launcher calls one
/// of its hosts, or empty.
std::vector<Address> addresses_to_publish(std::vector<Interface> all, const std::string& head) {
  const auto fit = [](const std::vector<Address>& addresses) {
    return server_address_of(with_server_address({}, {0, 0, addresses})).addresses == addresses;
  };
  std::erase_if(all, [](const Interface& each) { return is_loopback(each.address); });
  std::vector<Address> addresses(all.size());
  std::ranges::transform(all, addresses.begin(), &Interface::address);
  if (fit(addresses)) return addresses;
  addresses.clear();
  std::set<std::size_t> chosen;
  for (const auto& [need, index] : by_need(all, head)) {
    const auto position = std::distance(chosen.begin(), chosen.lower_bound(index));
    addresses.insert(addresses.begin() + position, all[index].address);
    if (fit(addresses)) {
      chosen.insert(index);
    } else {
      addresses.erase(addresses.begin() + position);
    }
  }
  return addresses;
}

/// From "name", "name:port", "::1" or "[::1]:port". An error shows it after `label`.
HostAndPort split_address(std::string text, std::string_view label) {
  std::uint16_t port = 0;
  const std::size_t colon = text.rfind(':');
  if (colon != text.npos && (text.find(':') == colon || text[colon - 1] == ']')) {
    port = parse_number<std::uint16_t>(text.substr(colon + 1)).value_or(0);
    if (port == 0)
      throw InvalidArgumentError(concat(label, text, " does not end in a port from 1 to 65535"));
    text.resize(colon);
  }
  return {text, port};
}

}  // namespace

HostAndPort head_of(const LaunchedJob& job, const Settings& settings) {
  if (settings.address.empty()) return {job.head, job.port};
  const auto [host, port] = split_address(settings.address, "ALLFOLD_ADDRESS=");
  return {host, port != 0 ? port : job.port};
}

HeadNode find_head(const LaunchedJob& job, const Settings& settings,
                   std::vector<Address> addresses) {
  const Launch& launch = job.launch;
  const auto [host, port] = head_of(job, settings);
  if (addresses.empty()) {
    throw InvalidArgumentError(
        concat("this ", launch.launcher, " job ",
               job.hosts == HostCount::several ? "spans" : "may span", " hosts, but ",
               host.empty() ? "names none of them" : concat("\"", host, "\" has no address"),
               "; set ALLFOLD_ADDRESS to that of rank 0's host"));
  }
  const bool is_here = includes_this_host(addresses);
  if (const AllowedInterfaces allowed = allowed_interfaces(settings); allowed.is_loopback_only()) {
    if (!is_here) {
      throw InvalidArgumentError(concat(allowed.variable,
                                        " leaves only loopback, but the ranks meet at ", host,
                                        ", which is another host"));
    }
    addresses = {loopback};
  }
  // Behind address translation no host knows itself for the head, and rank 0's is the usual one.
  const bool serves =
      launch.rank == 0 || (is_here && launch.local_rank == 0 && settings.host_id.empty());
  return {std::move(addresses), port, is_here, serves};
}

}  // namespace allfold::bootstrap

namespace allfold {

// No launcher's variables say where the id's ranks will be, since another launcher may start them.
UniqueId UniqueId::generate() {
  const UniqueId id = generate_local();
  Settings settings;
  std::string head;
  try {
    settings = read_settings();
    head =
        bootstrap::head_of(bootstrap::find_job().value_or(bootstrap::LaunchedJob{}), settings).host;
  } catch (const InvalidArgumentError&) {
    // Set-up reports it.
  }
  try {
    // The job may be on one host, so this waits only where it would otherwise fail.
    const auto is_named = [&](const bootstrap::Interface& each) {
      return bootstrap::is_named_by(settings, each.name) == true;
    };
    if (!settings.interface.empty() && std::ranges::none_of(bootstrap::interfaces(), is_named))
      bootstrap::InterfaceWait(settings).wait(false);
    std::vector<bootstrap::Address> addresses =
        bootstrap::addresses_to_publish(bootstrap::allowed_interfaces(settings).interfaces, head);
    const std::uint16_t port = bootstrap::start_server(id, 0, settings);
    return bootstrap::with_server_address(id,
                                          {bootstrap::machine_key(), port, std::move(addresses)});
  } catch (const ResourceError& error) {
    log_once(LogLevel::warn, concat("a unique id serves one host only: ", error.what()));
    return id;
  }
}

UniqueId UniqueId::from_address(std::string_view address) {
  const auto [host, port] = bootstrap::split_address(normalised(address), "the address ");
  if (port == 0 || host.empty()) {
    throw InvalidArgumentError(
        concat("the address ", trimmed(address), " is neither HOST:PORT nor [IPV6]:PORT"));
  }
  bootstrap::ServerAddress server{.port = port};
  if (!bootstrap::names_loopback(host)) {
    server.addresses = bootstrap::resolve(host);
    if (server.addresses.empty())
      throw InvalidArgumentError(concat("the address ", trimmed(address), " names no known host"));
  }
  return bootstrap::id_for_address(concat(host, " ", port), server);
}

void UniqueId::withdraw() const { bootstrap::remove_handler(*this); }

}  // namespace allfold
