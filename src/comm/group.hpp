// What a thread's open group holds, and how that is run.
#pragma once

#include <functional>
#include <memory>
#include <span>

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

inline thread_local constinit int open_groups = 0;

inline bool in_group() { return open_groups > 0; }

void queue_call(CommunicatorState& state, Call&& call);
/// Runs it now, unless a group is open.
void submit_set_up(QueuedSetUp set_up);

/// All at once, since they may wait for each other. The first failure cancels the rest.
void run_set_ups(std::span<QueuedSetUp> set_ups);

enum class Waiting : bool { no, yes };
Request run_calls(std::span<QueuedCall> calls, Waiting waiting);

}  // namespace allfold::comm
