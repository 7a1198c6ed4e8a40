// Runs ranks on a fake machine. They are in forked processes, since a process cannot restart CUDA.
#pragma once

#include <deque>
#include <ostream>

#include "fake_cuda/fake.hpp"
#include "gpu/ranks.hpp"
#include "support/ranks.hpp"

namespace allfold::fake {

/// Runs `body(process)` in each of `count` processes, which must then hold nothing of CUDA's.
/// The first must exit with `exit_code`; the others are killed if that is not 0. Returns what they
/// printed on standard error.
std::string in_processes(const Machine& machine, int count, const std::function<void(int)>& body,
                         int exit_code = 0);

/// Who drives the GPUs.
enum class Drivers : std::uint8_t { threads, one_thread, processes };
std::string name(Drivers drivers);

/// Makes a GPU current, and leaves the thread with no context. So the library has to choose its
/// own in every call, and the next of these checks that it has left none behind.
class CurrentGpu {
 public:
  explicit CurrentGpu(int ordinal);
  CurrentGpu(const CurrentGpu&) = delete;
  CurrentGpu& operator=(const CurrentGpu&) = delete;
  ~CurrentGpu();
};

struct LocalRank {
  explicit LocalRank(Communicator joined);

  [[nodiscard]] cudaStream_t stream() const { return own_stream->get(); }
  [[nodiscard]] int gpu() const { return comm.device().index(); }

  std::optional<testing::OwnStream> own_stream;
  Communicator comm;
};

/// The ranks that one thread drives.
using LocalRanks = std::deque<LocalRank>;

/// Calls `visit` for each rank and its index, in a group if there are several.
void together(LocalRanks& ranks, const std::function<void(LocalRank&, int)>& visit);

/// The timeout turns a hang into a failure.
Options options_on(int ordinal, Options options = {});

/// Runs `body` on every thread that drives a rank, with rank r on `gpus[r]`. Returns the log.
std::string on_gpus(const Machine& machine, const std::vector<int>& gpus, Drivers drivers,
                    const std::function<void(LocalRanks&)>& body, const Options& options = {});

/// A buffer on each rank, for sums of floats that are checked.
class Sums {
 public:
  /// Peers can map memory from Allfold's allocator, and cannot map that from `cudaMalloc`.
  enum class Source : std::uint8_t { cuda_malloc, allocate, allocate_exportable };

  Sums(LocalRanks& ranks, std::size_t count, Source source = Source::cuda_malloc);

  [[nodiscard]] const std::shared_ptr<float>& memory(int index) const { return memory_[index]; }
  /// Sums each rank's first half into its second.
  void call(LocalRank& rank, int index) const;
  void call() const;
  /// Waits for the calls, checks their results and clears them.
  void check() const;
  /// Both of those. Returns the first rank's choice.
  [[nodiscard]] Choice run() const;

 private:
  LocalRanks& ranks_;
  std::size_t count_;
  std::vector<std::shared_ptr<float>> memory_;
};

}  // namespace allfold::fake
