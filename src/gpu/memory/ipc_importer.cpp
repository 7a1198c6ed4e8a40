#include "gpu/memory/ipc_importer.hpp"

#include <bit>

#include "gpu/memory/deferred_free.hpp"
#include "gpu/memory/exportable.hpp"
#include "gpu/memory/memory.hpp"
#include "util/process.hpp"

namespace allfold::gpu {
namespace {

bool is_of_this_process(const RegistrationTable::OpaqueHandle& handle) {
  return std::bit_cast<IpcHandle>(handle).process == process_token();
}

/// The mapping keeps the memory, even if its owner dies.
std::uintptr_t import_memory(const GpuDevice& gpu, const RegistrationTable::OpaqueHandle& handle,
                             const Descriptor& file) {
  const auto ipc = std::bit_cast<IpcHandle>(handle);
  if (is_of_this_process(handle))
    return is_within_reach(ipc.start) ? ipc.start : RegistrationTable::refusal;
  if (ipc.descriptor_key != 0) {
    const std::uintptr_t mapped = map_exported(gpu, file, ipc.bytes);
    return mapped != 0 ? mapped : RegistrationTable::refusal;
  }
  CUdeviceptr address = 0;
  const CUresult result =
      driver().open_ipc(&address, ipc.handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
  return result == CUDA_SUCCESS ? address : RegistrationTable::refusal;
}

}  // namespace

void IpcImporter::answer(bool refuses) {
  table_.import_new([&](const RegistrationTable::OpaqueHandle& handle) {
    // Also for a refusal, since a descriptor that waits in the inbox keeps the memory.
    const std::uint64_t key = std::bit_cast<IpcHandle>(handle).descriptor_key;
    const Descriptor file = key != 0 ? inbox_.take(key) : Descriptor{};
    if (refuses) return RegistrationTable::refusal;
    const OnGpu on(gpu_);
    const RelaxedCapture relaxed;
    return import_memory(gpu_, handle, file);
  });
}

bool IpcImporter::unmap_ended(bool all, bool may_wait) {
  const std::unique_lock lock(giving_back_, std::try_to_lock);
  if (!lock) return false;
  const auto unmap = [&](const RegistrationTable::OpaqueHandle& handle, std::uintptr_t address) {
    bool unmapped = is_of_this_process(handle);
    const auto close = [&] {
      const OnGpu on(gpu_);
      const RelaxedCapture relaxed;
      if (const auto ipc = std::bit_cast<IpcHandle>(handle); ipc.descriptor_key != 0) {
        unmap_exported(address, ipc.bytes);
      } else {
        driver().close_ipc(address);
      }
      unmapped = true;
    };
    if (!unmapped) may_wait ? close() : if_idle(close);
    return unmapped;
  };
  return table_.unmap_ended(unmap, all);
}

}  // namespace allfold::gpu
