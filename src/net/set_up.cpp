#include "net/set_up.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "net/common_network.hpp"
#include "net/rings.hpp"
#include "plan/gpu_selector.hpp"

namespace allfold::net {
namespace {

Devices devices_of(const Roster& roster, int rank, const Settings& settings) {
  const Address& address = roster.ranks[rank].address;
  const std::vector<Interface> all = interfaces();
  const auto found = std::ranges::find(all, address, &Interface::address);
  if (found == all.end())
    throw ResourceError(concat("no interface of this host has the address ", spell(address)));
  const bool any_ipv4 = std::ranges::any_of(roster.ranks, is_ipv4, &Roster::Entry::address);
  Devices devices{device_of(*found), !any_ipv4, allowed_rdma_devices(settings)};
  // `choose_address` returns another address than UCX's only if that one cannot be reached.
  const std::optional<Address> used = ucx_address_on(*found, all);
  const bool has_other_way = !devices.rdma.empty() || std::getenv("UCX_NET_DEVICES") != nullptr;
  if (used == address || is_loopback(address) || has_other_way) return devices;
  throw ResourceError(concat(
      "the other hosts reach this one at ", spell(address), " (", found->name,
      "), but UCX listens only at the first address of an interface",
      used ? concat(", and they cannot reach ", spell(*used)) : " that is not an alias", "; make ",
      spell(address), " the first address of an interface other than lo, or add routes to one"));
}

std::unique_ptr<Network> join_network(Guest& guest, const Roster& roster,
                                      const Settings& settings) {
  auto network = make_network(guest.rank(), control::prove(roster.id, "token", 0)[0],
                              devices_of(roster, guest.rank(), settings), settings);
  std::vector<Network::Contact> contacts;
  for (Guest::Record& record : guest.exchange(network->contact()))
    contacts.push_back(std::move(record.bytes));
  network->introduce(std::move(contacts));
  return network;
}

std::unique_ptr<Wires> join_host(Guest& guest, const Roster& roster,
                                 const std::vector<int>& members, Seconds timeout) {
  const auto own = static_cast<int>(std::ranges::find(members, guest.rank()) - members.begin());
  try {
    // The meeting's deadline, which names the ranks by their own numbers, comes first. So does
    // its warning, and a finite limit keeps this one from printing another.
    const Seconds limit = std::min(timeout + Seconds{1}, Seconds::max());
    control::Rendezvous rendezvous(control::derive_id(roster.id, concat("host ", members.front())),
                                   static_cast<int>(members.size()), own, limit,
                                   [&] { guest.check(); });
    auto rings = make_rings(rendezvous, members);
    rendezvous.barrier();
    return rings;
  } catch (const Error& error) {
    // This one numbers only the ranks of this host, and the meeting hears of the same cause.
    const Clock::time_point deadline = deadline_after(Seconds{1});
    for (; !error.ranks().empty() && Clock::now() < deadline; guest.check())
      std::this_thread::sleep_for(std::chrono::milliseconds{1});
    throw;
  }
}

}  // namespace

Roster make_roster(Guest& guest, std::uint64_t nonce, std::uint16_t port, Device device,
                   const Settings& settings) {
  const Address address = choose_address(guest, port, settings);
  Roster roster;
  roster.ranks =
      guest.all_gather(Roster::Entry{address, guest.host(), nonce, getpid(), device.index(), port});
  roster.id = control::derive_id(guest.id(), concat("roster ", roster.ranks.front().nonce));
  return roster;
}

Workshop make_workshop(Guest& guest, const Roster& roster, control::Session& session,
                       const Options& options, const Settings& settings,
                       std::unique_ptr<Stager> stager) {
  plan::check_forced_across_hosts(options.protocol);
  const Algorithm forced = plan::beyond_gpus(options.algorithm);
  std::vector<std::uint64_t> keys(roster.size());
  std::ranges::transform(roster.ranks, keys.begin(), &Roster::Entry::host);
  const plan::Hosts hosts(keys);
  auto network = join_network(guest, roster, settings);
  auto rings = join_host(guest, roster, hosts.members(hosts.of(guest.rank())), *options.timeout);
  if (guest.rank() == 0) {
    log_once(LogLevel::info,
             concat("size ", guest.size(), ", hosts ", hosts.count(), ", device ",
                    name(*options.device), ", address ", spell(roster.ranks[0].address),
                    ", timeout ", options.timeout->count(), " s"));
  }
  return {session,
          {hosts, options.device->is_cuda(), forced, settings.thresholds},
          settings.heartbeat,
          options.instruction_set,
          std::move(stager),
          std::move(rings),
          std::move(network)};
}

}  // namespace allfold::net
