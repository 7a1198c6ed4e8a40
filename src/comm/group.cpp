// Opening, filling and closing a thread's groups.
#include "comm/group.hpp"

#include <pthread.h>

#include <climits>
#include <vector>

#include "comm/memory.hpp"
#include "comm/state.hpp"

namespace allfold {
namespace comm {
namespace {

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

/// Not a `thread_local` object, which `exit` would destroy before the handlers that may still use
/// it.
GroupQueue& own_queue() {
  thread_local constinit GroupQueue* queue = nullptr;
  if (queue != nullptr) [[likely]] {
    return *queue;
  }
  static const pthread_key_t key = [] {
    pthread_key_t made = PTHREAD_KEYS_MAX;
    pthread_key_create(&made, [](void*) { delete std::exchange(queue, nullptr); });
    return made;
  }();
  queue = new GroupQueue;
  pthread_setspecific(key, queue);
  return *queue;
}

GroupQueue::GroupStart close_group(GroupQueue& queue) {
  const GroupQueue::GroupStart start = queue.starts.back();
  queue.starts.pop_back();
  --open_groups;
  return start;
}

/// The room for more calls than this goes back when their group ends.
constexpr std::size_t most_kept_calls = 1 << 16;

/// Some of the calls may have been numbered, or have run, so their communicators cannot go on.
Request run_or_fail(std::span<QueuedCall> calls, Waiting waiting) {
  try {
    return run_calls(calls, waiting);
  } catch (const std::bad_alloc&) {
    for (const QueuedCall& queued : calls) {
      if (queued.state.use_count() == 0) continue;
      const CommunicatorState::CallLock call_lock(*queued.state);
      queued.state->fail(std::current_exception());
    }
    throw;
  }
}

Request end_group(Waiting waiting) {
  if (!in_group()) throw UsageError("group_end: this thread has no group open");
  GroupQueue& queue = own_queue();
  close_group(queue);
  if (in_group()) return {};
  // An interrupt check may run code that opens a group of its own on this thread.
  auto calls = std::exchange(queue.calls, {});
  if (!queue.set_ups.empty()) {
    auto set_ups = std::exchange(queue.set_ups, {});
    run_set_ups(set_ups);
  }
  Request request = run_or_fail(calls, waiting);
  calls.clear();
  if (queue.calls.capacity() == 0 && calls.capacity() <= most_kept_calls)
    queue.calls = std::move(calls);
  return request;
}

}  // namespace

void queue_call(CommunicatorState& state, Call&& call) {
  std::vector<QueuedCall>& calls = own_queue().calls;
  const bool is_held = !calls.empty() && calls.back().state.get() == &state;
  calls.emplace_back(
      is_held ? std::shared_ptr<CommunicatorState>{std::shared_ptr<CommunicatorState>{}, &state}
              : state.shared_from_this(),
      std::move(call));
}

void submit_set_up(QueuedSetUp set_up) {
  or_resource_error([&] {
    if (in_group()) return own_queue().set_ups.push_back(std::move(set_up));
    run_set_ups({&set_up, 1});
  });
}

}  // namespace comm

void group_start() {
  comm::or_resource_error([] {
    comm::GroupQueue& queue = comm::own_queue();
    queue.starts.push_back({queue.calls.size(), queue.set_ups.size()});
  });
  ++comm::open_groups;
}

void group_end() {
  comm::or_resource_error([] { comm::end_group(comm::Waiting::yes); });
}

Request group_end_async() {
  if (comm::open_groups > 1) {
    group_discard();
    throw UsageError(
        "a non-blocking call cannot be made inside a group; make the whole group non-blocking");
  }
  return comm::or_resource_error([] { return comm::end_group(comm::Waiting::no); });
}

void group_discard() noexcept {
  if (!comm::in_group()) return;
  comm::GroupQueue& queue = comm::own_queue();
  const auto [calls, set_ups] = comm::close_group(queue);
  while (queue.calls.size() > calls) queue.calls.pop_back();
  if (calls == 0 && queue.calls.capacity() > comm::most_kept_calls)
    queue.calls = std::vector<comm::QueuedCall>{};
  for (; queue.set_ups.size() > set_ups; queue.set_ups.pop_back()) {
    if (queue.set_ups.back().makes_communicator()) queue.set_ups.back().state->abandon();
  }
}

int group_depth() { return comm::open_groups; }

}  // namespace allfold
