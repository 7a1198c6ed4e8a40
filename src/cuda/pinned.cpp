#include "cuda/pinned.hpp"

#include <list>
#include <mutex>
#include <utility>

#include "base/process.hpp"
#include "base/text.hpp"
#include "cuda/launcher.hpp"

namespace allfold::cuda {
namespace {

struct Retired {
  std::mutex mutex;
  std::list<Mapping> mappings;
};

}  // namespace

PinnedMemory::PinnedMemory(const Gpu& gpu, const control::SharedMemory& memory)
    : gpu_(gpu), mapping_(memory.fd(), 0, memory.size(), Mapping::Access::read_write) {
  check(cudaHostRegister(data(), memory.size(), cudaHostRegisterPortable | cudaHostRegisterMapped),
        concat("pin ", spell_bytes(memory.size()), " of host memory"));
}

PinnedMemory::~PinnedMemory() {
  const OnGpu on(gpu_);
  const RelaxedCapture relaxed;
  std::list<Mapping> due;
  {
    auto& retired = per_process<Retired>();
    const std::lock_guard lock(retired.mutex);
    retired.mappings.push_back(std::move(mapping_));
    if (Sequence::all_at_rest()) due.swap(retired.mappings);
  }
  for (const Mapping& mapping : due) cudaHostUnregister(mapping.data());
}

}  // namespace allfold::cuda
