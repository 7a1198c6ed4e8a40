#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "bench/reference.hpp"
#include "bench/runtime.hpp"

namespace allfold::bench {
namespace {

constexpr unsigned block_threads = 256;
using Counter = unsigned long long;

void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string{call} + " failed: " + cudaGetErrorString(status));
}

/// Enough blocks to give each thread a few of `items`, and no more than fill a GPU.
unsigned blocks_for(std::size_t items) {
  return static_cast<unsigned>(std::clamp<std::size_t>(items / (4 * block_threads), 1, 1024));
}

/// Calls `visit(element, right value)` on this thread's share of row `blockIdx.y`.
template <class Word, class Visit>
__device__ void for_each_element(const Tiling& tiling, Visit visit) {
  auto* row = reinterpret_cast<Word*>(tiling.data + blockIdx.y * tiling.row_stride);
  const auto* pattern = reinterpret_cast<const Word*>(tiling.pattern);
  const unsigned first = blockIdx.x * block_threads + threadIdx.x;
  const unsigned step = gridDim.x * block_threads;
  auto phase = static_cast<unsigned>((tiling.phase + blockIdx.y + first) % period);
#pragma unroll 4
  for (std::size_t i = first; i < tiling.count; i += step) {
    visit(row[i], pattern[phase]);
    phase = (phase + step) % unsigned{period};
  }
}

template <class Word>
__global__ void fill_rows(Tiling tiling) {
  for_each_element<Word>(tiling, [](Word& element, Word right) { element = right; });
}

template <class Word>
__global__ void compare_rows(Tiling tiling, Counter* total) {
  Counter unequal = 0;
  for_each_element<Word>(tiling, [&](Word element, Word right) { unequal += element != right; });
  for (int lanes = warpSize / 2; lanes > 0; lanes /= 2) {
    unequal += __shfl_down_sync(~0U, unequal, lanes);
  }
  if (threadIdx.x % warpSize == 0 && unequal > 0) atomicAdd(total, unequal);
}

/// Copies `vectors` 16-byte words, then the rest of `bytes`.
__global__ void copy_bytes(std::byte* __restrict__ to, const std::byte* __restrict__ from,
                           std::size_t vectors, std::size_t bytes) {
  const unsigned first = blockIdx.x * block_threads + threadIdx.x;
  const unsigned step = gridDim.x * block_threads;
#pragma unroll 4
  for (std::size_t i = first; i < vectors; i += step) {
    reinterpret_cast<uint4*>(to)[i] = reinterpret_cast<const uint4*>(from)[i];
  }
  for (std::size_t i = vectors * sizeof(uint4) + first; i < bytes; i += step) to[i] = from[i];
}

__global__ void count_once(Counter* counter) { ++*counter; }

dim3 grid_for(const Tiling& tiling) {
  return {blocks_for(tiling.count), static_cast<unsigned>(tiling.rows)};
}

class GpuDeviceRuntime final : public DeviceRuntime {
 public:
  explicit GpuDeviceRuntime(int gpu) : gpu_(gpu) {
    check(cudaSetDevice(gpu), "cudaSetDevice");
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "cudaStreamCreate");
    counter_ = GpuDeviceRuntime::allocate(sizeof(Counter));
    // The first launch loads the kernel, which could wait for ever between two calls.
    GpuDeviceRuntime::compute();
    GpuDeviceRuntime::finish();
  }
  ~GpuDeviceRuntime() override { cudaStreamDestroy(stream_); }

  [[nodiscard]] Device device() const override { return Device::cuda(gpu_); }
  [[nodiscard]] Stream stream() const override { return stream_; }

  [[nodiscard]] std::size_t free_bytes() const override {
    std::size_t free = 0;
    std::size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
    return free;
  }

  Memory allocate(std::size_t bytes) override {
    void* data = nullptr;
    check(cudaMalloc(&data, bytes), "cudaMalloc");
    return {static_cast<std::byte*>(data), [](std::byte* memory) { cudaFree(memory); }};
  }

  void upload(std::byte* to, const std::byte* from, std::size_t bytes) override {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, stream_), "cudaMemcpyAsync");
    finish();
  }

  void copy(std::byte* to, const std::byte* from, std::size_t bytes) override {
    const auto both = reinterpret_cast<std::uintptr_t>(to) | reinterpret_cast<std::uintptr_t>(from);
    const std::size_t vectors = both % sizeof(uint4) == 0 ? bytes / sizeof(uint4) : 0;
    copy_bytes<<<blocks_for(vectors), block_threads, 0, stream_>>>(to, from, vectors, bytes);
    check(cudaGetLastError(), "a copy");
  }

  void fill(const Tiling& tiling) override {
    const auto kernel = with_word_of_size(tiling.element_size,
                                          [](auto word) { return &fill_rows<decltype(word)>; });
    kernel<<<grid_for(tiling), block_threads, 0, stream_>>>(tiling);
    check(cudaGetLastError(), "a fill");
  }

  void compute() override {
    count_once<<<1, 1, 0, stream_>>>(reinterpret_cast<Counter*>(counter_.get()));
    check(cudaGetLastError(), "a kernel between calls");
  }

  std::size_t compare(const Tiling& tiling) override {
    const auto kernel = with_word_of_size(tiling.element_size,
                                          [](auto word) { return &compare_rows<decltype(word)>; });
    auto* total = reinterpret_cast<Counter*>(counter_.get());
    check(cudaMemsetAsync(total, 0, sizeof(Counter), stream_), "cudaMemsetAsync");
    kernel<<<grid_for(tiling), block_threads, 0, stream_>>>(tiling, total);
    check(cudaGetLastError(), "a comparison");
    Counter unequal = 0;
    check(cudaMemcpyAsync(&unequal, total, sizeof(Counter), cudaMemcpyDeviceToHost, stream_),
          "cudaMemcpyAsync");
    finish();
    return unequal;
  }

  std::function<void()> record(const std::function<void()>& calls) override {
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeThreadLocal),
          "cudaStreamBeginCapture");
    calls();
    cudaGraph_t captured = nullptr;
    check(cudaStreamEndCapture(stream_, &captured), "cudaStreamEndCapture");
    const std::shared_ptr<CUgraph_st> graph{captured, cudaGraphDestroy};
    cudaGraphExec_t instance = nullptr;
    check(cudaGraphInstantiateWithFlags(&instance, captured, 0), "cudaGraphInstantiate");
    const std::shared_ptr<CUgraphExec_st> executable{instance, cudaGraphExecDestroy};
    // Else the first launch would allocate, while other ranks' kernels wait for it.
    check(cudaGraphUpload(instance, stream_), "cudaGraphUpload");
    return [graph, executable, stream = stream_] {
      check(cudaGraphLaunch(executable.get(), stream), "cudaGraphLaunch");
    };
  }

  void finish() override { check(cudaStreamSynchronize(stream_), "cudaStreamSynchronize"); }

 private:
  int gpu_;
  cudaStream_t stream_ = nullptr;
  Memory counter_;
};

}  // namespace

std::unique_ptr<DeviceRuntime> make_gpu_runtime(int gpu) {
  return std::make_unique<GpuDeviceRuntime>(gpu);
}

}  // namespace allfold::bench
