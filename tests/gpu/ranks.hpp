// Starting ranks on the first GPU, and giving them data.
#pragma once

#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "allfold/allfold.hpp"
#include "simulator/scenario.hpp"

#define EXPECT_CUDA(call) EXPECT_STREQ(cudaGetErrorName(call), "cudaSuccess")

namespace allfold::testing {

inline constexpr std::size_t kib = 1024;
inline constexpr std::size_t mib = kib * kib;

class GpuTest : public ::testing::Test {
 protected:
  void SetUp() override {
    if (gpu_count() == 0) GTEST_SKIP() << "no GPU";
  }
};

/// The first GPU, and a timeout that ends a hang.
Options gpu_options(Choice forced = {});

/// With no processes, the ranks are threads of this one.
struct Crowd {
  int processes = 0;
  int threads = 1;
  /// A process that is to end by SIGKILL.
  std::optional<int> victim{};
  /// Whether rank r is on GPU r, and not on the first.
  bool own_gpus = false;

  [[nodiscard]] int ranks() const { return std::max(processes, 1) * threads; }
};

/// Runs `body` on every rank. Each process runs the current test afresh up to this call, so a test
/// that uses processes makes only one. Whether they are under MPS is up to the environment.
void on_ranks(const Crowd& crowd, const std::function<void(Communicator&)>& body);

/// Replaces this process with one that runs the current test alone.
[[noreturn]] void exec_current_test();

/// Sets a variable for a while.
class Variable {
 public:
  Variable(const char* name, const char* value) : name_(name) { setenv(name, value, 1); }
  Variable(const Variable&) = delete;
  Variable& operator=(const Variable&) = delete;
  ~Variable() { unsetenv(name_); }

 private:
  const char* name_;
};

class OwnStream {
 public:
  OwnStream() { EXPECT_CUDA(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking)); }
  OwnStream(const OwnStream&) = delete;
  OwnStream& operator=(const OwnStream&) = delete;
  ~OwnStream() { cudaStreamDestroy(stream_); }

  [[nodiscard]] cudaStream_t get() const { return stream_; }

 private:
  cudaStream_t stream_ = nullptr;
};

class Graph {
 public:
  Graph(cudaStream_t stream, const std::function<void()>& calls);
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph() { cudaGraphExecDestroy(graph_); }

  [[nodiscard]] std::size_t nodes() const { return nodes_; }
  void launch() const { EXPECT_CUDA(cudaGraphLaunch(graph_, stream_)); }

 private:
  cudaStream_t stream_;
  cudaGraphExec_t graph_ = nullptr;
  std::size_t nodes_ = 0;
};

/// Memory from `cudaMalloc` that starts as a copy of `values`.
template <class T>
class OnDevice {
 public:
  OnDevice(const std::vector<T>& values, cudaStream_t stream, int gpu = 0)
      : memory_(allocate_array<T>(values.size(), Device::cuda(gpu))),
        count_(values.size()),
        stream_(stream) {
    write(values);
  }

  void write(const std::vector<T>& values) const {
    copy(data(), values.data(), count_ * sizeof(T), stream_);
  }

  [[nodiscard]] T* data() const { return memory_.get(); }
  [[nodiscard]] std::size_t size() const { return count_; }
  /// After the work on the stream.
  [[nodiscard]] std::vector<T> read() const {
    std::vector<T> values(count_);
    copy(values.data(), data(), count_ * sizeof(T), stream_);
    return values;
  }

 private:
  Allocation<T> memory_;
  std::size_t count_;
  cudaStream_t stream_;
};

/// Makes a part's call through the public API, on a copy of its memory at `base`.
void make_call(Communicator& comm, const Part& part, std::byte* base, cudaStream_t stream);

/// The same ranks on the CPU, where they can meet whatever their streams do. Collective.
Communicator on_host(Communicator& comm);

/// Runs `calls` and waits for them, which must end in an error of this kind.
void expect_failure(Communicator& comm, ErrorKind kind, const std::vector<int>& ranks,
                    const std::string& words, const std::function<void()>& calls);

/// On the current GPU.
std::size_t free_bytes();

/// Sums each rank's number plus one, and checks the result.
void expect_working(Communicator& comm, std::size_t count = 1000);

}  // namespace allfold::testing
