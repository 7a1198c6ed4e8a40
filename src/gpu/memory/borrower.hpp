// A rank's mappings of the memory that its peers lend.
#pragma once

#include <cstdint>
#include <mutex>

#include "bootstrap/descriptor_inbox.hpp"
#include "gpu/memory/ledger.hpp"
#include "gpu/runtime/gpu.hpp"

namespace allfold::gpu {

/// What a ledger's ticket holds.
struct Deed {
  CUipcMemHandle handle;
  /// Ranks in the owner's process need no mapping.
  std::uint64_t process;
  std::uintptr_t start;
  std::size_t bytes;
  /// Unless 0, the memory comes as a descriptor with this key, and not by `handle`.
  std::uint64_t descriptor_key;
};

class Borrower {
 public:
  Borrower(const Gpu& gpu, Ledger& ledger, bootstrap::DescriptorInbox& inbox)
      : gpu_(gpu), ledger_(ledger), inbox_(inbox) {}

  /// Maps the loans that are new, or refuses them. For one thread.
  void answer(bool refuses);
  /// Unmaps the loans that have ended, or `all`. That waits for the whole GPU, so unless the caller
  /// `may_wait` it is done only at rest (rest.hpp). Returns whether none is left. Any thread.
  bool give_back(bool all, bool may_wait);

 private:
  const Gpu& gpu_;
  Ledger& ledger_;
  bootstrap::DescriptorInbox& inbox_;
  std::mutex giving_back_;
};

}  // namespace allfold::gpu
