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

[[gnu::cold]] GroupQueue* make_queue() {
  static const pthread_key_t key = [] {
    pthread_key_t made = PTHREAD_KEYS_MAX;
    pthread_key_create(&made, [](void*) { delete std::exchange(thread_queue, nullptr); });
    return made;
  }();
  thread_queue = new GroupQueue;
  pthread_setspecific(key, thread_queue);
  return thread_queue;
}

GroupQueue::GroupStart close_group(GroupQueue& queue) {
  const GroupQueue::GroupStart start = queue.starts.back();
  queue.starts.pop_back();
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

[[gnu::always_inline]] inline Request end_group(Waiting waiting) {
  GroupQueue* const open = open_group();
  if (open == nullptr) throw UsageError("group_end: this thread has no group open");
  GroupQueue& queue = *open;
  close_group(queue);
  if (!queue.starts.empty()) return {};
  // An interrupt check may run code that opens a group of its own on this thread.
  std::vector<QueuedCall> calls = std::move(queue.calls);
  if (!queue.set_ups.empty()) {
    auto set_ups = std::exchange(queue.set_ups, {});
    run_set_ups(set_ups);
  }
  Request request = run_or_fail(calls, waiting);
  calls.clear();
  if (queue.calls.capacity() == 0 && calls.capacity() <= most_kept_calls) queue.calls.swap(calls);
  return request;
}

}  // namespace

void submit_set_up(QueuedSetUp set_up) {
  or_resource_error([&] {
    if (GroupQueue* const queue = open_group()) return queue->set_ups.push_back(std::move(set_up));
    run_set_ups({&set_up, 1});
  });
}

}  // namespace comm

void group_start() {
  comm::or_resource_error([] {
    comm::GroupQueue* queue = comm::thread_queue;
    if (queue == nullptr) queue = comm::make_queue();
    queue->starts.push_back({queue->calls.size(), queue->set_ups.size()});
  });
}

void group_end() {
  comm::or_resource_error([] { comm::end_group(comm::Waiting::yes); });
}

Request group_end_async() {
  if (group_depth() > 1) {
    group_discard();
    throw UsageError(
        "a non-blocking call cannot be made inside a group; make the whole group non-blocking");
  }
  return comm::or_resource_error([] { return comm::end_group(comm::Waiting::no); });
}

void group_discard() noexcept {
  if (comm::open_group() == nullptr) return;
  comm::GroupQueue& queue = *comm::thread_queue;
  const auto [calls, set_ups] = comm::close_group(queue);
  while (queue.calls.size() > calls) queue.calls.pop_back();
  if (calls == 0 && queue.calls.capacity() > comm::most_kept_calls)
    queue.calls = std::vector<comm::QueuedCall>{};
  for (; queue.set_ups.size() > set_ups; queue.set_ups.pop_back()) {
    if (queue.set_ups.back().makes_communicator()) queue.set_ups.back().state->abandon();
  }
}

int group_depth() {
  const comm::GroupQueue* const queue = comm::thread_queue;
  return queue != nullptr ? static_cast<int>(queue->starts.size()) : 0;
}

}  // namespace allfold
