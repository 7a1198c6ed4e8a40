// A launch group is the ranks of a communicator that share a process and a GPU. Their kernels must
// not wait for each other: a shared stream, `cudaFree` or the first launch of any kernel would hold
// one back for ever. So they meet on the host, and one of them launches for all.
#pragma once

#include <atomic>
#include <cstddef>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include "gpu/launch/launcher.hpp"
#include "gpu/launch/request.hpp"

namespace allfold::gpu {

/// A call that waits for its partners. It must stay where it is until it is `done` or withdrawn.
struct alignas(64) WaitingRequest {
  LaunchRequest request{};
  WaitingRequest* next = nullptr;
  /// Whether its thread has the lowest rank among its partners, and so should launch. The driver
  /// is a fifth faster when the same thread always calls it.
  bool leads = false;
  bool is_launched = false;
  std::atomic<bool> done{false};
};

class LaunchGroup {
 public:
  /// `ranks` ascend. They `are_all` if the communicator has no other rank, and only one host.
  LaunchGroup(const GpuDevice& gpu, const std::vector<int>& ranks, bool are_all,
              std::shared_ptr<std::byte> upload);

  /// Whether a call, outside a graph, has partners in the launch group.
  [[nodiscard]] bool has_partners(const Call& call) const;
  [[nodiscard]] bool has_every_rank() const { return has_every_rank_; }
  /// Orders the group's launches until a member captures a graph. From then on, each member's own
  /// sequence does.
  [[nodiscard]] Sequence& sequence() { return sequence_; }

  /// Takes one thread's requests, in issue order.
  void arrive(std::span<WaitingRequest> waiters);
  /// Waits until the request is done, and may launch for others meanwhile. Throws if the
  /// communicator fails first; a failed launch fails it.
  void wait(const WaitingRequest& waiter, bool is_only_call);
  /// Gives up requests that have arrived. No other thread touches them afterwards.
  void withdraw(std::span<const WaitingRequest> waiters);

 private:
  using WaitList = std::deque<WaitingRequest*>;
  struct Transfers {
    WaitList sends, receives;
  };

  /// Launches the requests that have all their partners. Unless they are `overdue`, it may leave
  /// them for a moment, so that more can share the launch.
  void launch_matched(bool overdue);
  /// Whether the request still lacks its partner on `rank`.
  bool awaits(const WaitingRequest& waiter, int rank);
  // These need the lock.
  WaitList& list_of(const LaunchRequest& request);
  void match_arrivals();
  [[nodiscard]] bool all_are_matched() const;
  void launch(std::span<WaitingRequest* const> waiters);

  const std::vector<int> ranks_;
  const bool has_every_rank_;
  const std::shared_ptr<std::byte> upload_;
  /// Requests that are not yet in a wait list. Threads arrive together, so they take no lock.
  alignas(64) std::atomic<WaitingRequest*> arrivals_{nullptr};
  std::atomic<bool> any_matched_{false};

  alignas(64) std::mutex mutex_;
  std::map<int, WaitList> collectives_;
  /// By sender and receiver.
  std::map<std::pair<int, int>, Transfers> transfers_;
  /// How many requests are in those lists.
  std::size_t listed_ = 0;
  /// Requests that have their partners: collectives by rank, and each send before its receive.
  std::vector<WaitingRequest*> matched_;
  Clock::time_point launched_at_;
  Sequence sequence_;
};

}  // namespace allfold::gpu
