// Stages a GPU rank's data through pinned memory, on the caller's stream.
#include "gpu/memory/memory.hpp"
#include "gpu/runtime/entry.hpp"
#include "gpu/runtime/gpu.hpp"
#include "util/text.hpp"

namespace allfold::gpu {
namespace {

cudaStream_t handle_of(Stream stream) { return static_cast<cudaStream_t>(stream.handle); }

class GpuStager final : public Stager {
 public:
  explicit GpuStager(int device) : gpu_(GpuDevice::get(device)), buffers_(gpu_) {}

  void check_buffer(const char* argument, const void* data, std::size_t bytes) override {
    buffers_.require_reachable(argument, data, bytes);
  }

  void check_stream(Stream stream) const override {
    const OnGpu on(gpu_);
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    check(cudaStreamIsCapturing(handle_of(stream), &status), "use the stream");
    if (status != cudaStreamCaptureStatusNone)
      throw UsageError("a call across hosts cannot be captured into a CUDA graph");
  }

  [[nodiscard]] std::shared_ptr<std::byte> allocate(std::size_t bytes) const override {
    const OnGpu on(gpu_);
    const RelaxedCapture relaxed;
    void* memory = nullptr;
    check(cudaMallocHost(&memory, bytes), concat("pin ", format_bytes(bytes), " of host memory"));
    return {static_cast<std::byte*>(memory), [&gpu = gpu_](std::byte* pinned) {
              const OnGpu on(gpu);
              const RelaxedCapture relaxed;
              cudaFreeHost(pinned);
            }};
  }

  void copy(void* to, const void* from, std::size_t bytes, Stream stream) const override {
    const OnGpu on(gpu_);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, handle_of(stream)),
          "copy between the GPU and the host");
  }

  void discard_output(const Call& call, int rank, int ranks) const noexcept override {
    fill_output(call, rank, ranks, gpu_.index());
  }

  [[nodiscard]] Fence fence(Stream stream) const override {
    const OnGpu on(gpu_);
    cudaEvent_t made = nullptr;
    check(cudaEventCreateWithFlags(&made, cudaEventDisableTiming), "make an event");
    const std::shared_ptr<CUevent_st> event(made, driver().destroy_event);
    check(cudaEventRecord(made, handle_of(stream)), "use the stream");
    return [event, &gpu = gpu_] {
      const OnGpu on(gpu);
      const RelaxedCapture relaxed;
      const cudaError_t state = cudaEventQuery(event.get());
      if (state != cudaErrorNotReady) check(state, "wait for the stream");
      return state == cudaSuccess;
    };
  }

 private:
  const GpuDevice& gpu_;
  BufferCheck buffers_;
};

}  // namespace

std::unique_ptr<Stager> make_stager(int device) { return std::make_unique<GpuStager>(device); }

}  // namespace allfold::gpu
