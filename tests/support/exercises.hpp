// Each call of the API with inputs that vary by rank, index and iteration, a poisoned output
// between guards, and a check of every element. A wrong result throws std::logic_error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "allfold/allfold.hpp"

namespace allfold::test {

enum class Memory : std::uint8_t { ordinary, allocated, allocated_on_odd_ranks };

struct Workload {
  /// Elements in a rank's piece. Uneven calls vary it, down to none.
  std::size_t count = 1;
  /// Also picks the root, and each rank's misalignment.
  unsigned iteration = 0;
  bool in_place = false;
  Memory memory = Memory::ordinary;
};

struct Exercise {
  const char* name;
  void (*run)(Communicator& comm, const Workload& workload);
};

std::span<const Exercise> exercises();

void exercise_all_reduce(Communicator& comm, const Workload& workload);
void exercise_rms_norm(Communicator& comm, const Workload& workload);
void exercise_everything(Communicator& comm, const Workload& workload);

}  // namespace allfold::test
