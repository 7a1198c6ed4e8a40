// From a call to what a kernel needs, on the host.
#pragma once

#include <vector>

#include "algorithms/task.hpp"
#include "base/call.hpp"
#include "plan/gpu_topology.hpp"

namespace allfold::algorithms {

/// A route together with the pieces that it points to.
class OwnedRoute {
 public:
  OwnedRoute(const Call& call, int rank, int ranks);

  [[nodiscard]] Route get() const {
    return {input_, output_, bytes_, uneven_.empty() ? nullptr : uneven_.data()};
  }
  [[nodiscard]] const std::vector<Range>& uneven() const { return uneven_; }

 private:
  void list_uneven(const Call& call, int rank, int ranks);

  Side input_, output_;
  std::size_t bytes_;
  std::vector<Range> uneven_;
};

/// What stays the same in all of one rank's calls.
struct Station {
  protocol::Endpoint at{};
  plan::GpuTopology topology;
  Choice forced;
};

struct PreparedTask {
  PreparedTask(const Station& station, const Call& call);
  /// Points into `route`, whose pieces stay where they are when this is moved.
  PreparedTask(PreparedTask&&) = default;
  PreparedTask& operator=(PreparedTask&&) = default;

  OwnedRoute route;
  Task task;
  /// How many times the task may pause before the kernel that finishes it.
  int pauses;
};

}  // namespace allfold::algorithms
