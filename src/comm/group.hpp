// What a thread's open group holds, and how that is run.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "allfold/group.hpp"
#include "core/call.hpp"

namespace allfold::comm {

class CommunicatorState;

struct QueuedCall {
  QueuedCall(std::shared_ptr<CommunicatorState> state, Call&& call)
      : state(std::move(state)), call(std::move(call)) {}

  /// Of a run of calls on one communicator, only the first owns it.
  std::shared_ptr<CommunicatorState> state;
  Call call;
};

/// A set-up, `split`, `shrink`, `grow`, `suspend` or `resume`.
struct QueuedSetUp {
  /// If not, `state` is its own parent, and outlives a failure.
  [[nodiscard]] bool makes_communicator() const { return state != parent; }

  std::shared_ptr<CommunicatorState> state;
  /// Null for a plain set-up. Those with one parent run in order.
  std::shared_ptr<CommunicatorState> parent;
  std::function<void()> join;
};

struct GroupQueue {
  /// How much was queued when a group started.
  struct GroupStart {
    std::size_t calls;
    std::size_t set_ups;
  };

  std::vector<GroupStart> starts;
  std::vector<QueuedCall> calls;
  std::vector<QueuedSetUp> set_ups;
};

/// Null until the thread's first group. The queue is not itself `thread_local`, since `exit` would
/// then destroy it before the handlers that may still use it.
inline thread_local constinit GroupQueue* thread_queue = nullptr;

/// Null unless this thread has a group open.
inline GroupQueue* open_group() {
  GroupQueue* const queue = thread_queue;
  return queue != nullptr && !queue->starts.empty() ? queue : nullptr;
}

/// Runs it now, unless a group is open.
void submit_set_up(QueuedSetUp set_up);

/// All at once, since they may wait for each other. The first failure cancels the rest.
void run_set_ups(std::span<QueuedSetUp> set_ups);

enum class Waiting : bool { no, yes };
Request run_calls(std::span<QueuedCall> calls, Waiting waiting);

}  // namespace allfold::comm
