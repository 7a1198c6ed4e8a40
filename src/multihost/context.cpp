#include "multihost/context.hpp"

#include <algorithm>

#include "util/text.hpp"

namespace allfold::multihost {
namespace {

std::unique_ptr<transport::NetworkTransport> make_cpu_network(bootstrap::Bootstrap& bootstrap,
                                                              const health::PeerTable& peers,
                                                              const Options& options,
                                                              const Settings& settings) {
  plan::check_forced_across_hosts(options.protocol);
  const bool any_ipv4 = std::ranges::any_of(peers, bootstrap::is_ipv4, &health::PeerEntry::address);
  return transport::make_network_transport(bootstrap, peers[bootstrap.rank()].address, any_ipv4,
                                           settings);
}

plan::MultihostTopology make_cpu_topology(bootstrap::Bootstrap& bootstrap, bool uses_rdma,
                                          const Options& options, const Settings& settings) {
  plan::MultihostTopology topology{plan::Hosts(bootstrap.hosts())};
  topology.oversubscribed = cpu::has_more_ranks_than_cores(bootstrap);
  topology.stages_transfers = uses_rdma;
  topology.force(options.algorithm, options.protocol);
  topology.thresholds = settings.thresholds;
  return topology;
}

}  // namespace

MultihostContext::MultihostContext(bootstrap::Bootstrap& bootstrap, const health::PeerTable& peers,
                                   health::Monitor& monitor, const Options& options,
                                   const Settings& settings)
    : monitor(monitor),
      network(make_cpu_network(bootstrap, peers, options, settings)),
      topology(make_cpu_topology(bootstrap, network->uses_rdma(), options, settings)),
      memory(topology) {
  try {
    if (topology.stages_transfers) network->register_memory(memory.for_transfers());
    bootstrap.on_this_host([&](bootstrap::Bootstrap& ranks) {
      host = std::make_unique<HostMember>(ranks, monitor, options, settings, topology.limits);
    });
  } catch (...) {
    network.reset();
    throw;
  }
  if (bootstrap.rank() == 0) {
    log_once(LogLevel::info, concat("size ", bootstrap.size(), ", hosts ", topology.hosts.count(),
                                    ", device ", name(*options.device), ", address ",
                                    bootstrap::format_address(peers[0].address), ", timeout ",
                                    options.timeout->count(), " s"));
  }
}

std::shared_ptr<const PlannedCall> MultihostContext::planned(const Call& call) {
  const auto make = [&] {
    const plan::MultihostPlan plan = plan::plan_across_hosts(call, topology);
    plan::Schedule schedule = plan::schedule_call(call, topology, plan, monitor.rank());
    const std::size_t transfers =
        std::ranges::count_if(schedule.operations, &plan::ScheduleOperation::is_transfer);
    return std::make_shared<const PlannedCall>(PlannedCall{plan, std::move(schedule), transfers});
  };
  // The signature says nothing of where uneven pieces lie.
  if (call.uneven) return make();
  constexpr std::size_t most_kept = 256;
  if (planned_.size() > most_kept) planned_.clear();
  auto& kept = planned_[call.schedule_key()];
  if (!kept) kept = make();
  return kept;
}

}  // namespace allfold::multihost
