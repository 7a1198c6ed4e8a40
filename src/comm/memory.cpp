#include "allfold/memory.hpp"

#include <cstring>

#include "base/text.hpp"
#include "comm/options.hpp"
#include "cuda/entry.hpp"
#include "host/entry.hpp"

namespace allfold {

void* allocate(std::size_t bytes, Device device) {
  comm::check_device(device);
  if (bytes == 0) return nullptr;
  return device.is_cpu() ? host::allocate(bytes) : cuda::allocate(bytes, device.index());
}

void deallocate(void* memory) {
  if (memory == nullptr || host::deallocate(memory) || cuda::deallocate(memory)) return;
  throw InvalidArgumentError(
      concat("deallocate: memory at ", memory, " is not from allocate, or was freed"));
}

void copy(void* to, const void* from, std::size_t bytes, Stream stream) {
  if (bytes == 0) return;
  if (to == nullptr || from == nullptr) {
    throw InvalidArgumentError(
        concat("copy: ", to == nullptr ? "to" : "from", " is null, but bytes is ", bytes));
  }
  if (stream != Stream{} || cuda::device_of(to) || cuda::device_of(from))
    return cuda::copy(to, from, bytes, stream);
  std::memmove(to, from, bytes);
}

}  // namespace allfold
