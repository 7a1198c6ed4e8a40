// An accumulator's work, which needs no peer and so none of a rank's sequences.
#include "gpu/launch/launcher.hpp"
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
  launch_plainly(push_kernel(), divide_up(push.count, share), block_threads, arguments,
                 static_cast<cudaStream_t>(stream.handle));
}

}  // namespace allfold::gpu
