#include "cpu/executor.hpp"

#include <algorithm>
#include <array>

#include "core/failure.hpp"

namespace allfold::cpu {
namespace {

constexpr std::size_t most_started_together = 4;

bool is_receive(const Call* call) { return call->kind == CallKind::recv; }

void run_to_end(ActiveCall active) {
  ActiveCall* const calls = &active;
  while (!active.coroutine.finished()) {
    Waiter{}.wait({&calls, 1});
    active.resume();
  }
}

CallCoroutine await_condition(CpuEngine& /*engine*/, const Condition& condition) {
  co_await condition;
}

/// The calls that `try_run` has left, in the order in which they start.
void run_coroutines(CpuEngine& engine, std::span<const Call* const> calls, Receiving receiving) {
  std::array<ActiveCall, most_started_together> started;
  std::array<ActiveCall*, most_started_together> blocked{};
  std::size_t count = 0;
  for (const Call* call : calls) {
    ActiveCall& active = started[count] = {&engine, call, engine.start(*call, receiving)};
    if (!active.coroutine.finished()) blocked[count++] = &active;
  }
  for (Waiter waiter; count > 0;) {
    waiter.wait({blocked.data(), count});
    const auto resume_to_end = [](ActiveCall* active) {
      if (active->coroutine.condition().met()) active->resume();
      return active->coroutine.finished();
    };
    count =
        std::remove_if(blocked.begin(), blocked.begin() + count, resume_to_end) - blocked.begin();
    if (count > 0) waiter.inspect_if_due({blocked.data(), count});
  }
}

}  // namespace

void wait_until(CpuEngine& engine, const Call& call, const Condition& condition) {
  run_to_end({&engine, &call, await_condition(engine, condition)});
}

void run_alone(CpuEngine& engine, const Call& call) {
  try {
    if (!engine.try_run(call)) run_to_end({&engine, &call, engine.start(call)});
  } catch (...) {
    engine.give_up(std::current_exception());
    throw;
  }
}

bool can_start_together(std::span<const Submission> calls) {
  if (calls.size() > most_started_together) return false;
  for (std::size_t i = 1; i < calls.size(); ++i) {
    if (calls[i].backend != calls[0].backend) return false;
    const int key = calls[i].call->queue_key();
    for (const Submission& earlier : calls.first(i)) {
      if (earlier.call->queue_key() == key) return false;
    }
  }
  return true;
}

void run_together(CpuEngine& engine, std::span<const Submission> calls) {
  try {
    std::array<const Call*, most_started_together> left{};
    std::size_t count = 0;
    for (const auto& [backend, call] : calls) {
      if (!is_receive(call) && !(call->kind == CallKind::send && engine.try_run(*call)))
        left[count++] = call;
    }
    // Receives come last: polling a cell before it is written would make the write slow.
    const std::size_t others = count;
    for (const auto& [backend, call] : calls) {
      if (is_receive(call)) left[count++] = call;
    }
    if (count == 0 || (count == 1 && left[0]->kind != CallKind::send && engine.try_run(*left[0])))
      return;
    run_coroutines(engine, {left.data(), count}, count > others ? Receiving::yes : Receiving::no);
  } catch (...) {
    engine.give_up(std::current_exception());
    throw;
  }
}

void Executor::add(CpuEngine& engine, const Call& call, OnEnd on_end) {
  const int key = call.queue_key();
  auto queue = std::ranges::find_if(queues_, [&](const CallQueue& known) {
    return known.active.engine == &engine && known.key == key;
  });
  if (queue == queues_.end()) {
    queues_.push_back({key, {&engine}, std::pmr::list<WaitingCall>{queues_.get_allocator()}});
    queue = queues_.end() - 1;
  }
  receives_ |= is_receive(&call);
  queue->entries.push_back({&call, std::move(on_end)});
}

bool Executor::advance(CallQueue& queue) const {
  ActiveCall& active = queue.active;
  bool moved = false;
  while (!queue.entries.empty()) {
    if (!active.coroutine.started()) {
      active.call = queue.entries.front().call;
      const auto otherwise = has_new_calls_ != nullptr ? Receiving::perhaps : Receiving::no;
      active.coroutine = active.engine->start(*active.call, receives_ ? Receiving::yes : otherwise);
    } else if (!moved && active.coroutine.condition().met()) {
      active.resume();
    } else {
      break;
    }
    moved = true;
    if (!active.coroutine.finished()) break;
    active.coroutine = {};
    if (const OnEnd& on_end = queue.entries.front().on_end) on_end(nullptr);
    queue.entries.pop_front();
  }
  return moved;
}

void Executor::run() {
  const CpuEngine* running = nullptr;
  try {
    do {
      bool moved = false;
      for (CallQueue& queue : queues_) {
        running = queue.active.engine;
        moved |= advance(queue);
      }
      running = nullptr;
      std::erase_if(queues_, [](const CallQueue& queue) { return queue.entries.empty(); });
      receives_ &= !idle();
      if (idle()) return;
      blocked_.clear();
      for (CallQueue& queue : queues_) blocked_.push_back(&queue.active);
      waiter_.inspect_if_due(blocked_);
      if (!moved) waiter_.wait(blocked_);
    } while (has_new_calls_ == nullptr || !has_new_calls_->load());
  } catch (...) {
    cut_short(std::current_exception(), running);
    throw;
  }
}

void Executor::cut_short(const std::exception_ptr& thrown, const CpuEngine* culprit) {
  if (culprit != nullptr) culprit->give_up(thrown);
  for (CallQueue& queue : queues_) {
    ActiveCall& active = queue.active;
    active.coroutine = {};
    if (!queue.entries.empty())
      active.engine->give_up(in_group_with(thrown, active.engine->communicator_rank));
  }
  // The last of these hands the engine back to its caller's thread.
  for (const CallQueue& queue : queues_) {
    for (const WaitingCall& entry : queue.entries) {
      if (entry.on_end) entry.on_end(thrown);
    }
  }
  queues_.clear();
}

}  // namespace allfold::cpu
