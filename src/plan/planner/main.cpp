// Usage: allfold-plan COLLECTIVE TYPE OP COUNT ROOT RANK HOST...
//        allfold-plan COLLECTIVE TYPE OP COUNT ROOT gpus RANKS PLACEMENT [registered]
//
// Prints as JSON how a call runs on ranks with these host numbers, or on the GPUs of one host. It
// reads the ALLFOLD_* variables. `allfold plan` checks the arguments before it runs this.
#include <algorithm>
#include <cstdio>
#include <set>
#include <span>
#include <stdexcept>
#include <utility>

#include "core/call.hpp"
#include "core/fold.hpp"
#include "core/settings.hpp"
#include "plan/gpu_placement.hpp"
#include "plan/gpu_selector.hpp"
#include "plan/multihost_plan.hpp"
#include "util/json.hpp"
#include "util/text.hpp"

namespace allfold::planner {
namespace {

constexpr int h100_multiprocessors = 132;

/// What the ranks would tell each other at set-up.
std::vector<plan::GpuPeerInfo> peers_of(int ranks, std::string_view placement, int block_limit) {
  const bool own_gpus = placement == "multicast" || placement == "nvlink" || placement == "pcie";
  std::vector<plan::GpuPeerInfo> peers;
  peers.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    peers.push_back({.process = placement.starts_with("thread") ? 0U : rank,
                     .gpu = {static_cast<char>(own_gpus ? rank : 0)},
                     .multiprocessors = h100_multiprocessors,
                     .under_mps = placement == "mps",
                     .link = GpuLink::automatic,
                     .block_limit = block_limit,
                     .first_epoch = 0});
  }
  return peers;
}

/// The selector's choice and its reason, for ranks on the H100s of one host. `placement` is
/// multicast, nvlink, pcie, mps, time_sliced, threads or thread_graphs. With `registered`, every
/// rank has registered its buffers. They are aligned, and not in place.
std::string on_gpus(const Call& call, int ranks, std::string_view placement, bool registered,
                    const Settings& settings) {
  const plan::Links links{.peer_access = true,
                          .whole_lines = placement != "pcie",
                          .multicast = placement == "multicast" ? plan::all_nvls_types : 0};
  const plan::GpuTopology topology =
      plan::GpuPlacement(peers_of(ranks, placement, settings.gpu_blocks), 0)
          .topology(Tuning::load(settings.tuning_path).select(Medium::cuda, ranks),
                    settings.relaxed, links);
  const Choice forced{settings.algorithm, settings.protocol};
  plan::check_forced(topology, forced);
  // The eager calls of threads on one GPU share a launch.
  const bool has_all_ranks = placement == "threads";
  const plan::GpuSelection selection = plan::select_gpu(
      {call.kind, call.count * size_of(call.type), call.type, call.op}, topology, forced,
      {.has_all_ranks = has_all_ranks,
       .is_alone = !has_all_ranks,
       .is_registered = registered,
       .is_aligned = true});
  return JsonObject{}
      .add("algorithm", name(selection.choice.algorithm))
      .add("protocol", name(selection.choice.protocol))
      .add("reason", selection.explain())
      .add("hops", selection.hops())
      .add("kernel", name(selection.kernel))
      .add("kernel_reason", selection.kernel_reason)
      .text();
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

std::size_t bytes_in(const Call& call, const plan::Schedule& schedule,
                     const plan::ScheduleOperation& transfer, std::size_t chunk) {
  const bool partial = schedule.refs[transfer.first_ref].partial;
  return transfer.length.in_chunk(chunk) *
         size_of(partial ? partial_type(call.type, call.op) : call.type);
}

/// What an even collective puts on the network, by host, counted from its schedules.
std::vector<HostTraffic> count_traffic(const Call& call, const plan::MultihostTopology& topology) {
  const plan::MultihostPlan plan = plan::plan_across_hosts(call, topology);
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
std::vector<JsonObject> describe(const Call& call, const plan::Schedule& schedule,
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
        .add("partial", schedule.refs[each.first_ref].partial);
  }
  std::vector<JsonObject> described;
  for (const auto& [transfers, reduces] : steps)
    described.emplace_back().add("transfers", transfers).add("reduces", reduces);
  return described;
}

/// Each host's traffic, and the steps of `rank` in the first chunk.
std::string across_hosts(const Call& call, const plan::Hosts& hosts, int rank,
                         const Settings& settings) {
  plan::check_forced_across_hosts(settings.protocol);
  plan::MultihostTopology topology(hosts);
  topology.forced = plan::beyond_gpus(settings.algorithm);
  topology.thresholds = Tuning::load(settings.tuning_path).select(Medium::cpu_hosts, hosts.ranks());
  const plan::MultihostPlan plan = plan::plan_across_hosts(call, topology);
  const plan::Schedule schedule = plan::schedule_call(call, topology, plan, rank);
  std::vector<JsonObject> traffic;
  for (const HostTraffic& each : count_traffic(call, topology)) {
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
      .add("hosts", traffic)
      .add("steps", describe(call, schedule, hosts))
      .text();
}

template <class Values>
auto named(const Values& values, std::string_view wanted, const char* what) {
  std::string valid;
  for (const auto value : values) {
    if (name(value) == wanted) return value;
    valid += concat(valid.empty() ? "" : ", ", value);
  }
  throw std::invalid_argument(concat("the ", what, " is ", wanted, ", but must be one of ", valid));
}

std::size_t number(std::string_view text) { return parse_number<std::size_t>(text).value(); }

std::string answer(std::span<char*> arguments) {
  std::vector<CallKind> kinds;
  for (const CollectiveRow& row : collective_table) {
    if (moves_data(row.kind) && !is_uneven(row.kind)) kinds.push_back(row.kind);
  }
  kinds.push_back(CallKind::barrier);
  constexpr std::size_t first_host = 6;
  if (arguments.size() < first_host + 2) throw std::invalid_argument("run this as allfold plan");
  const Call call{.kind = named(kinds, arguments[0], "collective"),
                  .type = named(all_data_types, arguments[1], "type"),
                  .op = named(all_ops, arguments[2], "operator"),
                  .root = static_cast<int>(number(arguments[4])),
                  .count = number(arguments[3])};
  if (!supports(call.type, call.op))
    throw std::invalid_argument(concat(call.type, " has no ", call.op));
  const Settings settings = read_settings();
  if (arguments[5] == std::string_view{"gpus"})
    return on_gpus(call, static_cast<int>(number(arguments[6])), arguments[7],
                   arguments.size() > first_host + 2, settings);
  std::vector<std::uint64_t> keys;
  for (const char* host : arguments.subspan(first_host)) keys.push_back(number(host));
  return across_hosts(call, plan::Hosts(keys), static_cast<int>(number(arguments[5])), settings);
}

}  // namespace
}  // namespace allfold::planner

int main(int count, char** arguments) {
  try {
    const std::string json = allfold::planner::answer(std::span(arguments, count).subspan(1));
    return std::puts(json.c_str()) < 0 ? 1 : 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 2;
  }
}
