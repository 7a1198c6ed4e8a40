// The ranks of a communicator that share a process and a GPU. Their kernels must not wait for each
// other: a shared stream, `cudaFree` or the first launch of any kernel would hold one back for
// ever. So they meet on the host, and one of them launches for all.
#pragma once

#include <atomic>
#include <cstddef>
#include <deque>
#include <map>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include "gpu/launch/launcher.hpp"
#include "gpu/launch/order.hpp"

namespace allfold::gpu {

/// A call that waits for its partners. It must stay where it is until it is `done` or withdrawn.
struct alignas(64) Seat {
  Order order{};
  Seat* next = nullptr;
  /// Whether its thread has the lowest rank among those it meets, and so should launch. The driver
  /// is a fifth faster when the same thread always calls it.
  bool leads = false;
  bool is_launched = false;
  std::atomic<bool> done{false};
};

class Crew {
 public:
  /// `ranks` ascend, and are among `size`.
  Crew(const Gpu& gpu, const std::vector<int>& ranks, int size, std::byte* upload);

  /// Whether a call, outside a graph, has partners in the crew.
  [[nodiscard]] bool meets(const Call& call) const;
  [[nodiscard]] bool has_every_rank() const { return std::ssize(ranks_) == size_; }
  /// Takes the crew's launches until a member makes a capture. Then each has its own take them.
  [[nodiscard]] Sequence& sequence() { return sequence_; }

  /// Takes one thread's seats, in issue order.
  void arrive(std::span<Seat> seats);
  /// Waits until the seat is done, and may launch for others meanwhile. Throws if the communicator
  /// fails first; a failed launch fails it.
  void wait(const Seat& seat, bool is_only_call);
  /// Gives up seats that have arrived. No other thread touches them afterwards.
  void withdraw(std::span<const Seat> seats);

 private:
  using Line = std::deque<Seat*>;
  struct Transfers {
    Line sends, receives;
  };

  void serve(bool overdue);
  bool awaits(const Seat& seat, int rank);
  // These need the lock.
  Line& line_of(const Order& order);
  void match_arrivals();
  [[nodiscard]] bool all_are_matched() const;
  void launch(std::span<Seat* const> seats);

  const std::vector<int> ranks_;
  const int size_;
  /// Seats that are not yet in line. Threads arrive together, so they take no lock.
  alignas(64) std::atomic<Seat*> arrivals_{nullptr};
  std::atomic<bool> any_matched_{false};

  alignas(64) std::mutex mutex_;
  std::map<int, Line> collectives_;
  /// By sender and receiver.
  std::map<std::pair<int, int>, Transfers> transfers_;
  std::size_t in_line_ = 0;
  /// Seats that have their partners: collectives by rank, and each send before its receive.
  std::vector<Seat*> matched_;
  Clock::time_point launched_at_;
  Sequence sequence_;
};

}  // namespace allfold::gpu
