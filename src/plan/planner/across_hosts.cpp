#include "plan/planner/across_hosts.hpp"

#include <algorithm>
#include <cstdint>
#include <set>
#include <span>
#include <utility>

#include "core/fold.hpp"
#include "plan/gpu_selector.hpp"
#include "plan/multihost_plan.hpp"
#include "plan/planner/assumed_gpus.hpp"
#include "util/json.hpp"
#include "util/text.hpp"

namespace allfold::planner {
namespace {

/// As at set-up, the host with the least room decides.
plan::LaneLimits limits_on_gpus(const AssumedCluster& cluster, int block_limit) {
  const plan::Hosts& hosts = cluster.hosts;
  std::set<int> sizes;
  for (int host = 0; host < hosts.count(); ++host)
    sizes.insert(static_cast<int>(hosts.members(host).size()));
  std::uint32_t blocks = UINT32_MAX;
  std::size_t staging_bytes = SIZE_MAX;
  for (const int ranks : sizes) {
    const std::vector<plan::GpuPeerInfo> peers = peers_of(ranks, cluster.placement, block_limit);
    // One rank on a GPU that none of these has stands for all other hosts.
    plan::GpuPeerInfo elsewhere = peers.front();
    elsewhere.gpu.back() = 1;
    const plan::Geometry geometry = plan::GpuPlacement(peers, 0, {&elsewhere, 1}).geometry;
    blocks = std::min(blocks, geometry.channels);
    if (ranks > 1)
      staging_bytes = std::min(staging_bytes, std::size_t{geometry.channels} * geometry.slot_bytes);
  }
  const int connections = cluster.uses_rdma ? 1 : plan::tcp_connections_for(hosts);
  return plan::LaneLimits::on_gpus(static_cast<int>(blocks), staging_bytes, connections,
                                   cluster.uses_rdma);
}

plan::MultihostTopology topology_for(const AssumedCluster& cluster, const Settings& settings) {
  plan::check_forced_across_hosts(settings.protocol);
  plan::MultihostTopology topology(cluster.hosts);
  topology.on_gpus = cluster.placement != "cpu";
  topology.stages_transfers = topology.on_gpus || cluster.uses_rdma;
  if (topology.on_gpus) topology.limits = limits_on_gpus(cluster, settings.gpu_blocks);
  topology.force(settings.algorithm, settings.protocol);
  topology.thresholds = Tuning::load(settings.tuning_path)
                            .select(medium_of(topology.on_gpus, true), cluster.hosts.ranks());
  return topology;
}

struct HostTraffic {
  std::size_t bytes_sent = 0;
  std::size_t bytes_received = 0;
  std::size_t messages_sent = 0;
  /// The most of any of its ranks: steps in a chunk that use the network, and ranks on other hosts
  /// that it deals with.
  std::size_t steps = 0;
  std::size_t peers = 0;
};

/// What an operation writes, sends or receives.
std::size_t bytes_in(const Call& call, const plan::Schedule& schedule,
                     const plan::ScheduleOperation& operation, std::size_t chunk) {
  return operation.length.in_chunk(chunk) *
         plan::width_of(schedule.refs[operation.first_ref].content, call);
}

/// What an even collective puts on the network, by host, counted from its schedules.
std::vector<HostTraffic> count_traffic(const Call& call, const plan::MultihostTopology& topology,
                                       const plan::MultihostPlan& plan) {
  std::vector<HostTraffic> all(topology.hosts.count());
  for (int rank = 0; rank < topology.hosts.ranks(); ++rank) {
    HostTraffic& traffic = all[topology.hosts.of(rank)];
    const plan::Schedule schedule = plan::schedule_call(call, topology, plan, rank);
    std::set<int> peers;
    std::size_t steps = 0;
    for (const plan::ScheduleOperation& operation : schedule.operations) {
      steps += operation.kind == plan::OperationKind::wait ? 1 : 0;
      if (!operation.is_transfer()) continue;
      peers.insert(operation.peer);
      const bool sends = operation.kind == plan::OperationKind::send;
      const auto add = [&](std::size_t chunk, std::size_t alike) {
        const std::size_t bytes = bytes_in(call, schedule, operation, chunk);
        (sends ? traffic.bytes_sent : traffic.bytes_received) += alike * bytes;
        traffic.messages_sent += sends && (chunk == 0 || bytes != 0) ? alike : 0;
      };
      add(0, 1);
      if (plan.chunks > 2) add(1, plan.chunks - 2);
      if (plan.chunks > 1) add(plan.chunks - 1, 1);
    }
    traffic.steps = std::max(traffic.steps, steps);
    traffic.peers = std::max(traffic.peers, peers.size());
  }
  return all;
}

/// A step is the transfers that one wait ends, and the work up to the next transfer.
std::vector<JsonObject> describe_steps(const Call& call, const plan::Schedule& schedule,
                                       const plan::Hosts& hosts) {
  std::vector<std::pair<std::vector<JsonObject>, bool>> steps;
  bool is_open = false;
  for (const plan::ScheduleOperation& each : schedule.operations) {
    if (each.kind == plan::OperationKind::wait) is_open = false;
    if (each.kind == plan::OperationKind::fold && !is_open && !steps.empty())
      steps.back().second = true;
    if (!each.is_transfer()) continue;
    if (!std::exchange(is_open, true)) steps.emplace_back();
    steps.back()
        .first.emplace_back()
        .add("kind", each.kind == plan::OperationKind::send ? "send" : "receive")
        .add("rank", int{each.peer})
        .add("host", hosts.of(each.peer))
        .add("bytes", bytes_in(call, schedule, each, 0))
        .add("partial", schedule.refs[each.first_ref].is_partial());
  }
  std::vector<JsonObject> described;
  described.reserve(steps.size());
  for (const auto& [transfers, reduces] : steps)
    described.emplace_back().add("transfers", transfers).add("reduces", reduces);
  return described;
}

const char* name_of(plan::OperationKind kind) {
  switch (kind) {
    case plan::OperationKind::copy: return "copy";
    case plan::OperationKind::offer: return "offer";
    case plan::OperationKind::fold: return "reduce";
    case plan::OperationKind::hop: return "hop";
    case plan::OperationKind::send: return "send";
    case plan::OperationKind::receive: return "receive";
    case plan::OperationKind::wait: break;
  }
  return "wait";
}

const char* name_of(plan::BufferKind buffer) {
  switch (buffer) {
    case plan::BufferKind::input:
    case plan::BufferKind::offered: return "input";
    case plan::BufferKind::output: return "output";
    case plan::BufferKind::scratch: return "scratch";
    case plan::BufferKind::network: return "network";
    case plan::BufferKind::staging:
    case plan::BufferKind::staged: break;
  }
  return "staging";
}

JsonObject describe_place(const plan::BufferRef& place, const plan::Hosts& hosts, int rank) {
  const bool has_owner =
      place.buffer == plan::BufferKind::staged || place.buffer == plan::BufferKind::offered;
  return JsonObject{}
      .add("buffer", name_of(place.buffer))
      .add("rank", has_owner ? hosts.members(hosts.of(rank))[place.owner] : rank);
}

std::vector<JsonObject> describe_operations(const Call& call, const plan::Schedule& schedule,
                                            const plan::Hosts& hosts, int rank) {
  std::vector<JsonObject> described;
  for (const plan::ScheduleOperation& each : schedule.operations) {
    JsonObject& operation = described.emplace_back().add("kind", name_of(each.kind));
    if (each.kind == plan::OperationKind::hop)
      operation.add("ranks", hosts.members(hosts.of(rank)));
    if (each.blocks()) continue;
    const auto places = std::span{schedule.refs}.subspan(each.first_ref, each.refs);
    operation.add("bytes", bytes_in(call, schedule, each, 0))
        .add("partial", places[0].is_partial());
    if (each.is_transfer()) {
      operation.add("rank", int{each.peer}).add("host", hosts.of(each.peer));
      operation.add("place", describe_place(places[0], hosts, rank));
      continue;
    }
    std::vector<JsonObject> sources;
    for (const plan::BufferRef& place : places.subspan(1))
      sources.push_back(describe_place(place, hosts, rank));
    operation.add("from", sources).add("to", describe_place(places[0], hosts, rank));
  }
  return described;
}

}  // namespace

std::string across_hosts(const Call& call, const AssumedCluster& cluster, int rank,
                         const Settings& settings) {
  const plan::MultihostTopology topology = topology_for(cluster, settings);
  const plan::MultihostPlan plan = plan::plan_across_hosts(call, topology);
  const plan::Schedule schedule = plan::schedule_call(call, topology, plan, rank);
  std::vector<JsonObject> traffic;
  for (const HostTraffic& each : count_traffic(call, topology, plan)) {
    traffic.emplace_back()
        .add("bytes_sent", each.bytes_sent)
        .add("bytes_received", each.bytes_received)
        .add("messages_sent", each.messages_sent)
        .add("steps", each.steps)
        .add("peers", each.peers);
  }
  const char* note = plan::is_multimem(settings.algorithm) ? ", where multimem cannot serve" : "";
  return JsonObject{}
      .add("algorithm", "hierarchical")
      .add("reason", concat("the ranks are on several hosts", note))
      .add("schedule", concat(plan.algorithm))
      .add("chunks", plan.chunks)
      .add("chunk_bytes", std::min(plan.step, call.count) * size_of(call.type))
      .add("lanes", plan.lanes)
      .add("rails", plan.rails)
      .add("connections", std::min(topology.limits.connections, plan.lanes))
      .add("allows_zero_copy", schedule.allows_zero_copy)
      .add("hosts", traffic)
      .add("steps", describe_steps(call, schedule, cluster.hosts))
      .add("operations", describe_operations(call, schedule, cluster.hosts, rank))
      .text();
}

}  // namespace allfold::planner
