// A rank's mappings of the memory that its peers export.
#pragma once

#include <cstdint>
#include <mutex>

#include "bootstrap/descriptor_inbox.hpp"
#include "gpu/memory/registration_table.hpp"
#include "gpu/runtime/gpu.hpp"

namespace allfold::gpu {

/// What an entry of the registration table holds.
struct IpcHandle {
  CUipcMemHandle handle;
  /// Ranks in the owner's process need no mapping.
  std::uint64_t process;
  std::uintptr_t start;
  std::size_t bytes;
  /// Unless 0, the memory comes as a descriptor with this key, and not by `handle`.
  std::uint64_t descriptor_key;
};

class IpcImporter {
 public:
  IpcImporter(const GpuDevice& gpu, RegistrationTable& table, bootstrap::DescriptorInbox& inbox)
      : gpu_(gpu), table_(table), inbox_(inbox) {}

  /// Maps the exports that are new, or refuses them. For one thread.
  void answer(bool refuses);
  /// Unmaps the exports that have ended, or `all`. That waits for the whole GPU, so unless the
  /// caller `may_wait` it is done only while the process is idle (deferred_free.hpp). Returns
  /// whether none is left. Any thread.
  bool unmap_ended(bool all, bool may_wait);

 private:
  const GpuDevice& gpu_;
  RegistrationTable& table_;
  bootstrap::DescriptorInbox& inbox_;
  std::mutex giving_back_;
};

}  // namespace allfold::gpu
