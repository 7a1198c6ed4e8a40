#include "plan/multihost_plan.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "allfold/error.hpp"
#include "plan/gpu_geometry.hpp"
#include "plan/gpu_selector.hpp"
#include "plan/schedule_builder.hpp"
#include "util/math.hpp"
#include "util/text.hpp"

namespace allfold::plan {
namespace {

constexpr std::size_t kib = 1024;
constexpr std::size_t cache_line_bytes = 128;

/// A transfer this long takes about twice as long as an empty one, so it is worth another rail or
/// another connection.
constexpr std::size_t bytes_for_connection = 16 * kib;
/// A CPU rank with a core of its own also takes over a share of the copies and the sums, and would
/// otherwise only wait.
constexpr std::size_t bytes_for_core = 4 * kib;
/// A connection gets several chunks, which overlap with the GPU's work, if each is this long.
constexpr std::size_t bytes_for_lane = 64 * kib;

/// Doubling takes half the steps of halving, but sends everything in each.
Algorithm choose_across_hosts(const Call& call, const MultihostTopology& topology,
                              const HostTree& tree) {
  if (!is_reduction(call.kind)) return Algorithm::one_shot;
  if (!has_slices(call.kind) || is_to_root(call.kind)) return Algorithm::two_shot;
  if (topology.forced != Algorithm::automatic) return topology.forced;
  const Hosts& hosts = topology.hosts;
  std::size_t most = 16 * kib;
  // Between two leaves it sends no more than halving, unless partials are wider than results.
  const bool has_two_leaves = tree.nodes.size() <= 3;
  const bool sends_more = tree.nodes.back().operands > 2 &&
                          partial_type(call.type, call.op) != call.shared_result_type();
  if (topology.on_gpus) {
    if (has_two_leaves) most = sends_more ? 256 * kib : Threshold::unlimited;
  } else {
    // It also adds twice as much, which a CPU notices. Each rail has only its own share.
    most = (has_two_leaves && !sends_more ? 256 * kib : 16 * kib) * hosts.fewest_members();
  }
  return call.count * size_of(call.type) <= topology.thresholds.one_shot_up_to.value_or(most)
             ? Algorithm::one_shot
             : Algorithm::two_shot;
}

std::size_t longest_piece(const Call& call) {
  if (!call.uneven) return call.count;
  std::size_t longest = 0;
  for (const auto* pieces : {&call.uneven->input, &call.uneven->output}) {
    for (const Extent& piece : *pieces) longest = std::max(longest, piece.count);
  }
  return longest;
}

/// Whether the rails share out one buffer, rather than each carrying its own ranks' pieces.
bool slices_over_rails(CallKind kind) {
  return has_slices(kind) || (is_from_root(kind) && !scatters(kind));
}

int choose_rails(const Call& call, const MultihostTopology& topology) {
  const Hosts& hosts = topology.hosts;
  if (!slices_over_rails(call.kind)) return hosts.fewest_members();
  const DataType sent = is_reduction(call.kind) ? partial_type(call.type, call.op) : call.type;
  const bool has_cores = !topology.on_gpus && !topology.oversubscribed;
  const std::size_t least = has_cores ? bytes_for_core : bytes_for_connection;
  return static_cast<int>(
      std::clamp<std::size_t>(call.count * size_of(sent) / least, 1, hosts.fewest_members()));
}

/// Upper bounds on the bytes that a chunk takes for each element of its step.
struct ChunkCost {
  double staging = 0;
  double scratch = 0;
  double network = 0;
  /// An estimate for the longest transfer.
  double transfer = 0;
  /// How many buffers may each be rounded up.
  std::size_t buffers = 4;
};

ChunkCost cost_of(const Call& call, const MultihostTopology& topology, const MultihostPlan& plan) {
  const Hosts& hosts = topology.hosts;
  const auto width = static_cast<double>(size_of(call.type));
  if (is_point_to_point(call.kind)) return {.transfer = width};
  if (is_sent_directly(call.kind, hosts)) {
    const int peers = std::min(hosts.ranks() - hosts.fewest_members(), direct_peers_in_step);
    return {width * hosts.most_members(), 0, 2 * width * peers, width};
  }

  const bool is_sliced = slices_over_rails(call.kind);
  double on_rail = is_sliced ? 1.0 / plan.rails : 0;
  for (int host = 0; host < hosts.count() && !is_sliced; ++host)
    on_rail += static_cast<double>(divide_up(hosts.members(host).size(), plan.rails));
  const double offered = is_sliced ? 1 : scatters(call.kind) ? hosts.ranks() : on_rail;
  if (!is_reduction(call.kind))
    return {width * offered, 0, width * on_rail, width * on_rail / (is_sliced ? 1 : 2)};

  const auto wide = static_cast<double>(size_of(partial_type(call.type, call.op)));
  const bool is_doubling = plan.algorithm == Algorithm::one_shot;
  const HostTree& tree = plan.tree(topology);
  const TreePattern& pattern = is_doubling ? tree.doubling : tree.halving;
  const bool is_premultiplied = call.op == Op::premul_sum;
  const auto result = static_cast<double>(size_of(call.shared_result_type()));
  const double sent = hosts.most_members() > 1 || is_premultiplied || call.parts ? wide : width;
  double staged = is_premultiplied ? wide : width;
  // For the stack on which a host folds its parts.
  unsigned places = 0;
  if (call.parts) {
    staged = std::max(static_cast<double>(call.parts->dealing.most_bytes()), result);
    for (const TreeNode& node : tree.nodes)
      places = std::max<unsigned>(places, std::bit_width(node.is_leaf() ? node.operands - 1U : 0U));
  }
  // A host that has the results may copy them out for each that has no parts.
  const double spread = tree.has_every_host() ? 0 : std::bit_width(hosts.count() - 1U);
  return {
      staged * offered, on_rail * wide * (pattern.most_kept + places),
      on_rail * ((wide + (is_doubling ? 0 : result)) * pattern.most_moved + (2 + spread) * result),
      on_rail * sent / (is_doubling ? 1 : 2),
      pattern.most_edges + pattern.owners.size() + hosts.count() + places};
}

/// The most elements, in multiples of `grain`, that a chunk has room for.
std::size_t longest_step(const Call& call, const ChunkCost& cost, const MultihostTopology& topology,
                         std::size_t grain) {
  const LaneLimits& limits = topology.limits;
  const std::size_t rounding = cost.buffers * 2 * grain * size_of(partial_type(call.type, call.op));
  double step = std::max(static_cast<double>(limits.message_bytes) / cost.transfer, 1.0 * grain);
  const auto fit = [&](std::size_t room, double each) {
    if (each > 0) step = std::min(step, static_cast<double>(room) / each);
  };
  if (topology.hosts.most_members() > 1) fit(limits.staging_bytes, cost.staging);
  fit(limits.scratch_bytes - std::min(rounding, limits.scratch_bytes), cost.scratch);
  fit(limits.network_bytes - std::min(rounding, limits.network_bytes), cost.network);
  return round_down(static_cast<std::size_t>(step), grain);
}

/// How many chunks are worth making of transfers that would take `bytes` in one.
std::size_t chunks_for_speed(std::size_t bytes, const LaneLimits& limits) {
  const std::size_t connections = limits.connections;
  const std::size_t for_lanes = std::min<std::size_t>(bytes / bytes_for_lane, limits.lanes);
  return std::max({std::min(bytes / bytes_for_connection, connections),
                   round_down(for_lanes, connections), std::size_t{1}});
}

void schedule_data(ScheduleBuilder& builder) {
  const CallKind kind = builder.call.kind;
  if (is_point_to_point(kind)) return schedule_message(builder);
  if (is_sent_directly(kind, builder.hosts)) return schedule_direct(builder);
  if (has_slices(kind)) return schedule_sliced_reduction(builder);
  if (is_reduction(kind)) return schedule_reduce_scatter(builder);
  if (is_to_root(kind)) return schedule_gather(builder);
  if (is_from_root(kind))
    return scatters(kind) ? schedule_scatter(builder) : schedule_broadcast(builder);
  schedule_all_gather(builder);
}

}  // namespace

LaneLimits LaneLimits::on_cpus() {
  return {.lanes = 2,
          .staging_bytes = 1024 * kib,
          .scratch_bytes = 8192 * kib,
          .network_bytes = 8192 * kib,
          .message_bytes = 512 * kib};
}

LaneLimits LaneLimits::on_gpus(int blocks, std::size_t staging_bytes, int connections,
                               bool uses_rdma) {
  // A block takes half a multiprocessor from the program's kernels, and a few keep TCP busy.
  constexpr int lanes_for_tcp = 3;
  const int lanes =
      std::min({blocks, most_gpu_lanes, uses_rdma ? blocks : lanes_for_tcp * connections});
  return {.lanes = lanes,
          .connections = std::min(connections, lanes),
          .staging_bytes = std::min(round_down(staging_bytes / lanes, kib), 1024 * kib),
          .scratch_bytes = 640 * kib,
          .network_bytes = 2048 * kib,
          .message_bytes = 512 * kib};
}

int tcp_connections_for(const Hosts& hosts) {
  return static_cast<int>(divide_up(most_connections, hosts.fewest_members()));
}

void MultihostTopology::force(Algorithm algorithm, Protocol protocol) {
  forced = beyond_gpus(algorithm);
  stages_inputs = protocol == Protocol::simple;
}

void check_forced_across_hosts(Protocol forced) {
  if (forced == Protocol::automatic || forced == Protocol::simple) return;
  throw InvalidArgumentError(
      concat("protocol is ", forced, ", but ranks on several hosts have only simple"));
}

MultihostPlan plan_across_hosts(const Call& call, const MultihostTopology& topology) {
  MultihostPlan plan{.rails = choose_rails(call, topology)};
  if (call.parts)
    plan.tree_of_parts = std::make_shared<const HostTree>(topology.hosts, &call.parts->dealing);
  plan.algorithm = choose_across_hosts(call, topology, plan.tree(topology));
  const LaneLimits& limits = topology.limits;
  const ChunkCost cost = cost_of(call, topology, plan);
  const std::size_t width = std::min(size_of(call.type), size_of(call.shared_result_type()));
  const std::size_t longest = longest_piece(call);
  const bool is_pairwise = has_pairwise_counts(call.kind);

  // Whole cache lines once that wastes little, and whole vectors always.
  constexpr std::size_t lines_worth_rounding = 32;
  plan.grain = cache_line_bytes / width;
  std::size_t most = longest_step(call, cost, topology, plan.grain);
  if ((is_pairwise ? most : std::min(most, longest)) < lines_worth_rounding * plan.grain) {
    plan.grain = vector_bytes / width;
    most = longest_step(call, cost, topology, plan.grain);
  }
  if (most == 0) {
    throw InvalidArgumentError(
        concat(call.kind, ": ", topology.hosts.ranks(), " ranks in this order need more scratch ",
               "memory than there is; give the ranks of each host consecutive numbers"));
  }

  plan.step = most;
  if (!is_pairwise) {
    std::size_t chunks = std::max<std::size_t>(divide_up(longest, most), 1);
    if (topology.on_gpus) {
      const auto bytes = static_cast<std::size_t>(cost.transfer * static_cast<double>(longest));
      chunks = std::max(chunks_for_speed(bytes, limits),
                        chunks == 1 ? 1 : round_up(chunks, limits.connections));
    }
    plan.step = round_up(divide_up(longest, chunks), plan.grain);
  }
  plan.chunks = longest == 0 ? 1 : divide_up(longest, plan.step);
  plan.lanes = is_pairwise ? limits.lanes
                           : static_cast<int>(std::min<std::size_t>(plan.chunks, limits.lanes));
  return plan;
}

Schedule schedule_call(const Call& call, const MultihostTopology& topology,
                       const MultihostPlan& plan, int rank) {
  ScheduleBuilder builder(call, topology, plan, rank);
  schedule_data(builder);
  return builder.finish();
}

}  // namespace allfold::plan
