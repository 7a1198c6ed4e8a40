// Threads that run beside the program's own, and what becomes of them when it forks or exits.
#pragma once

#include <functional>
#include <thread>

#include "per_process.hpp"

namespace allfold::pytorch {

using adapters::per_process;

/// Remembers the process that made it.
class OwningProcess {
 public:
  [[nodiscard]] bool is_this_process() const { return token_ == &per_process<ProcessToken>(); }
  /// Throws UsageError in a forked child.
  void check() const;

 private:
  struct ProcessToken {};
  const ProcessToken* token_ = &per_process<ProcessToken>();
};

/// `task` gets a thread to itself, so it may wait for later tasks. It must not throw. Where no
/// thread can be started it runs at once, so hold no lock.
void in_background(std::function<void()> task);

/// Calls `give_up` unless the result is destroyed within a second.
std::jthread start_watchdog(std::function<void()> give_up);

/// Python has run its exit handlers, and is about to end every thread that asks for the GIL. This
/// gives running tasks a moment to finish. Call it without the GIL.
void prepare_for_exit();
/// Keeps this thread from crashing the process if Python ends it inside one of PyTorch's calls.
void survive_exit();
/// Whether `prepare_for_exit` has begun.
bool is_exiting();
/// Once `prepare_for_exit` has returned, this never does, except on the thread that is exiting or
/// holds the GIL. It belongs between a wait and anything that may touch Python.
void stop_if_exited();

}  // namespace allfold::pytorch
