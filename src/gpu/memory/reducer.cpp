// A GPU rank's reducer. It copies between the caller's buffers and pinned memory on the caller's
// stream, and the CPU reduces the pinned copies.
#include "gpu/memory/memory.hpp"
#include "gpu/runtime/backend.hpp"
#include "gpu/runtime/gpu.hpp"
#include "numeric/partials.hpp"
#include "util/text.hpp"

namespace allfold::gpu {
namespace {

cudaStream_t handle_of(Stream stream) { return static_cast<cudaStream_t>(stream.handle); }

class GpuReducer final : public Reducer {
 public:
  explicit GpuReducer(const Options& options)
      : gpu_(GpuDevice::get(options.device->index())),
        buffers_(gpu_),
        instruction_set_(options.instruction_set) {}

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

  bool copy(void* to, const void* from, std::size_t bytes, Stream stream) const override {
    const OnGpu on(gpu_);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, handle_of(stream)),
          "copy between the GPU and the host");
    return true;
  }

  [[nodiscard]] bool fold(const Call& call, int ranks, std::span<const FoldBuffer> inputs,
                          FoldBuffer output, std::size_t count) const override {
    numeric::fold_partials(instruction_set_, call, ranks, inputs, output, count);
    return false;
  }

  void discard_output(const Call& call, int rank, int ranks) const noexcept override {
    fill_output(call, rank, ranks, gpu_);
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
  InstructionSet instruction_set_;
};

}  // namespace

std::unique_ptr<Reducer> make_reducer(const Options& options) {
  return std::make_unique<GpuReducer>(options);
}

}  // namespace allfold::gpu
