#include "cpu/executor.hpp"

#include <algorithm>
#include <array>

#include "core/failure.hpp"

namespace allfold::cpu {
namespace {

int lane_key(const Call& call) {
  if (!is_point_to_point(call.kind)) return -1;
  return 2 * call.peer + (call.kind == CallKind::send ? 0 : 1);
}

constexpr std::size_t most_started_together = 4;

bool is_receive(const Call* call) { return call->kind == CallKind::recv; }

}  // namespace

void run_alone(Engine& engine, const Call& call) {
  try {
    Job job{&engine, &call, engine.start(call)};
    Job* const jobs = &job;
    while (!job.task.finished()) {
      Waiter{}.wait({&jobs, 1});
      job.resume();
    }
  } catch (...) {
    engine.give_up(as_seen_by_peers(std::current_exception(), engine.team.monitor().rank()));
    throw;
  }
}

bool can_start_together(std::span<const Submission> calls) {
  if (calls.size() > most_started_together) return false;
  for (std::size_t i = 0; i < calls.size(); ++i) {
    if (calls[i].backend != calls[0].backend) return false;
    const auto shares_lane = [&](const Submission& earlier) {
      return lane_key(*earlier.call) == lane_key(*calls[i].call);
    };
    if (std::ranges::any_of(calls.first(i), shares_lane)) return false;
  }
  return true;
}

void run_together(Engine& engine, std::span<const Submission> calls) {
  try {
    std::array<Job, most_started_together> jobs;
    std::array<Job*, most_started_together> blocked{};
    std::size_t count = 0;
    const auto receiving =
        std::ranges::any_of(calls, is_receive, &Submission::call) ? Receiving::yes : Receiving::no;
    // Receives come last: polling a cell before it is written would make the write slow.
    for (const bool receives : {false, true}) {
      for (const auto& [backend, call] : calls) {
        if (is_receive(call) != receives) continue;
        Job& job = jobs[count] = {&engine, call, engine.start(*call, receiving)};
        if (!job.task.finished()) blocked[count++] = &job;
      }
    }
    for (Waiter waiter; count > 0;) {
      waiter.wait({blocked.data(), count});
      const auto ends = [](Job* job) {
        if (job->task.condition().met()) job->resume();
        return job->task.finished();
      };
      count = std::remove_if(blocked.begin(), blocked.begin() + count, ends) - blocked.begin();
      if (count > 0) waiter.keep_watch({blocked.data(), count});
    }
  } catch (...) {
    engine.give_up(as_seen_by_peers(std::current_exception(), engine.team.monitor().rank()));
    throw;
  }
}

void Executor::add(Engine& engine, const Call& call, OnEnd on_end) {
  const int key = lane_key(call);
  auto lane = std::ranges::find_if(
      lanes_, [&](const Lane& known) { return known.job.engine == &engine && known.key == key; });
  if (lane == lanes_.end()) {
    lanes_.push_back({key, {&engine}, std::pmr::list<Entry>{lanes_.get_allocator()}});
    lane = lanes_.end() - 1;
  }
  receives_ |= is_receive(&call);
  lane->entries.push_back({&call, std::move(on_end)});
}

bool Executor::advance(Lane& lane) const {
  Job& job = lane.job;
  bool moved = false;
  while (!lane.entries.empty()) {
    if (!job.task.started()) {
      job.call = lane.entries.front().call;
      const auto otherwise = news_ != nullptr ? Receiving::perhaps : Receiving::no;
      job.task = job.engine->start(*job.call, receives_ ? Receiving::yes : otherwise);
    } else if (!moved && job.task.condition().met()) {
      job.resume();
    } else {
      break;
    }
    moved = true;
    if (!job.task.finished()) break;
    job.task = {};
    if (const OnEnd& on_end = lane.entries.front().on_end) on_end(nullptr);
    lane.entries.pop_front();
  }
  return moved;
}

void Executor::run() {
  const Engine* running = nullptr;
  try {
    do {
      bool moved = false;
      for (Lane& lane : lanes_) {
        running = lane.job.engine;
        moved |= advance(lane);
      }
      running = nullptr;
      std::erase_if(lanes_, [](const Lane& lane) { return lane.entries.empty(); });
      receives_ &= !idle();
      if (idle()) return;
      blocked_.clear();
      for (Lane& lane : lanes_) blocked_.push_back(&lane.job);
      waiter_.keep_watch(blocked_);
      if (!moved) waiter_.wait(blocked_);
    } while (news_ == nullptr || !news_->load());
  } catch (...) {
    cut_short(std::current_exception(), running);
    throw;
  }
}

void Executor::cut_short(const std::exception_ptr& thrown, const Engine* culprit) {
  if (culprit != nullptr) culprit->give_up(as_seen_by_peers(thrown, culprit->rank));
  for (Lane& lane : lanes_) {
    Job& job = lane.job;
    job.task = {};
    if (!lane.entries.empty())
      job.engine->give_up(in_group_with(thrown, job.engine->team.monitor().rank()));
  }
  // The last of these hands the engine back to its caller's thread.
  for (const Lane& lane : lanes_) {
    for (const Entry& entry : lane.entries) {
      if (entry.on_end) entry.on_end(thrown);
    }
  }
  lanes_.clear();
}

}  // namespace allfold::cpu
