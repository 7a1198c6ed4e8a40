#include <algorithm>
#include <set>

#include "answers.hpp"
#include "plan/gpu_selector.hpp"
#include "util/json.hpp"
#include "util/text.hpp"

namespace allfold::planner {
namespace {

struct HostTraffic {
  std::size_t bytes_sent = 0;
  std::size_t bytes_received = 0;
  std::size_t messages_sent = 0;
  /// The most of any of its ranks: steps in a chunk that use the network, and ranks on other hosts
  /// that it deals with.
  std::size_t steps = 0;
  std::size_t peers = 0;
};

void add_chunks(HostTraffic& traffic, const plan::Schedule& schedule, std::size_t chunks,
                const plan::Hosts& hosts, int rank) {
  std::set<int> peers;
  std::size_t steps = 0;
  for (const plan::ScheduleStep& step : schedule.steps) {
    bool uses_network = false;
    for (const plan::PeerTransfer& transfer : step.transfers) {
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

/// What an even collective puts on the network, by host, counted from its schedules.
std::vector<HostTraffic> count_traffic(const Call& call, const plan::MultihostTopology& topology) {
  const plan::Hosts& hosts = topology.hosts;
  const plan::MultihostPlan plan = plan::plan_across_hosts(call, topology);
  std::vector<HostTraffic> all(hosts.count());
  for (int rank = 0; rank < hosts.ranks(); ++rank) {
    const auto add = [&](std::size_t chunk, std::size_t alike) {
      add_chunks(all[hosts.of(rank)], plan::schedule_chunk(call, topology, plan, rank, chunk),
                 alike, hosts, rank);
    };
    add(0, 1);
    if (plan.chunks > 2) add(1, plan.chunks - 2);
    if (plan.chunks > 1) add(plan.chunks - 1, 1);
  }
  return all;
}

JsonObject describe(const plan::ScheduleStep& step, const plan::Hosts& hosts) {
  std::vector<JsonObject> transfers;
  for (const plan::PeerTransfer& each : step.transfers) {
    transfers.emplace_back()
        .add("kind", each.sends ? "send" : "receive")
        .add("rank", each.peer)
        .add("host", hosts.of(each.peer))
        .add("bytes", each.bytes())
        .add("partial", each.place.partial);
  }
  return JsonObject{}.add("transfers", transfers).add("reduces", !step.folds.empty());
}

}  // namespace

std::string across_hosts(const Call& call, const plan::Hosts& hosts, int rank,
                         const Settings& settings) {
  plan::check_forced_across_hosts(settings.protocol);
  const plan::MultihostTopology topology{
      .hosts = hosts,
      .forced = plan::beyond_gpus(settings.algorithm),
      .thresholds = Tuning::load(settings.tuning_path).select(Medium::hosts, hosts.ranks())};
  const plan::MultihostPlan plan = plan::plan_across_hosts(call, topology);
  const plan::Schedule schedule = plan::schedule_chunk(call, topology, plan, rank, 0);
  std::vector<JsonObject> traffic;
  for (const HostTraffic& each : count_traffic(call, topology)) {
    traffic.emplace_back()
        .add("bytes_sent", each.bytes_sent)
        .add("bytes_received", each.bytes_received)
        .add("messages_sent", each.messages_sent)
        .add("steps", each.steps)
        .add("peers", each.peers);
  }
  std::vector<JsonObject> steps;
  steps.reserve(schedule.steps.size());
  for (const plan::ScheduleStep& step : schedule.steps)
    steps.push_back(describe(step, topology.hosts));
  const char* note = plan::is_multimem(settings.algorithm) ? ", where multimem cannot serve" : "";
  return JsonObject{}
      .add("algorithm", "hierarchical")
      .add("reason", concat("the ranks are on several hosts", note))
      .add("schedule", concat(plan.algorithm))
      .add("chunks", plan.chunks)
      .add("hosts", traffic)
      .add("steps", steps)
      .text();
}

}  // namespace allfold::planner
