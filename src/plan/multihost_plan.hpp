// How a communicator that spans hosts runs a call. It depends only on what all ranks agree on.
#pragma once

#include <cstddef>
#include <memory>

#include "allfold/options.hpp"
#include "core/call.hpp"
#include "core/tuning.hpp"
#include "plan/host_tree.hpp"
#include "plan/hosts.hpp"
#include "plan/schedule.hpp"

namespace allfold::plan {

/// A lane runs its chunks one after another, and chunk c belongs to lane c modulo their number. On
/// a GPU a lane is a thread block. These are the limits of every rank.
struct LaneLimits {
  static LaneLimits on_cpus();
  /// For ranks that have `blocks` thread blocks each, and `staging_bytes` for all lanes together.
  static LaneLimits on_gpus(int blocks, std::size_t staging_bytes, int connections,
                            bool uses_rdma = false);

  int lanes = 1;
  /// How many connections a rank has to each other rank. Lane l uses number l modulo this.
  int connections = 1;
  /// What one chunk of a collective may use of each kind of buffer.
  std::size_t staging_bytes = 0;
  std::size_t scratch_bytes = 0;
  std::size_t network_bytes = 0;
  /// The longest chunk of a send or a receive, and about the longest transfer of a collective.
  std::size_t message_bytes = 0;
};

/// Over TCP, one connection and its thread cannot fill a fast link. RDMA needs only one.
int tcp_connections_for(const Hosts& hosts);

struct MultihostTopology {
  explicit MultihostTopology(Hosts placed) : hosts(std::move(placed)), tree(hosts) {}

  /// Follows the user's choice of `algorithm` and `protocol`, either of which may be automatic.
  void force(Algorithm algorithm, Protocol protocol);

  Hosts hosts;
  HostTree tree;
  /// On GPUs, no rank ends a collective before it has heard from all. So the ranks that wait are
  /// all in the same one, even among the replays of graphs, which no host sees.
  bool on_gpus = false;
  /// On CPUs: some machine has more ranks than cores, so they take turns.
  bool oversubscribed = false;
  LaneLimits limits = LaneLimits::on_cpus();
  /// Whether transfers may use only `network` buffers. Ranks may differ in this.
  bool stages_transfers = false;
  /// Whether `simple` is forced, so that no rank reads another's input in place.
  bool stages_inputs = false;
  Algorithm forced = Algorithm::automatic;
  Thresholds thresholds{};
};

struct MultihostPlan {
  Algorithm algorithm = Algorithm::one_shot;
  /// Rail k is the k-th rank of every host. Each carries its own share of the data between them.
  int rails = 1;
  /// In elements: a chunk has `step` of the longest piece, and is cut at multiples of `grain`.
  std::size_t step = 0;
  std::size_t grain = 1;
  /// In an uneven all-to-all this covers only the rank's own pieces. The rank must also run the
  /// chunks that others on its host need, which it learns of in a hop.
  std::size_t chunks = 1;
  /// How many lanes take part.
  int lanes = 1;
  /// Null unless the call has parts, and so a tree of its own.
  std::shared_ptr<const HostTree> tree_of_parts{};

  [[nodiscard]] const HostTree& tree(const MultihostTopology& topology) const {
    return tree_of_parts ? *tree_of_parts : topology.tree;
  }
};

/// Throws InvalidArgumentError for a protocol that the network lacks.
void check_forced_across_hosts(Protocol forced);

/// Throws InvalidArgumentError if not even the smallest chunk fits the limits.
MultihostPlan plan_across_hosts(const Call& call, const MultihostTopology& topology);

/// A send or a receive has a schedule only if its peer is on another host.
Schedule schedule_call(const Call& call, const MultihostTopology& topology,
                       const MultihostPlan& plan, int rank);

}  // namespace allfold::plan
