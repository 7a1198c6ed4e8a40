#include "plan/traffic.hpp"

#include <algorithm>
#include <set>

namespace allfold::plan {
namespace {

void add_chunks(HostTraffic& traffic, const Schedule& schedule, std::size_t chunks,
                const Hosts& hosts, int rank) {
  std::set<int> peers;
  std::size_t steps = 0;
  for (const Step& step : schedule.steps) {
    bool uses_network = false;
    for (const Transfer& transfer : step.transfers) {
      if (hosts.of(transfer.peer) == hosts.of(rank)) continue;
      uses_network = true;
      peers.insert(transfer.peer);
      (transfer.sends ? traffic.bytes_sent : traffic.bytes_received) += chunks * transfer.bytes();
      traffic.messages_sent += transfer.sends ? chunks : 0;
    }
    steps += uses_network ? 1 : 0;
  }
  traffic.steps = std::max(traffic.steps, steps);
  traffic.peers = std::max(traffic.peers, peers.size());
}

}  // namespace

std::vector<HostTraffic> count_traffic(const Call& call, const MultihostTopology& topology) {
  const Hosts& hosts = topology.hosts;
  const MultihostPlan plan = plan_across_hosts(call, topology);
  std::vector<HostTraffic> all(hosts.count());
  for (int rank = 0; rank < hosts.ranks(); ++rank) {
    const auto add = [&](std::size_t chunk, std::size_t alike) {
      add_chunks(all[hosts.of(rank)], schedule_chunk(call, topology, plan, rank, chunk), alike,
                 hosts, rank);
    };
    add(0, 1);
    if (plan.chunks > 2) add(1, plan.chunks - 2);
    if (plan.chunks > 1) add(plan.chunks - 1, 1);
  }
  return all;
}

}  // namespace allfold::plan
