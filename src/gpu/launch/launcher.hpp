// Puts kernels on a stream so that they are ordered on several, and after earlier launches.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "gpu/device/algorithms/norm_task.hpp"
#include "gpu/device/algorithms/parts_program.hpp"
#include "gpu/launch/kernels.hpp"
#include "gpu/launch/sequence.hpp"
#include "gpu/memory/payload_pool.hpp"
#include "gpu/runtime/driver.hpp"

namespace allfold::gpu {

/// Loads the kernels on the current GPU. Left to the first launch, that could wait for ever behind
/// a kernel that is itself waiting for that launch.
void load_kernels();
/// Whether the current GPU has programmatic dependent launch (PDL) for them.
bool supports_pdl();
/// For a kernel that needs no peer, and so none of a rank's sequences.
void launch_plainly(const void* kernel, unsigned blocks, unsigned threads, void** arguments,
                    cudaStream_t stream);

/// Works on the current GPU. The streams are distinct, and all in `capture` or in none. With
/// `uses_pdl`, a kernel starts while the one ahead of it ends, which hides much of a launch's time.
class Launcher {
 public:
  /// Makes the first stream wait for the others, and for the sequences.
  Launcher(bool uses_pdl, std::vector<cudaStream_t> streams, std::uint64_t capture,
           std::vector<Sequence*> sequences);

  [[nodiscard]] bool is_captured() const { return capture_ != 0; }

  /// CUDA queues about 1,000 launches and waits for a stream, and then blocks the thread. If the
  /// first of them waits for a peer, so does the thread. This many more should be made at most.
  [[nodiscard]] int room_in_queue() const { return most_entries - entries_; }
  /// The launches so far wait for no peer, so they will drain and need not count against the room.
  void discount_entries() { entries_ = 0; }

  /// Keeps `object` until the sequences know of the launches, or as long as the graph can run.
  void keep(std::shared_ptr<const void> object, bool in_graph);

  /// Launches a kernel that takes a payload and then `arguments`.
  template <class Packed = Payload, class... Arguments>
  void launch(const void* kernel, dim3 blocks, std::span<const std::byte> work,
              Arguments... arguments) {
    Packed payload;
    const std::shared_ptr<const PinnedPayload> pinned = pack(work, payload.bytes, payload.uploaded);
    void* list[] = {&payload, static_cast<void*>(&arguments)...};
    launch(kernel, blocks, block_threads, list);
    if (pinned && !is_captured()) pinned->read.record(stream());
  }

  /// Launches a kernel that takes one argument.
  template <class Argument>
  void launch_with(const void* kernel, unsigned blocks, unsigned threads, Argument argument) {
    void* list[] = {&argument};
    launch(kernel, blocks, threads, list);
  }

  void launch_ll(algorithms::GpuTask task);
  void launch_fixed_rank_ll(algorithms::GpuTask task);
  void launch_zero_copy(algorithms::ZeroCopyTask zero_copy);
  void launch_short_parts(algorithms::ShortParts fixed);
  void launch_parts(algorithms::LoneParts lone);
  void launch_rms_norm(algorithms::NormTask fused);

  /// Holds the stream, with no kernel running, until `word` is 1.
  void wait_at(const std::uint64_t& word);

  /// Makes the other streams, and the sequences' next launches, wait for these.
  void finish();

 private:
  static constexpr int most_entries = 256;

  /// Puts `work` in `room`, or else says where it is `uploaded`. Returns null unless that is in
  /// host memory.
  std::shared_ptr<const PinnedPayload> pack(std::span<const std::byte> work,
                                            std::span<std::byte> room, const std::byte*& uploaded);
  void launch(const void* kernel, dim3 blocks, unsigned threads, void** arguments);
  /// Launches a kernel whose one `argument` holds `task`, and which the next may know as `kind`.
  void launch_in_chain(const void* kernel, dim3 blocks, unsigned threads, void* argument,
                       algorithms::GpuTask& task, algorithms::Predecessor kind);
  [[nodiscard]] cudaStream_t stream() const { return streams_.front(); }

  bool uses_pdl_;
  /// PDL needs a kernel ahead of it, and not a wait.
  bool follows_wait_ = false;
  int entries_ = 0;
  std::vector<cudaStream_t> streams_;
  std::uint64_t capture_;
  unsigned long long stream_id_ = 0;
  std::vector<Sequence*> sequences_;
  std::vector<std::shared_ptr<const void>> kept_;
};

}  // namespace allfold::gpu
