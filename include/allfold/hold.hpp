// For adapters to interfaces whose callers do not ask for a GPU call's error before they use its
// output. See `Communicator::hold_failed_calls`.
#pragma once

#include <chrono>
#include <functional>

#include "allfold/error.hpp"

namespace allfold {

/// A failed call that is holding its stream.
struct Hold {
  Error error;
  std::chrono::duration<double> held_for;
  /// ALLFOLD_FAILURE_GRACE.
  std::chrono::duration<double> grace;
};

/// Returns whether to go on holding. A thread of the library calls it about 50 times a second, so
/// it must be quick, and must not call the communicator.
using HoldWatcher = std::function<bool(const Hold&)>;

}  // namespace allfold
