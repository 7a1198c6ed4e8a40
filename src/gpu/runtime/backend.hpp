// The CUDA back end as the API sees it, with no CUDA type. CMake links either the real one or
// absent.cpp. Every function leaves the thread's current device as it found it.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>

#include "allfold/options.hpp"
#include "allfold/system.hpp"
#include "bootstrap/bootstrap.hpp"
#include "core/backend.hpp"
#include "core/settings.hpp"
#include "gpu/runtime/remote_hosts.hpp"
#include "health/monitor.hpp"
#include "numeric/inspection.hpp"

namespace allfold::gpu {

inline constexpr const char* left_out =
    "this Allfold was built without CUDA; build it again with nvcc on the PATH";

bool built();
/// Whether there is a GPU that only a build with CUDA would count.
bool overlooks_gpu();
/// 0 without a driver or a GPU. Throws CudaError if there is a driver and CUDA cannot start.
int device_count();
int current_device();
GpuInfo describe_device(int index);
/// Such as "0000:1b:00.0".
std::string pci_address(int index);

/// The GPU that owns `address`, if the CPU cannot read it. It never starts CUDA, and takes well
/// under a microsecond in a process that has not loaded the driver.
std::optional<int> device_of(const void* address);

void* allocate(std::size_t bytes, int device, bool exportable = false);
/// False if `memory` is not from `allocate`.
bool deallocate(void* memory);
/// For the library's own use. Dropping it never waits for the GPU.
std::shared_ptr<std::byte> allocate_scratch(std::size_t bytes, int device);
/// At least one side is GPU memory.
void copy(void* to, const void* from, std::size_t bytes, Stream stream);

bool is_capturing(int device, Stream stream);

// These enqueue their work on `stream`.
void push_part(const StackPush& push, int device, Stream stream);
void digest_blocks(const numeric::DigestedBuffer& buffer, std::uint64_t* digests, int device,
                   Stream stream);

/// Collective. `options` is filled in. `remote` is null unless the ranks span hosts.
std::unique_ptr<Backend> make_backend(bootstrap::Bootstrap& bootstrap, health::Monitor& monitor,
                                      const Options& options, const Settings& settings,
                                      std::unique_ptr<RemoteHosts> remote = nullptr);

}  // namespace allfold::gpu
