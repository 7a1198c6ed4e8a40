#include "multihost/set_up.hpp"

#include <algorithm>

#include "plan/gpu_selector.hpp"
#include "transport/transport.hpp"

namespace allfold::multihost {

MultihostContext make_context(bootstrap::Bootstrap& bootstrap, const health::PeerTable& peers,
                              health::Monitor& monitor, const Options& options,
                              const Settings& settings, std::unique_ptr<Reducer> reducer) {
  plan::check_forced_across_hosts(options.protocol);
  const Algorithm forced = plan::beyond_gpus(options.algorithm);
  const plan::Hosts hosts(bootstrap.hosts());
  const bool any_ipv4 = std::ranges::any_of(peers, bootstrap::is_ipv4, &health::PeerEntry::address);
  auto network = transport::make_network_transport(bootstrap, peers[bootstrap.rank()].address,
                                                   any_ipv4, settings);
  std::unique_ptr<transport::Transport> shared_memory;
  bootstrap.on_this_host([&](bootstrap::Bootstrap& host) {
    shared_memory = transport::make_shared_memory_transport(host);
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
          std::move(shared_memory),
          std::move(network)};
}

}  // namespace allfold::multihost
