// A group's operations on CUDA tensors. It uses PyTorch's device-neutral streams and events, so
// building it needs no CUDA toolkit.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "bursts.hpp"
#include "tag_matcher.hpp"

namespace allfold::pytorch {

/// A communicator on a GPU, as a process group uses it.
struct GpuComm {
  explicit GpuComm(c10::Stream stream) : stream(stream) {}

  Communicator comm;
  /// For asynchronous operations.
  c10::Stream stream;
  /// Ends the text of its errors.
  std::string note;
  /// Whether the program has been given its failure.
  std::atomic<bool> has_raised{false};
  /// Whether `take_failure` has seen its failure.
  std::atomic<bool> is_failure_noted{false};
  std::atomic<Milliseconds> timeout{};
  /// The stream of its latest operation, and whether copies follow the call there.
  std::optional<c10::Stream> latest_stream;
  bool latest_copies_out = false;
  BurstFinder bursts;
  bool is_in_burst = false;
};

using GpuComms = std::vector<std::shared_ptr<GpuComm>>;

struct GpuMessage {
  at::Tensor tensor;
  int peer;
  bool outgoing;
};

/// Where `rank` is in the communicator of itself and `other`.
inline int place_in_pair(int rank, int other) { return rank > other ? 1 : 0; }

/// Collectives share one communicator. Each pair of ranks that exchange messages has another, so
/// that they need no third rank, and wait behind no collective. Each is made on its first use.
class GpuOperations {
 public:
  /// Ids travel as `messages`. A set-up ends if those fail, or lose a rank that it needs.
  GpuOperations(std::shared_ptr<TagMatcher> messages, Milliseconds timeout);

  /// Gives the calls of all groups a moment, and aborts them if that is not enough. Much that
  /// happens in an exit waits for the GPU.
  static void end_calls_for_exit();

  /// For its communicators, whenever they are made.
  void set_name(const std::string& name);
  void connect(c10::Device device);
  /// Whether it has the communicator for collectives.
  [[nodiscard]] bool is_connected() const { return for_collectives() != nullptr; }
  /// Shrinks that of `old`, if it has one, so that a retry there is checked too.
  void take_over(GpuOperations& old, std::span<const int> exclude);
  /// Null, unless the operation is asynchronous.
  WorkPtr run(const TorchOperation& operation, Prepare prepare);
  /// The messages progress together.
  WorkPtr exchange(std::span<const GpuMessage> messages);
  /// Waits for the current stream and for the collectives, if there is a GPU in use or `named`.
  void synchronize(std::optional<c10::Device> named);
  /// The program is done with the group, so a failed call holds its stream no longer.
  void release_streams() const;
  void set_timeout(Milliseconds timeout);
  void abort() const;
  void destroy() const;
  /// Null unless it `is_connected`.
  [[nodiscard]] std::shared_ptr<GpuComm> for_collectives() const;
  /// Those that exist.
  [[nodiscard]] GpuComms communicators() const;

 private:
  static constexpr int everybody = -1;

  /// The id of a communicator, which the first of its ranks makes and sends to the others.
  struct PendingId {
    at::Tensor bytes;
    /// Null on the rank that made it.
    MessagePtr receive;
  };

  // In gpu_set_up.cpp.
  /// One for each of `peers`, which may hold `everybody`.
  GpuComms communicators_to(c10::Device device, std::span<const int> peers);
  void start_exchange_of_id(int peer);
  void set_up(c10::Device device, std::span<const int> peers);
  /// It needs `mutex_`.
  void name_communicators() const;

  /// `prepare` gives what makes the calls on a stream.
  WorkPtr launch(const TorchOperation& operation, const GpuComms& comms,
                 c10::function_ref<std::function<void(Stream)>(Staging&)> prepare);

  const std::shared_ptr<TagMatcher> messages_;
  const int rank_;
  const int size_;
  std::atomic<Milliseconds> timeout_;
  /// Held through a set-up or a launch, which may block. Writers hold `mutex_` too.
  std::mutex launch_mutex_;
  mutable std::mutex mutex_;
  std::string name_;
  std::optional<c10::Device> device_;
  std::map<int, std::shared_ptr<GpuComm>> comms_;
  /// Of the set-ups that have not succeeded yet.
  std::map<int, PendingId> ids_;
};

}  // namespace allfold::pytorch
