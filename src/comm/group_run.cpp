// Running what a group has queued.
#include <algorithm>
#include <array>
#include <map>
#include <thread>
#include <vector>

#include "comm/group.hpp"
#include "comm/state.hpp"
#include "core/completion.hpp"
#include "core/failure.hpp"
#include "cpu/entry.hpp"
#include "gpu/runtime/entry.hpp"
#include "multihost/entry.hpp"
#include "util/stack_memory.hpp"

namespace allfold::comm {
namespace {

/// Null if it worked. A communicator that joins no communicator ends here too.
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

enum class Route : std::uint8_t { cpu, gpu, cpu_across_hosts, gpu_across_hosts };

Route route_of(const CommunicatorState& state) {
  const bool on_gpu = state.options().device->is_cuda();
  if (state.spans_hosts()) return on_gpu ? Route::gpu_across_hosts : Route::cpu_across_hosts;
  return on_gpu ? Route::gpu : Route::cpu;
}

/// Done when all of `parts` are.
std::shared_ptr<Completion> all_of(const std::vector<std::shared_ptr<Completion>>& parts) {
  if (parts.size() <= 1) return parts.empty() ? nullptr : parts.front();
  auto whole = std::make_shared<Completion>(parts.size());
  for (const auto& part : parts)
    part->on_done([whole](const std::exception_ptr& failure) { whole->finish_part(failure); });
  return whole;
}

/// Calls `run`, unless a communicator has failed, and tells each communicator how its calls went.
/// The caller holds their turns.
template <class Run>
Request run_and_count(std::span<QueuedCall> calls, Waiting waiting, Run run) {
  Request request;
  try {
    for (const QueuedCall& queued : calls) queued.state->monitor().throw_if_failed();
    request = run();
  } catch (...) {
    if (is_refusal(std::current_exception())) throw;
    for (const auto& [state, call] : calls) state->progress().miss_in_group(call);
    for (const QueuedCall& queued : calls) queued.state->progress().end_missed_group();
    throw;
  }
  for (const auto& [state, call] : calls) {
    if (waiting == Waiting::yes) {
      state->progress().finish(call);
    } else {
      state->progress().follow(call, request);
    }
  }
  return request;
}

/// A group's calls on their way to the back ends, holding the turn of each communicator concerned.
class Handover {
 public:
  explicit Handover(std::span<QueuedCall> calls) : calls_(calls) {
    std::pmr::vector<CommunicatorState*> members(&memory_);
    members.reserve(calls.size());
    for (const QueuedCall& queued : calls) members.push_back(queued.state.get());
    std::ranges::sort(members);
    members.erase(std::unique(members.begin(), members.end()), members.end());
    turns_.reserve(members.size());
    for (CommunicatorState* state : members) turns_.emplace_back(*state);
  }

  [[nodiscard]] bool has(Route route) const {
    return std::ranges::any_of(
        calls_, [&](const QueuedCall& queued) { return route_of(*queued.state) == route; });
  }

  /// Numbers the calls that take one route and passes them to `run`, if there are any.
  template <class Run>
  void hand_over(Route route, Run run) {
    std::pmr::vector<Submission> submissions(&memory_);
    for (auto& [state, call] : calls_) {
      if (route_of(*state) != route) continue;
      if (submissions.empty()) submissions.reserve(calls_.size());
      state->record(call);
      submissions.push_back({&state->backend(), call});
    }
    if (submissions.empty()) return;
    try {
      run(std::span<const Submission>{submissions});
    } catch (...) {
      // The other back ends know which of their communicators were cut short, and have failed
      // those.
      if (route == Route::gpu) undo_or_fail_gpu_calls(std::current_exception());
      throw;
    }
  }

  /// After a failure, which leaves no call of the group running.
  void stop_all(const std::exception_ptr& thrown) const {
    for (const QueuedCall& queued : calls_) {
      const CommunicatorState& state = *queued.state;
      state.monitor().fail(in_group_with(thrown, state.rank()));
      state.backend().notice_failure();
      state.backend().drain();
    }
  }

