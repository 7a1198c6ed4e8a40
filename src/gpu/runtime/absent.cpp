// The CUDA entry points of a build without CUDA.
#include <dlfcn.h>

#include "allfold/error.hpp"
#include "gpu/runtime/backend.hpp"
#include "util/standard_descriptors.hpp"

namespace allfold::gpu {
namespace {

[[noreturn]] void refuse() { throw CudaError(left_out); }

}  // namespace

bool built() { return false; }

bool overlooks_gpu() {
  const StandardDescriptorGuard guard;
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  if (driver == nullptr) return false;
  // It fails if this process may see no GPU.
  const auto start = reinterpret_cast<int (*)(unsigned)>(dlsym(driver, "cuInit"));
  return start != nullptr && start(0) == 0;
}

int device_count() { return 0; }
int current_device() { refuse(); }
GpuInfo describe_device(int /*index*/) { refuse(); }
std::string pci_address(int /*index*/) { refuse(); }
std::optional<int> device_of(const void* /*address*/) { return std::nullopt; }
void* allocate(std::size_t /*bytes*/, int /*device*/, bool /*exportable*/) { refuse(); }
bool deallocate(void* /*memory*/) { return false; }
void copy(void* /*to*/, const void* /*from*/, std::size_t /*bytes*/, Stream /*stream*/) {
  refuse();
}
void push_part(const StackPush& /*push*/, int /*device*/, Stream /*stream*/) { refuse(); }
std::shared_ptr<std::byte> allocate_scratch(std::size_t /*bytes*/, int /*device*/) { refuse(); }
bool is_capturing(int /*device*/, Stream /*stream*/) { refuse(); }
void digest_blocks(const numeric::DigestedBuffer& /*buffer*/, std::uint64_t* /*digests*/,
                   int /*device*/, Stream /*stream*/) {
  refuse();
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the real one keeps the last.
std::unique_ptr<Backend> make_backend(bootstrap::Bootstrap& /*bootstrap*/,
                                      health::Monitor& /*monitor*/, const Options& /*options*/,
                                      const Settings& /*settings*/,
                                      std::unique_ptr<RemoteHosts> /*remote*/) {
  refuse();
}

}  // namespace allfold::gpu
