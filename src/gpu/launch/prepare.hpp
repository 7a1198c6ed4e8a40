// From a call to what a kernel needs, on the host.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "core/call.hpp"
#include "gpu/device/algorithms/parts_program.hpp"
#include "gpu/device/algorithms/task.hpp"
#include "gpu/launch/schedules.hpp"
#include "plan/gpu_selector.hpp"

namespace allfold::algorithms {

/// A route together with the pieces that it points to. Its bytes are those of the output's type.
class OwnedRoute {
 public:
  OwnedRoute(const Call& call, int rank, int ranks);

  [[nodiscard]] KernelRoute get() const {
    return {input_, output_, bytes_, uneven_.empty() ? nullptr : uneven_.data()};
  }
  [[nodiscard]] const std::vector<ByteRange>& uneven() const { return uneven_; }

 private:
  void list_uneven(const Call& call, int rank, int ranks);

  RouteSide input_, output_;
  std::size_t bytes_;
  std::vector<ByteRange> uneven_;
};

/// The device communicator: what stays the same in all of one rank's calls.
struct DeviceComm {
  protocol::Endpoint at{};
  plan::GpuTopology topology;
  Choice forced;
  /// For fused calls (plan/gpu_rms_norm.hpp).
  std::byte* sums_scratch = nullptr;
  std::uint64_t* row_partials = nullptr;
};

/// `call` as the ranks of one host see it, where the communicator has other hosts too.
Call within_host(Call call, const plan::Hosts& hosts);

/// For each rank, what to add to an address in one of this rank's allocations to get its own.
using Shifts = std::array<std::uintptr_t, plan::most_zero_copy_ranks>;

template <class T>
T* shifted(T* address, std::uintptr_t shift) {
  return reinterpret_cast<T*>(reinterpret_cast<std::uintptr_t>(address) + shift);
}

/// All of a task but its plan.
GpuTask task_for(const DeviceComm& device_comm, const Call& call, protocol::Serial serial,
                 const KernelRoute& route);

struct PreparedTask {
  /// `is_alone` says whether its launch has no other call.
  PreparedTask(const DeviceComm& device_comm, const Call& call, protocol::Serial serial,
               bool is_alone);
  /// For a call across hosts, which `planned` must outlive.
  PreparedTask(const DeviceComm& device_comm, const protocol::ProxyEndpoint& proxy,
               const Call& call, protocol::Serial serial, const PlannedProgram& planned);
  /// Points into `route`, whose pieces stay where they are when this is moved.
  PreparedTask(PreparedTask&&) = default;
  PreparedTask& operator=(PreparedTask&&) = default;

  OwnedRoute route;
  GpuTask task;
  // As in `plan::GpuSelection`.
  plan::GpuKernel kernel, fallback;
  Choice choice;
  /// How many times the task may pause before the kernel that finishes it.
  int pauses;
  /// Null unless it is a call across hosts.
  const PlannedProgram* planned = nullptr;
  /// Empty unless it is a call with parts on one host. A `PartsProgram` and its lists.
  std::vector<std::byte> parts_program;
  /// As in `put_program`.
  std::vector<const std::byte*> inputs;

  /// Has the ranks of its host read the input of a call across hosts in place.
  void offer_input(const Shifts& shifts);
  /// The word at which the stream waits after the task's `step`-th kernel has paused.
  [[nodiscard]] const std::uint64_t& gate_after(int step) const;

  /// Whether peers would read the task's input, and write its output, in the zero-copy kernel.
  [[nodiscard]] bool peers_read_input() const;
  [[nodiscard]] bool peers_write_output() const;
  /// For the kernels `fixed_rank_parts` and `parts`.
  [[nodiscard]] ShortParts short_parts(const Call& call) const;
  [[nodiscard]] LoneParts lone_parts() const;
  [[nodiscard]] ZeroCopyTask with_offer(const Shifts& input, const Shifts& output) const;
};

}  // namespace allfold::algorithms
