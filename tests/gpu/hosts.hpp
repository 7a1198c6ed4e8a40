// Ranks on the GPUs of make-believe hosts: they have host ids, and UCX runs over loopback. The
// suite runs on a real GPU (real_hosts.cpp) and on the fake runtime (fake_cuda/fake_hosts.cpp).
#pragma once

#include <ostream>

#include "gpu/ranks.hpp"
#include "support/ranks.hpp"

namespace allfold::testing {

/// Every process finds its GPU as cuda:0. Whether a real one is under MPS is up to the environment.
enum class GpuSharing : std::uint8_t { own_gpus, one_gpu, one_gpu_under_mps };
std::ostream& operator<<(std::ostream& out, GpuSharing sharing);

struct Cluster {
  /// For each rank, a letter that names its host.
  std::string layout;
  /// How many consecutive ranks share a process.
  int threads = 1;
  /// The processes that are to end in `die`.
  std::vector<int> victims{};
  /// Whether the ranks have a network namespace to themselves, for `cut_network`.
  bool has_own_network = false;
  /// For each rank on a fake GPU.
  int multiprocessors = 4;

  [[nodiscard]] int ranks() const { return static_cast<int>(layout.size()); }
  [[nodiscard]] int processes() const { return ranks() / threads; }
};

class GpusAcrossHosts : public ::testing::TestWithParam<GpuSharing> {
 protected:
  void SetUp() override {
    if (!has_gpu()) GTEST_SKIP() << "no GPU";
  }

  /// Runs `body` on every rank. On a real GPU, each process runs the test afresh up to this call.
  void on_hosts(const Cluster& cluster, const test::RankBody& body);

 public:
  /// For a rank.
  static bool is_time_sliced() {
    return GetParam() == GpuSharing::one_gpu && !gpu_info(0).under_mps;
  }

 private:
  // The real GPU and the fake define these two.
  static bool has_gpu();
  /// In a process that has just been forked: calls `run`, or has the test come to the same
  /// `on_hosts` again in a process that can use CUDA.
  static void enter_process(const Cluster& cluster, int process, const std::function<void()>& run);

  test::ScopedVariable interface_{"ALLFOLD_INTERFACE", "lo"};
  int clusters_ = 0;
};

/// The same ranks, which may all be on one host.
class FusedCalls : public GpusAcrossHosts {};
class PartsCalls : public GpusAcrossHosts {};
class ObservedCalls : public GpusAcrossHosts {};

// The rest is for the ranks of `on_hosts`.

/// Waits for all ranks that have not ended, with no help from the library.
void meet();
/// Kills this process.
void die();
/// Takes the loopback interface of the ranks' own network namespace down.
void cut_network();

/// A communicator of the same ranks.
Communicator twin_of(Communicator& comm, Choice forced = {});

/// Makes some calls, or launches a graph of them. All ranks meet in between.
class IssuedCalls {
 public:
  /// A call that throws a failure of its communicator leaves that to be found later.
  IssuedCalls(bool in_graph, cudaStream_t stream, const std::function<void()>& calls);

 private:
  std::optional<Graph> graph_;
};

/// Waits for the communicator's calls, which must fail in this way, and returns the error.
Error await_failure(Communicator& comm, ErrorKind kind, const std::vector<std::string>& words);

/// Buffers for in-place sums, which a test can tell from each other and from a failed call's.
class InPlaceSums {
 public:
  enum class Content : std::uint8_t { sum, all_ones, other };

  InPlaceSums(const Communicator& comm, std::size_t count, int buffers, cudaStream_t stream);

  void call(Communicator& comm, int buffer = 0) const;
  /// After the work on the stream.
  [[nodiscard]] Content content(int buffer = 0) const;
  void reset() const;

 private:
  [[nodiscard]] std::vector<int> values(int weight) const;

  int rank_, ranks_;
  std::size_t count_;
  int buffers_;
  cudaStream_t stream_;
  OnDevice<int> memory_;
};

}  // namespace allfold::testing
