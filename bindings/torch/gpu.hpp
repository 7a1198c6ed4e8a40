// A group's operations on CUDA tensors. It uses PyTorch's device-neutral streams and events, so
// building it needs no CUDA toolkit.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "work.hpp"

namespace allfold::pytorch {

struct GpuLink : Link {
  explicit GpuLink(c10::Stream stream) : stream(stream) {}

  /// For asynchronous operations.
  c10::Stream stream;
  /// Ends the text of its errors.
  std::string note;
  /// Whether the program has been given its failure.
  std::atomic<bool> has_raised{false};
};

using GpuLinks = std::vector<std::shared_ptr<GpuLink>>;

struct Message {
  at::Tensor tensor;
  int peer;
  bool outgoing;
};

/// Collectives share one communicator. Each pair of ranks that exchange messages has another, so
/// that they need no third rank, and wait behind no collective. Each is made on its first use.
class Gpu {
 public:
  /// A set-up ends if `host` fails, or loses a rank that the set-up needs.
  Gpu(const Seat& seat, const Communicator& host) : seat_(seat), host_(host) {}

  void connect(c10::Device device);
  /// Whether it has the communicator for collectives.
  [[nodiscard]] bool is_connected() const;
  /// Shrinks that of `old`, if it has one, so that a retry there is checked too.
  void take_over(Gpu& old, std::span<const int> exclude);
  /// Null, unless the operation is asynchronous.
  WorkPtr run(const Operation& operation, Calls calls);
  /// The messages progress together.
  WorkPtr exchange(std::span<const Message> messages);
  /// Waits for the current stream and for the collectives, if there is a GPU in use or `named`.
  void synchronize(std::optional<c10::Device> named);
  /// The program is done with the group, so a failed call holds its stream no longer.
  void release_streams() const;
  /// Those that exist.
  [[nodiscard]] GpuLinks links() const;

 private:
  static constexpr int everybody = -1;

  /// One for each of `peers`, which may hold `everybody`.
  GpuLinks links_to(c10::Device device, std::span<const int> peers);
  void set_up(c10::Device device, std::span<const int> peers);
  WorkPtr launch(const Operation& operation, const GpuLinks& links,
                 c10::function_ref<void(Staging&, Stream)> calls);

  const Seat& seat_;
  const Communicator& host_;
  /// Held through a set-up or a launch, which may block. Writers hold `mutex_` too.
  std::mutex turn_;
  mutable std::mutex mutex_;
  std::optional<c10::Device> device_;
  std::map<int, std::shared_ptr<GpuLink>> links_;
};

}  // namespace allfold::pytorch
