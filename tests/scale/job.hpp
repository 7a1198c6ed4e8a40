// Takes forked ranks through a communicator's life, one step at a time, and measures each step.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace allfold::scale {

struct JobShape {
  int ranks;
  /// More than one are told apart by ALLFOLD_HOST_ID, and talk over loopback.
  int hosts = 1;
  /// Each rank's `ulimit -n`.
  int descriptor_limit = 1024;
  /// For how long the waiting ranks are watched.
  double idle_seconds = 0;
};

struct StepCost {
  std::string name;
  double seconds;
  /// Of all ranks together.
  double cpu_seconds;
  /// What all ranks hold afterwards, beyond what they began with. It includes page tables.
  std::ptrdiff_t memory_bytes;
  /// The most that a rank has open afterwards, beyond those that it began with.
  int descriptors;
};

/// The steps are "set-up", "split", "all-reduce", "waiting", "death" and "shrink". Throws if a rank
/// gets a wrong result, blames the wrong rank, fails or hangs.
std::vector<StepCost> run_job(const JobShape& shape);

}  // namespace allfold::scale