 private:
  void undo_or_fail_gpu_calls(const std::exception_ptr& thrown) const {
    for (auto queued = calls_.rbegin(); queued != calls_.rend(); ++queued) {
      const CommunicatorState& state = *queued->state;
      if (route_of(state) != Route::gpu) continue;
      if (is_refusal(thrown)) {
        state.monitor().retract(queued->call);
      } else {
        state.monitor().fail(in_group_with(thrown, state.rank()));
        state.backend().notice_failure();
      }
    }
  }

  std::span<QueuedCall> calls_;
  StackMemory memory_;
  std::pmr::vector<CommunicatorState::Turn> turns_{&memory_};
};

/// Runs the usual small group, such as an exchange with neighbours, unless it is some other kind.
bool try_few_on_one_cpu_rank(std::span<QueuedCall> calls) {
  if (calls.empty() || calls.size() > cpu::most_started_together) return false;
  CommunicatorState& state = *calls[0].state;
  std::array<const Call*, cpu::most_started_together> room{};
  for (std::size_t i = 0; i < calls.size(); ++i) {
    if (calls[i].state.get() != &state) return false;
    room[i] = &calls[i].call;
  }
  const std::span few{room.data(), calls.size()};
  const CommunicatorState::Turn turn(state);
  if (route_of(state) != Route::cpu || !cpu::can_run_few(state.backend(), few)) return false;
  run_and_count(calls, Waiting::yes, [&] {
    for (QueuedCall& queued : calls)
      queued.call.number = state.monitor().record(queued.call.signature);
    cpu::run_few(state.backend(), few);
    return Request{};
  });
  return true;
}

/// One route's calls run on this thread, and those of any other in the background.
Request run_across_hosts(std::span<QueuedCall> calls, Handover& handover, Waiting waiting) {
  for (const auto& [state, call] : calls) {
    if (state->spans_hosts()) multihost::check_stream(state->backend(), call.stream);
  }
  handover.hand_over(Route::gpu, gpu::run_group);
  const bool thread_is_free = waiting == Waiting::yes && !handover.has(Route::gpu_across_hosts);
  std::vector<std::shared_ptr<Completion>> started;
  try {
    handover.hand_over(Route::cpu,
                       [&](auto submissions) { started.push_back(cpu::start_group(submissions)); });
    handover.hand_over(Route::cpu_across_hosts, [&](auto submissions) {
      if (thread_is_free) return multihost::run_group(submissions);
      started.push_back(multihost::start_group(submissions));
    });
    handover.hand_over(Route::gpu_across_hosts, multihost::run_group);
    if (waiting == Waiting::no) return Request{all_of(started)};
    for (const auto& part : started) part->wait_until(Clock::time_point::max());
  } catch (...) {
    if (!started.empty()) handover.stop_all(std::current_exception());
    throw;
  }
  return {};
}

Request run_on_one_host(Handover& handover, Waiting waiting) {
  Request request;
  handover.hand_over(Route::gpu, gpu::run_group);
  handover.hand_over(Route::cpu, [&](std::span<const Submission> submissions) {
    if (waiting == Waiting::yes) return cpu::run_group(submissions);
    request = Request{cpu::start_group(submissions)};
  });
  return request;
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

Request run_calls(std::span<QueuedCall> calls, Waiting waiting) try {
  if (waiting == Waiting::yes && try_few_on_one_cpu_rank(calls)) return {};
  Handover handover(calls);
  const bool spans_hosts = std::ranges::any_of(
      calls, [](const QueuedCall& queued) { return queued.state->spans_hosts(); });
  return run_and_count(calls, waiting, [&] {
    return spans_hosts ? run_across_hosts(calls, handover, waiting)
                       : run_on_one_host(handover, waiting);
  });
} catch (...) {
  for (const auto& [state, call] : calls) state->discard_output(call);
  throw;
}

}  // namespace allfold::comm
