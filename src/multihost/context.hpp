// What the calls of one CPU rank share.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <memory_resource>
#include <vector>

#include "core/fold.hpp"
#include "cpu/engine.hpp"
#include "cpu/hops.hpp"
#include "health/gossip.hpp"
#include "multihost/lane_memory.hpp"
#include "plan/multihost_plan.hpp"
#include "transport/transport.hpp"

namespace allfold::multihost {

/// The rank among the others of its host.
struct HostMember {
  /// Collective among them.
  HostMember(bootstrap::Bootstrap& host, health::Monitor& monitor, const Options& options,
             const Settings& settings, const plan::LaneLimits& limits)
      : team(monitor, host.members(), host.processes()),
        engine(host, team, options, settings),
        hops(host, engine, limits.lanes, limits.staging_bytes) {}

  const health::Team team;
  cpu::CpuEngine engine;
  cpu::Hops hops;
};

struct PlannedCall {
  plan::MultihostPlan plan;
  plan::Schedule schedule;
  /// How many sends and receives the schedule has.
  std::size_t transfers;
};

class MultihostContext {
 public:
  /// Collective.
  MultihostContext(bootstrap::Bootstrap& bootstrap, const health::PeerTable& peers,
                   health::Monitor& monitor, const Options& options, const Settings& settings);
  MultihostContext(const MultihostContext&) = delete;
  MultihostContext& operator=(const MultihostContext&) = delete;
  /// The transport goes first, since it uses `memory`.
  ~MultihostContext() { network.reset(); }

  [[nodiscard]] bool shares_host(int rank) const {
    return topology.hosts.of(rank) == topology.hosts.of(monitor.rank());
  }
  /// A collective's lane has the channel of its own number. Those of messages follow.
  [[nodiscard]] int message_channel(int lane) const { return topology.limits.lanes + lane; }
  /// Not for a send or a receive within the host. Recent answers are kept.
  std::shared_ptr<const PlannedCall> planned(const Call& call);

  health::Monitor& monitor;
  /// Null once the rank takes no more calls.
  std::unique_ptr<transport::NetworkTransport> network;
  const plan::MultihostTopology topology;
  LaneMemory memory;
  std::unique_ptr<HostMember> host;
  /// For the state of calls, so that a call like an earlier one allocates nothing.
  std::pmr::unsynchronized_pool_resource pool;
  /// For the sums of a fused call's block, which is long because the lanes run dry at its end. A
  /// page costs nothing until it is touched.
  static constexpr std::size_t sums_bytes = 4 << 20;
  const std::unique_ptr<std::byte[]> sums = std::make_unique_for_overwrite<std::byte[]>(sums_bytes);
  /// Of the fold in progress.
  std::vector<FoldBuffer> operands;

 private:
  /// By `Call::schedule_key`.
  std::map<std::array<std::uint64_t, 4>, std::shared_ptr<const PlannedCall>> planned_;
};

}  // namespace allfold::multihost
