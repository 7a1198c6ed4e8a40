// gpu.hpp in a build without CUDA, where every GPU participant is refused as it arrives.
#include "allfold/error.hpp"
#include "keyed/gpu.hpp"

namespace allfold::keyed {
namespace {

[[noreturn]] void refuse_gpu() {
  throw CudaError("the device is a GPU, but this Allfold was built without CUDA");
}

}  // namespace

void RecycleEvent::operator()(void* /*event*/) const noexcept {}
StreamMark mark_end_of(Stream /*stream*/, Device /*device*/) { refuse_gpu(); }

GpuQueue::GpuQueue(Device device) : gpu_(device.index()) { refuse_gpu(); }
GpuQueue::~GpuQueue() = default;
void GpuQueue::follow(std::span<const StreamMark*> /*marks*/) { refuse_gpu(); }
void GpuQueue::copy(std::span<const CopyRange> /*copies*/) { refuse_gpu(); }
void GpuQueue::wait() { refuse_gpu(); }

}  // namespace allfold::keyed
