// A rank, and one of its calls on the way to a kernel.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "core/call.hpp"
#include "gpu/device/algorithms/observation.hpp"
#include "gpu/launch/launcher.hpp"
#include "gpu/launch/prepare.hpp"
#include "gpu/runtime/gpu.hpp"
#include "health/team.hpp"

namespace allfold::gpu {

class LaunchGroup;
class IpcExporter;
class RemoteHosts;

/// What a kernel that never waits may use.
struct Capacity {
  int multiprocessors;
  /// 0 for no limit.
  int block_limit;
};

struct CallCounts {
  explicit CallCounts(int ranks) : sends(ranks), receives(ranks) {}

  [[nodiscard]] std::uint64_t& of(const Call& call) {
    if (!is_point_to_point(call.kind)) return collectives;
    return (call.kind == CallKind::send ? sends : receives)[call.peer];
  }

  std::uint64_t collectives = 0;
  /// By peer.
  std::vector<std::uint64_t> sends, receives;
};

/// What the launch code keeps for one rank. It numbers ranks as the communicator does. Only `team`
/// and `device_comm` are about this host alone.
struct GpuRank {
  const health::Team& team;
  const GpuDevice& gpu;
  int block_limit;
  bool uses_pdl;
  algorithms::DeviceComm device_comm;
  LaunchGroup* launch_group;
  /// The launches that this rank makes on its own, and after a capture its launch group's for it.
  Sequence sequence;
  /// Null unless the rank can use zero-copy, and its peers must import its buffers for that.
  IpcExporter* exporter = nullptr;
  /// Both are null unless the communicator spans hosts.
  RemoteHosts* remote = nullptr;
  algorithms::Schedules* schedules = nullptr;
  /// Null unless its calls are traced.
  algorithms::StampRing* stamps = nullptr;
  /// The calls that it has made.
  CallCounts eager{size()}, captured{size()};
  /// Apart, since the thread that launches for a launch group writes them.
  alignas(64) std::atomic<Choice> last_choice{};
  /// The number of the latest collective if the zero-copy kernel runs it, and otherwise 0. It takes
  /// `offered_choice` unless a peer declines the offer, and only then `last_choice`.
  std::atomic<std::uint64_t> offered_call{0};
  std::atomic<Choice> offered_choice{};
  /// The eager calls that were launched with their partners', in kernels that cannot fail.
  CallCounts single_launch{size()};
  /// Whether a call was launched that is bound to fail. A single-launch kernel would not notice
  /// that.
  bool has_disagreed = false;

  void note_choice(Choice choice) {
    last_choice.store(choice, std::memory_order_relaxed);
    offered_call.store(0, std::memory_order_release);
  }

  void note_offer(Choice choice, std::uint64_t call) {
    offered_choice = choice;
    offered_call = call;
  }
  [[nodiscard]] int index() const { return team.monitor().rank(); }
  [[nodiscard]] int size() const { return team.monitor().size(); }
  [[nodiscard]] std::uint64_t communicator() const { return team.monitor().id(); }
  [[nodiscard]] Capacity capacity_for(int ranks) const {
    return {gpu.multiprocessors(), block_limit * ranks};
  }
};

/// One call of one rank, until it is launched.
struct LaunchRequest {
  GpuRank* rank;
  const Call* call;
  cudaStream_t stream;
  /// From `capture_of`.
  std::uint64_t capture;
  protocol::Serial serial;
  /// Null unless the call leaves this host.
  std::shared_ptr<const algorithms::PlannedProgram> planned{};
};

/// Requests that may run at the same time.
using LaunchBatch = std::vector<LaunchRequest>;

LaunchRequest make_request(GpuRank& rank, const Call& call);

/// Puts a thread's calls, in issue order, on their streams. Those with partners in the same launch
/// group return only once these have come.
void submit_requests(std::vector<LaunchRequest> requests);

}  // namespace allfold::gpu
