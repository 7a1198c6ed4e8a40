// A rank's thread that maps the memory that its peers lend. They cannot wait for the rank's own
// next call: one that has captured its graphs may never make another.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>

#include "control/ledger.hpp"
#include "cuda/gpu.hpp"

namespace allfold::cuda {

/// What a ledger's ticket holds.
struct Deed {
  CUipcMemHandle handle;
  /// Ranks in the owner's process need no mapping.
  std::uint64_t process;
  std::uintptr_t start;
};

class Borrower {
 public:
  Borrower(const Gpu& gpu, control::Ledger& ledger);
  Borrower(const Borrower&) = delete;
  Borrower& operator=(const Borrower&) = delete;
  /// After the rank's last kernel.
  ~Borrower();

  /// Unmaps the loans that have ended. That waits for the whole GPU (rest.hpp), so the thread never
  /// does it: not even the caller's own kernels may be held up at a time that it did not choose.
  void give_back();

 private:
  void run();

  const Gpu& gpu_;
  control::Ledger& ledger_;
  std::atomic<bool> ending_{false};
  std::thread thread_;
};

}  // namespace allfold::cuda
