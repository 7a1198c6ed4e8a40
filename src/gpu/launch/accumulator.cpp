// An accumulator's work, which needs no peer and so none of a rank's sequences.
#include "gpu/launch/kernels.hpp"
#include "gpu/memory/deferred_free.hpp"
#include "gpu/runtime/backend.hpp"
#include "gpu/runtime/gpu.hpp"
#include "util/math.hpp"

namespace allfold::gpu {

void push_part(const StackPush& push, int device, Stream stream) {
  constexpr std::size_t least_share = 8192;
  constexpr std::size_t most_blocks = std::size_t{1} << 24U;
  const OnGpu on(GpuDevice::get(device));
  const auto launching = hold_launching();
  StackPush work = push;
  std::size_t share = round_up(divide_up(push.count, most_blocks), least_share);
  void* arguments[] = {&work, &share};
  const cudaLaunchConfig_t config{dim3(divide_up(push.count, share)),       block_threads, 0,
                                  static_cast<cudaStream_t>(stream.handle), nullptr,       0};
  check(cudaLaunchKernelExC(&config, push_kernel(), arguments), "launch a kernel");
}

}  // namespace allfold::gpu
