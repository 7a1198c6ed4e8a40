// Puts kernels on a stream so that they are ordered on several, and after earlier launches.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <type_traits>
#include <vector>

#include "cuda/driver.hpp"
#include "cuda/kernels.hpp"

namespace allfold::cuda {

/// Loads the kernels on the current GPU. Left to the first launch, that could wait for ever behind
/// a kernel that is itself waiting for that launch.
void load_kernels();
/// Whether they may start there before the kernel ahead in their stream has ended.
bool can_start_early();

/// Which graph capture a stream is part of; 0 for none.
std::uint64_t capture_of(cudaStream_t stream);

class Event {
 public:
  Event();
  [[nodiscard]] cudaEvent_t get() const { return event_.get(); }

 private:
  /// The runtime's own function would make a context current.
  std::unique_ptr<std::remove_pointer_t<cudaEvent_t>, decltype(&cuEventDestroy)> event_;
};

/// Launches that use the same protocol state, and so must run one at a time, whatever their
/// streams.
class Sequence {
 public:
  static constexpr std::size_t upload_bytes = 256 * Upload::capacity;

  /// `upload` is device memory for payloads that do not fit in a launch.
  explicit Sequence(std::byte* upload);
  Sequence(const Sequence&) = delete;
  Sequence& operator=(const Sequence&) = delete;
  ~Sequence();

  /// Whether no sequence in this process has a launch unfinished, or may have one in a graph.
  /// Nothing tells when a graph is gone: a user object would, but it makes each launch hold a
  /// second hardware queue, behind which another rank's graph can wait for ever.
  static bool all_at_rest();

  /// Whether all launches so far have finished, apart from those in graphs. Any thread.
  [[nodiscard]] bool idle() const;
  /// The same, but it never throws: after CUDA has failed, nothing runs.
  [[nodiscard]] bool has_finished() const;
  [[nodiscard]] bool ever_captured() const { return capture_ != 0; }

 private:
  friend class Launcher;

  [[nodiscard]] cudaEvent_t last(std::uint64_t capture) const {
    return capture != 0 ? last_captured_.get() : last_.get();
  }

  std::byte* upload_;
  Event joint_, last_, last_captured_;
  /// Where the last two were recorded. A stream is known by its id, since handles are reused.
  std::optional<std::uint64_t> stream_;
  std::atomic<std::uint64_t> capture_ = 0;
};

/// Works on the current GPU. The streams are distinct, and all in `capture` or in none. With
/// `starts_early`, a kernel starts while the one ahead of it ends, which hides much of a launch's
/// time.
class Launcher {
 public:
  /// Makes the first stream wait for the others, and for the sequences.
  Launcher(bool starts_early, std::vector<cudaStream_t> streams, std::uint64_t capture,
           std::vector<Sequence*> sequences);

  [[nodiscard]] bool is_captured() const { return capture_ != 0; }

  /// Launches a kernel that takes a payload and then `arguments`.
  template <class... Arguments>
  void launch(const void* kernel, dim3 blocks, std::span<const std::byte> work,
              Arguments... arguments) {
    Payload payload;
    pack(work, payload);
    void* list[] = {&payload, &arguments...};
    launch(kernel, blocks, block_threads, list);
  }

  void launch_express(algorithms::Task task);
  void launch_lent(algorithms::LentTask lent);

  /// Holds the stream, with no kernel running, until `word` is 1.
  void wait_at(const std::uint64_t& word);

  /// Makes the other streams, and the sequences' next launches, wait for these.
  void finish();

 private:
  void pack(std::span<const std::byte> work, Payload& payload);
  void launch(const void* kernel, dim3 blocks, unsigned threads, void** arguments);
  [[nodiscard]] cudaStream_t stream() const { return streams_.front(); }

  bool starts_early_;
  std::vector<cudaStream_t> streams_;
  std::uint64_t capture_;
  unsigned long long stream_id_ = 0;
  std::vector<Sequence*> sequences_;
};

}  // namespace allfold::cuda
