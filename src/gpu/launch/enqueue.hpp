// Turns calls for one GPU, all in one graph capture or in none, into launches.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "gpu/launch/launcher.hpp"
#include "gpu/launch/order.hpp"

namespace allfold::gpu {

/// Its user needs `hold_launching`.
class Batch {
 public:
  /// `orders` are in each rank's issue order. `pairs` lists sends, each followed by the receive
  /// that it is known to match. Both must outlive it.
  Batch(std::span<const Order> orders, std::span<const Order> pairs,
        std::vector<Sequence*> sequences);

  /// Launches the next wave. Returns whether that was the last.
  bool launch_next();
  void launch_all() {
    while (!launch_next()) {
    }
  }

 private:
  using Wave = std::vector<Order>;

  [[nodiscard]] const Order& first() const { return orders_.empty() ? pairs_[0] : orders_[0]; }
  void plan_waves();
  void launch_all_but_last();

  std::span<const Order> orders_;
  std::span<const Order> pairs_;
  std::optional<Launcher> launcher_;
  std::vector<Wave> waves_;
  std::size_t next_ = 0;
  /// The waves before this one wait for no rank outside the batch.
  std::size_t first_open_ = 0;
};

/// The sequences of the ranks that make these calls.
std::vector<Sequence*> own_sequences(std::span<const Order> orders,
                                     std::span<const Order> pairs = {});

}  // namespace allfold::gpu
