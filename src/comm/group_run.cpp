// Running what a group has queued.
#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <thread>
#include <vector>

#include "comm/group.hpp"
#include "comm/state.hpp"
#include "core/completion.hpp"
#include "core/failure.hpp"
#include "util/stack_memory.hpp"

namespace allfold::comm {
namespace {

/// Null if it worked. The result of a `split` with no color ends here too.
std::exception_ptr run_set_up(const QueuedSetUp& set_up) {
  try {
    set_up.join();
    if (!set_up.state->has_joined()) set_up.state->abandon();
    return nullptr;
  } catch (...) {
    if (set_up.makes_communicator()) set_up.state->abandon(std::current_exception());
    return std::current_exception();
  }
}

void cancel_all(std::span<QueuedSetUp> set_ups) {
  for (const QueuedSetUp& set_up : set_ups) {
    if (!set_up.state->has_joined()) set_up.state->cancel();
  }
}

/// By kind of back end, what it still runs in the background, or null.
using Started = std::array<std::shared_ptr<Completion>, backend_kinds>;

/// Done when all of `parts` are. Null if there are none.
std::shared_ptr<Completion> all_of(const Started& parts) {
  const std::size_t count = parts.size() - std::ranges::count(parts, nullptr);
  auto whole = count > 1 ? std::make_shared<Completion>(count) : nullptr;
  for (const auto& part : parts) {
    if (!part) continue;
    if (!whole) return part;
    part->on_done([whole](const std::exception_ptr& failure) { whole->finish_part(failure); });
  }
  return whole;
}

/// Runs every call's hook, even if one refuses. A communicator's failure comes before a refusal.
[[gnu::always_inline]] inline void begin_calls(std::span<QueuedCall> calls) {
  std::exception_ptr refusal;
  for (auto& [state, call] : calls) {
    try {
      state->backend().begin_call(call);
    } catch (...) {
      if (!refusal) refusal = std::current_exception();
    }
  }
  for (const QueuedCall& queued : calls) queued.state->monitor().throw_if_failed();
  if (refusal) std::rethrow_exception(refusal);
}

/// Numbers the calls on back ends of one kind, and lists them in `room`.
std::span<const Submission> number_calls(std::span<QueuedCall> calls, BackendKind kind,
                                         std::span<Submission> room) {
  std::size_t count = 0;
  for (auto& [state, call] : calls) {
    if (state->backend().kind() != kind) continue;
    call.number = state->monitor().record(call);
    room[count++] = {&state->backend(), &call};
  }
  return room.first(count);
}

void retract_calls(std::span<QueuedCall> calls, BackendKind kind) {
  for (auto last = calls.rbegin(); last != calls.rend(); ++last) {
    health::Monitor& monitor = last->state->monitor();
    if (last->state->backend().kind() == kind && !monitor.failed()) monitor.retract(last->call);
  }
}

/// Hands the calls to one kind of back end after another. The last kind may have the caller's
/// thread, while the others run in the background.
void hand_over(std::span<QueuedCall> calls, std::span<Submission> room, Waiting waiting,
               Started& started) {
  unsigned kinds = 0;
  for (const QueuedCall& queued : calls)
    kinds |= 1U << static_cast<unsigned>(queued.state->backend().kind());
  while (kinds != 0) {
    const int kind = std::countr_zero(kinds);
    const auto part = number_calls(calls, static_cast<BackendKind>(kind), room);
    kinds &= kinds - 1;
    Backend& backend = *part.front().backend;
    try {
      if (kinds == 0 && waiting == Waiting::yes) {
        backend.run_group(part);
      } else {
        started[kind] = backend.start_group(part);
      }
    } catch (...) {
      if (is_refusal(std::current_exception())) retract_calls(calls, backend.kind());
      throw;
    }
  }
}

/// Leaves no call of the group running.
void stop_calls(std::span<QueuedCall> calls, const std::exception_ptr& thrown) {
  for (const QueuedCall& queued : calls) {
    queued.state->monitor().fail(in_group_with(thrown, queued.state->rank()));
    queued.state->backend().notice_failure();
    queued.state->backend().drain();
  }
}

/// Returns what still runs in the background, or null.
std::shared_ptr<Completion> start_and_wait(std::span<QueuedCall> calls, std::span<Submission> room,
                                           Waiting waiting) {
  Started started;
  try {
    hand_over(calls, room, waiting, started);
    if (waiting == Waiting::no) return all_of(started);
    for (const auto& part : started) {
      if (part) part->wait_until(Clock::time_point::max());
    }
    return {};
  } catch (...) {
    if (started != Started{}) stop_calls(calls, std::current_exception());
    throw;
  }
}

/// For a `catch` block. A group fails as a whole, since the program would repeat it as a whole.
void end_calls_that_throw(std::span<QueuedCall> calls) {
  if (!is_refusal(std::current_exception())) {
    for (const auto& [state, call] : calls) state->progress().fail_in_group(call);
    for (const QueuedCall& queued : calls) queued.state->progress().end_failed_group();
  }
  for (const auto& [state, call] : calls) state->backend().end_call(call, true);
}

/// The caller holds the call lock of every communicator concerned.
Request run_locked(std::span<QueuedCall> calls, std::span<Submission> room, Waiting waiting) try {
  begin_calls(calls);
  std::shared_ptr<Completion> completion = start_and_wait(calls, room, waiting);
  for (const auto& [state, call] : calls) {
    if (waiting == Waiting::yes) {
      state->progress().finish(call);
    } else {
      state->progress().follow(call, completion);
    }
  }
  for (const auto& [state, call] : calls) state->backend().end_call(call, false);
  return Request{std::move(completion)};
} catch (...) {
  end_calls_that_throw(calls);
  throw;
}

constexpr std::size_t most_in_short_group = 4;

/// The usual blocking group, such as an exchange with neighbours: a few calls on one communicator.
/// The general way would add a tenth to its time.
void run_short_group(CommunicatorState& state, std::span<QueuedCall> calls) {
  const CommunicatorState::CallLock call_lock(state);
  Backend& backend = state.backend();
  std::array<Submission, most_in_short_group> submissions;
  try {
    begin_calls(calls);
    Submission* next = submissions.data();
    for (QueuedCall& queued : calls) {
      queued.call.number = state.monitor().record(queued.call);
      *next++ = {&backend, &queued.call};
    }
    backend.run_group({submissions.data(), next});
  } catch (...) {
    if (calls[0].call.number != 0 && is_refusal(std::current_exception()))
      retract_calls(calls, backend.kind());
    end_calls_that_throw(calls);
    throw;
  }
  for (const QueuedCall& queued : calls) {
    state.progress().finish(queued.call);
    backend.end_call(queued.call, false);
  }
}

}  // namespace

void run_set_ups(std::span<QueuedSetUp> set_ups) {
  if (set_ups.empty()) return;
  if (set_ups.size() == 1) {
    if (const auto failure = run_set_up(set_ups[0])) std::rethrow_exception(failure);
    return;
  }
  std::map<const CommunicatorState*, std::vector<const QueuedSetUp*>> chains;
  for (const QueuedSetUp& set_up : set_ups)
    chains[(set_up.parent ? set_up.parent : set_up.state).get()].push_back(&set_up);

  Completion completion(set_ups.size());
  const auto run_chain = [&](const std::vector<const QueuedSetUp*>& chain) {
    for (const QueuedSetUp* set_up : chain) {
      const std::exception_ptr failure = run_set_up(*set_up);
      completion.finish_part(failure);
      if (failure) cancel_all(set_ups);
    }
  };
  std::vector<std::thread> threads;
  threads.reserve(chains.size());
  std::exception_ptr failure;
  try {
    for (const auto& entry : chains)
      threads.push_back(start_thread("allfold-set-up", [&] { run_chain(entry.second); }));
    completion.wait_until(Clock::time_point::max());
  } catch (...) {
    failure = std::current_exception();
    cancel_all(set_ups);
  }
  for (std::thread& thread : threads) thread.join();
  if (!failure) return;
  for (const QueuedSetUp& set_up : set_ups) {
    if (!set_up.state->has_joined()) set_up.state->abandon(failure);
  }
  std::rethrow_exception(failure);
}

Request run_calls(std::span<QueuedCall> calls, Waiting waiting) {
  const auto is_on_first = [&](const QueuedCall& queued) { return queued.state == calls[0].state; };
  if (waiting == Waiting::yes && !calls.empty() && calls.size() <= most_in_short_group &&
      std::ranges::all_of(calls, is_on_first)) {
    run_short_group(*calls[0].state, calls);
    return {};
  }
  StackMemory memory;
  std::pmr::vector<CommunicatorState*> states(&memory);
  for (const QueuedCall& queued : calls) {
    if (states.empty() || states.back() != queued.state.get()) states.push_back(queued.state.get());
  }
  std::ranges::sort(states);
  states.erase(std::unique(states.begin(), states.end()), states.end());
  std::pmr::vector<CommunicatorState::CallLock> locks(&memory);
  locks.reserve(states.size());
  try {
    for (CommunicatorState* state : states) locks.emplace_back(*state);
  } catch (const Error&) {
    locks.clear();
    for (auto& [state, call] : calls) state->discard_output_if_failed(call);
    throw;
  }
  std::pmr::vector<Submission> room(calls.size(), &memory);
  return run_locked(calls, room, waiting);
}

}  // namespace allfold::comm
