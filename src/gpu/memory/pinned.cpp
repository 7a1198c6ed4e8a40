#include "gpu/memory/pinned.hpp"

#include <memory>
#include <utility>

#include "gpu/memory/deferred_free.hpp"
#include "util/text.hpp"

namespace allfold::gpu {

PinnedMemory::PinnedMemory(const GpuDevice& gpu, const bootstrap::SharedMemory& memory)
    : gpu_(gpu), mapping_(memory.fd(), 0, memory.size(), Mapping::Access::read_write) {
  check(cudaHostRegister(data(), memory.size(), cudaHostRegisterPortable | cudaHostRegisterMapped),
        concat("pin ", format_bytes(memory.size()), " of host memory"));
}

PinnedMemory::~PinnedMemory() {
  release_when_idle(gpu_, [mapping = std::make_shared<Mapping>(std::move(mapping_))] {
    cudaHostUnregister(mapping->data());
  });
}

}  // namespace allfold::gpu
