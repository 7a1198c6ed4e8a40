// Where the ranks of a job on several hosts first find each other.
#include <algorithm>

#include "net/entry.hpp"
#include "net/meeting.hpp"

namespace allfold::net {
namespace {

control::Venue venue_at(const std::vector<Address>& addresses, std::uint16_t port) {
  control::Venue venue{0, port, {}};
  std::copy_n(addresses.begin(), std::min(addresses.size(), venue.addresses.size()),
              venue.addresses.begin());
  return venue;
}

/// From "name", "name:port", "::1" or "[::1]:port".
std::pair<std::string, std::uint16_t> split_address(std::string text) {
  std::uint16_t port = 0;
  const std::size_t colon = text.rfind(':');
  if (colon != text.npos && (text.find(':') == colon || text[colon - 1] == ']')) {
    port = parse_number<std::uint16_t>(text.substr(colon + 1)).value_or(0);
    if (port == 0)
      throw InvalidArgumentError(
          concat("ALLFOLD_ADDRESS=", text, " does not end in a port from 1 to 65535"));
    text.resize(colon);
  }
  std::erase_if(text, [](char letter) { return letter == '[' || letter == ']'; });
  return {text, port};
}

}  // namespace

UniqueId publish(const UniqueId& id, const Settings& settings) {
  std::vector<Address> addresses;
  for (const Interface& interface : interfaces(settings.interface)) {
    if (!is_loopback(interface.address)) addresses.push_back(interface.address);
  }
  control::Venue venue = venue_at(addresses, open_meeting(id, 0, settings));
  venue.machine = machine_key();
  return control::with_venue(id, venue);
}

Head find_head(const control::Job& job, const Settings& settings) {
  const Launch& launch = job.launch;
  const auto [head, port] = settings.address.empty() ? std::pair{job.head, std::uint16_t{0}}
                                                     : split_address(settings.address);
  const std::vector<Address> addresses = resolve(head);
  if (addresses.empty()) {
    throw InvalidArgumentError(
        concat("this ", launch.launcher, " job spans hosts, but ",
               head.empty() ? "names none of them" : concat("\"", head, "\" has no address"),
               "; set ALLFOLD_ADDRESS to that of rank 0's host"));
  }
  const std::vector<Interface> own = interfaces();
  const bool on_head = std::ranges::any_of(addresses, [&](const Address& address) {
    return is_loopback(address) || std::ranges::count(own, address, &Interface::address) > 0;
  });
  // Behind address translation no host knows itself for the head, and rank 0's is the usual one.
  const bool serves =
      launch.rank == 0 || (on_head && launch.local_rank == 0 && settings.host_id.empty());
  return {addresses, port, serves};
}

control::Place place_at(const Head& head, const UniqueId& id, const Launch& launch) {
  const control::Venue venue = venue_at(head.addresses, head.port != 0 ? head.port : port_for(id));
  return {control::with_venue(id, venue), launch.size, launch.rank, nullptr, true, head.serves};
}

}  // namespace allfold::net
