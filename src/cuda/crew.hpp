// The ranks of a communicator that share a process and a GPU. Their kernels must not wait for each
// other: a shared stream, `cudaFree` or the first launch of any kernel would hold one back for
// ever. So they meet on the host, and the last to arrive launches for all.
#pragma once

#include <atomic>
#include <cstddef>
#include <deque>
#include <map>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include "cuda/launcher.hpp"
#include "cuda/order.hpp"

namespace allfold::cuda {

/// A call that waits for its partners. It must stay where it is until it is `done`.
struct Seat {
  Order order{};
  std::atomic<bool> done{false};
};

class Crew {
 public:
  Crew(const std::vector<int>& ranks, std::byte* upload);

  /// Whether a call, outside a graph, has partners in the crew.
  [[nodiscard]] bool meets(const Call& call) const;
  [[nodiscard]] const Sequence& sequence() const { return sequence_; }

  /// Takes seats in issue order, and launches all that they complete. A failed launch fails the
  /// communicator.
  void arrive(std::span<Seat> seats);
  /// Waits until the seat is done. Throws if the communicator fails first.
  void wait(const Seat& seat, bool is_only_call);
  /// Gives up a seat that has arrived. No other thread touches it afterwards.
  void withdraw(Seat& seat);

 private:
  using Line = std::deque<Seat*>;
  struct Transfers {
    Line sends, receives;
  };

  Line& line_of(const Order& order);
  void take_collectives(std::vector<Seat*>& taken);
  void take_pairs(std::vector<Seat*>& taken);
  void launch(std::span<Seat* const> taken);
  bool awaits(const Seat& seat, int rank);

  std::mutex mutex_;
  /// By rank; the keys never change.
  std::map<int, Line> collectives_;
  /// By sender and receiver.
  std::map<std::pair<int, int>, Transfers> transfers_;
  Sequence sequence_;
};

}  // namespace allfold::cuda
