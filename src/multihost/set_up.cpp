#include "multihost/set_up.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "bootstrap/common_network.hpp"
#include "plan/gpu_selector.hpp"
#include "transport/transport.hpp"

namespace allfold::multihost {
namespace {

bootstrap::Devices devices_of(const health::Roster& roster, int rank, const Settings& settings) {
  const bootstrap::Address& address = roster.ranks[rank].address;
  const std::vector<bootstrap::Interface> all = bootstrap::interfaces();
  const auto found = std::ranges::find(all, address, &bootstrap::Interface::address);
  if (found == all.end())
    throw ResourceError(
        concat("no interface of this host has the address ", bootstrap::format_address(address)));
  const bool any_ipv4 =
      std::ranges::any_of(roster.ranks, bootstrap::is_ipv4, &health::Roster::Entry::address);
  bootstrap::Devices devices{bootstrap::device_of(*found), !any_ipv4,
                             bootstrap::allowed_rdma_devices(settings)};
  // `choose_address` returns another address than UCX's only if that one cannot be reached.
  const std::optional<bootstrap::Address> used = bootstrap::ucx_address_on(*found, all);
  const bool has_other_way = !devices.rdma.empty() || std::getenv("UCX_NET_DEVICES") != nullptr;
  if (used == address || bootstrap::is_loopback(address) || has_other_way) return devices;
  throw ResourceError(
      concat("the other hosts reach this one at ", bootstrap::format_address(address), " (",
             found->name, "), but UCX listens only at the first address of an interface",
             used ? concat(", and they cannot reach ", bootstrap::format_address(*used))
                  : " that is not an alias",
             "; make ", bootstrap::format_address(address),
             " the first address of an interface other than lo, or add routes to one"));
}

std::unique_ptr<transport::NetworkTransport> join_network(bootstrap::Client& guest,
                                                          const health::Roster& roster,
                                                          const Settings& settings) {
  auto network =
      transport::make_network_transport(guest.rank(), bootstrap::prove(roster.id, "token", 0)[0],
                                        devices_of(roster, guest.rank(), settings), settings);
  std::vector<transport::NetworkTransport::Contact> contacts;
  for (bootstrap::Client::Record& record : guest.exchange(network->contact()))
    contacts.push_back(std::move(record.bytes));
  network->introduce(std::move(contacts));
  return network;
}

std::unique_ptr<transport::Transport> join_host(bootstrap::Client& guest,
                                                const health::Roster& roster,
                                                const std::vector<int>& members, Seconds timeout) {
  const auto own = static_cast<int>(std::ranges::find(members, guest.rank()) - members.begin());
  try {
    // The meeting's deadline, which names the ranks by their own numbers, comes first. So does
    // its warning, and a finite limit keeps this one from printing another.
    const Seconds limit = std::min(timeout + Seconds{1}, Seconds::max());
    bootstrap::Bootstrap bootstrap(
        bootstrap::derive_id(roster.id, concat("host ", members.front())),
        static_cast<int>(members.size()), own, limit, [&] { guest.check(); });
    auto rings = transport::make_shared_memory_transport(bootstrap, members);
    bootstrap.barrier();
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

health::Roster make_roster(bootstrap::Client& guest, std::uint64_t nonce, std::uint16_t port,
                           Device device, const Settings& settings) {
  const bootstrap::Address address = bootstrap::choose_address(guest, port, settings);
  health::Roster roster;
  roster.ranks = guest.all_gather(
      health::Roster::Entry{address, guest.host(), nonce, getpid(), device.index(), port});
  roster.id = bootstrap::derive_id(guest.id(), concat("roster ", roster.ranks.front().nonce));
  return roster;
}

MultihostContext make_context(bootstrap::Client& guest, const health::Roster& roster,
                              health::Monitor& monitor, const Options& options,
                              const Settings& settings, std::unique_ptr<Reducer> reducer) {
  plan::check_forced_across_hosts(options.protocol);
  const Algorithm forced = plan::beyond_gpus(options.algorithm);
  std::vector<std::uint64_t> keys(roster.size());
  std::ranges::transform(roster.ranks, keys.begin(), &health::Roster::Entry::host);
  const plan::Hosts hosts(keys);
  auto network = join_network(guest, roster, settings);
  auto rings = join_host(guest, roster, hosts.members(hosts.of(guest.rank())), *options.timeout);
  if (guest.rank() == 0) {
    log_once(LogLevel::info, concat("size ", guest.size(), ", hosts ", hosts.count(), ", device ",
                                    name(*options.device), ", address ",
                                    bootstrap::format_address(roster.ranks[0].address),
                                    ", timeout ", options.timeout->count(), " s"));
  }
  return {monitor,
          {hosts, options.device->is_cuda(), forced, settings.thresholds},
          settings.heartbeat,
          std::move(reducer),
          std::move(rings),
          std::move(network)};
}

}  // namespace allfold::multihost
