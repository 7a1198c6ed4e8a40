// Running what a group has queued.
#include <algorithm>
#include <map>
#include <thread>
#include <vector>

#include "base/completion.hpp"
#include "base/failure.hpp"
#include "base/stack_memory.hpp"
#include "comm/group.hpp"
#include "comm/member.hpp"
#include "cuda/entry.hpp"
#include "host/entry.hpp"

namespace allfold::comm {
namespace {

/// Null if it worked. A member that joins no communicator ends here too.
std::exception_ptr run_set_up(const QueuedSetUp& set_up) {
  try {
    set_up.join();
    if (!set_up.member->seated()) set_up.member->abandon();
    return nullptr;
  } catch (...) {
    set_up.member->abandon(std::current_exception());
    return std::current_exception();
  }
}

void cancel_all(std::span<QueuedSetUp> set_ups) {
  for (const QueuedSetUp& set_up : set_ups) {
    if (!set_up.member->seated()) set_up.member->cancel();
  }
}

/// A group's calls on their way to the back ends, holding the turn of each member concerned.
class Handover {
 public:
  explicit Handover(std::span<QueuedCall> calls) : calls_(calls) {
    std::pmr::vector<Member*> members(&memory_);
    members.reserve(calls.size());
    for (const QueuedCall& queued : calls) members.push_back(queued.member.get());
    std::ranges::sort(members);
    members.erase(std::unique(members.begin(), members.end()), members.end());
    turns_.reserve(members.size());
    for (Member* member : members) {
      turns_.emplace_back(*member);
      member->session().throw_if_failed();
    }
  }

  /// Numbers the calls of one kind of hardware and passes them to `run`, if there are any.
  template <class Run>
  void hand_over(bool on_gpu, Run run) {
    std::pmr::vector<Submission> submissions(&memory_);
    for (const auto& [member, call] : calls_) {
      if (member->options().device->is_cuda() != on_gpu) continue;
      if (submissions.empty()) submissions.reserve(calls_.size());
      submissions.push_back({&member->backend(), call});
      submissions.back().call.number = member->session().record(call.signature);
    }
    if (submissions.empty()) return;
    try {
      run(std::span<const Submission>{submissions});
    } catch (...) {
      // The CPU back end knows which of its communicators were cut short, and has failed those.
      if (on_gpu) undo_or_fail_gpu_calls(std::current_exception());
      throw;
    }
  }

 private:
  void undo_or_fail_gpu_calls(const std::exception_ptr& thrown) const {
    for (auto queued = calls_.rbegin(); queued != calls_.rend(); ++queued) {
      const Member& member = *queued->member;
      if (member.options().device->is_cpu()) continue;
      if (is_refusal(thrown)) {
        member.session().retract(queued->call.signature);
      } else {
        member.session().fail(in_group_with(thrown, member.rank()));
        member.backend().notice_failure();
      }
    }
  }

  std::span<QueuedCall> calls_;
  StackMemory memory_;
  std::pmr::vector<Member::Turn> turns_{&memory_};
};

}  // namespace

void run_set_ups(std::span<QueuedSetUp> set_ups) {
  if (set_ups.empty()) return;
  if (set_ups.size() == 1) {
    if (const auto failure = run_set_up(set_ups[0])) std::rethrow_exception(failure);
    return;
  }
  std::map<const Member*, std::vector<const QueuedSetUp*>> chains;
  for (const QueuedSetUp& set_up : set_ups)
    chains[(set_up.parent ? set_up.parent : set_up.member).get()].push_back(&set_up);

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
    if (!set_up.member->seated()) set_up.member->abandon(failure);
  }
  std::rethrow_exception(failure);
}

Request run_calls(std::span<QueuedCall> calls, Waiting waiting) {
  Handover handover(calls);
  Request request;
  handover.hand_over(true, cuda::run_group);
  handover.hand_over(false, [&](std::span<const Submission> submissions) {
    if (waiting == Waiting::yes) return host::run_group(submissions);
    request = Request{host::start_group(submissions)};
  });
  return request;
}

}  // namespace allfold::comm
