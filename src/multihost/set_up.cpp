#include "multihost/set_up.hpp"

#include <algorithm>
#include <cstdlib>

#include "bootstrap/devices.hpp"
#include "plan/gpu_selector.hpp"
#include "transport/transport.hpp"

namespace allfold::multihost {
namespace {

bootstrap::Devices devices_of(const health::PeerTable& peers, int rank, const Settings& settings) {
  const bootstrap::Address& address = peers[rank].address;
  const std::vector<bootstrap::Interface> all = bootstrap::interfaces();
  const auto found = std::ranges::find(all, address, &bootstrap::Interface::address);
  if (found == all.end())
    throw ResourceError(
        concat("no interface of this host has the address ", bootstrap::format_address(address)));
  const bool any_ipv4 = std::ranges::any_of(peers, bootstrap::is_ipv4, &health::PeerEntry::address);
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

}  // namespace

MultihostContext make_context(bootstrap::Bootstrap& bootstrap, const health::PeerTable& peers,
                              health::Monitor& monitor, const Options& options,
                              const Settings& settings, std::unique_ptr<Reducer> reducer) {
  plan::check_forced_across_hosts(options.protocol);
  const Algorithm forced = plan::beyond_gpus(options.algorithm);
  const plan::Hosts hosts(bootstrap.hosts());
  auto network = transport::make_network_transport(
      bootstrap.rank(), bootstrap::prove(bootstrap.id(), "token", 0)[0],
      devices_of(peers, bootstrap.rank(), settings), settings);
  network->introduce(bootstrap.all_gather_lists(network->contact()));
  std::unique_ptr<transport::Transport> rings;
  bootstrap.on_this_host([&](bootstrap::Bootstrap& host) {
    rings = transport::make_shared_memory_transport(host, host.members());
  });
  if (bootstrap.rank() == 0) {
    log_once(LogLevel::info, concat("size ", bootstrap.size(), ", hosts ", hosts.count(),
                                    ", device ", name(*options.device), ", address ",
                                    bootstrap::format_address(peers[0].address), ", timeout ",
                                    options.timeout->count(), " s"));
  }
  return {monitor,
          {hosts, options.device->is_cuda(), forced, settings.thresholds},
          settings.heartbeat,
          std::move(reducer),
          std::move(rings),
          std::move(network)};
}

}  // namespace allfold::multihost
