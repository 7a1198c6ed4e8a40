#include "allfold/memory.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstring>

#include "comm/memory.hpp"
#include "comm/options.hpp"
#include "cpu/arena.hpp"
#include "gpu/runtime/backend.hpp"
#include "util/math.hpp"
#include "util/text.hpp"

namespace allfold {
namespace comm {
namespace {

/// Copies share its text. It is never destroyed, so that handlers which run at exit can use it.
const ResourceError* const out_of_memory =
    new ResourceError("the process ran out of memory; see `ulimit -v`");

bool is_mapped(const void* data, std::size_t bytes) {
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const std::uintptr_t page = round_down(address, getpagesize());
  // On Linux this writes nothing, and only looks for holes.
  return msync(reinterpret_cast<void*>(page), address - page + bytes, MS_ASYNC) == 0 ||
         errno != ENOMEM;
}

}  // namespace

std::string flaw_in_length(const void* data, std::size_t count, std::size_t element_bytes) {
  if (count > longest_buffer / element_bytes)
    return concat("more than memory holds: the limit is ", format_bytes(longest_buffer));
  if (count < least_long_count || is_mapped(data, count * element_bytes)) return {};
  // CUDA need not map a GPU's addresses on the host.
  if (gpu::device_of(data)) return {};
  return concat("but this process has no ", format_bytes(count * element_bytes), " at ", data);
}

void throw_out_of_memory() { throw ResourceError(*out_of_memory); }

}  // namespace comm

static void* allocate_on(Device device, std::size_t bytes, bool exportable) {
  comm::check_device(device);
  if (bytes == 0) return nullptr;
  if (bytes > comm::longest_buffer) {
    throw ResourceError(concat("could not allocate ", format_bytes(bytes), ": the limit is ",
                               format_bytes(comm::longest_buffer)));
  }
  return comm::or_resource_error([&] {
    return device.is_cpu() ? cpu::allocate(bytes)
                           : gpu::allocate(bytes, device.index(), exportable);
  });
}

void* allocate(std::size_t bytes, Device device) { return allocate_on(device, bytes, false); }

void* allocate_exportable(std::size_t bytes, Device device) {
  return allocate_on(device, bytes, true);
}

void* allocate_copy_on_fork(std::size_t bytes) {
  Allocation<std::byte> memory = allocate_array<std::byte>(bytes, Device::cpu());
  if (memory) comm::or_resource_error([&] { cpu::copy_on_fork(memory.get()); });
  return memory.release();
}

void deallocate(void* memory) {
  if (memory == nullptr || cpu::deallocate(memory) || gpu::deallocate(memory)) return;
  throw InvalidArgumentError(
      concat("deallocate: memory at ", memory, " is not from allocate, or was freed"));
}

void copy(void* to, const void* from, std::size_t bytes, Stream stream) {
  if (bytes == 0) return;
  if (to == nullptr || from == nullptr) {
    throw InvalidArgumentError(
        concat("copy: ", to == nullptr ? "to" : "from", " is null, but bytes is ", bytes));
  }
  for (const void* side : {static_cast<const void*>(to), from}) {
    const std::string flaw = comm::flaw_in_length(side, bytes, 1);
    if (!flaw.empty()) throw InvalidArgumentError(concat("copy: bytes is ", bytes, ", ", flaw));
  }
  if (stream != Stream{} || gpu::device_of(to) || gpu::device_of(from))
    return gpu::copy(to, from, bytes, stream);
  std::memmove(to, from, bytes);
}

}  // namespace allfold
