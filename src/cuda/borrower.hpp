// A rank's thread that maps the memory that its peers lend. They cannot wait for the rank's own
// next call: one that has captured its graphs may never make another.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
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
  /// The thread also runs `tend`, again and again for as long as that returns true.
  Borrower(const Gpu& gpu, control::Ledger& ledger, std::function<bool()> tend);
  Borrower(const Borrower&) = delete;
  Borrower& operator=(const Borrower&) = delete;
  /// After the rank's last kernel.
  ~Borrower();

  /// For a thread that has just waited for the whole of `gpu`, and so may do that again: this
  /// process's ranks on it unmap the loans that have ended, though the process is not at rest.
  static void give_back_now(const Gpu& gpu);

 private:
  void run();
  /// Returns whether anything is left to wait for.
  bool serve();

  const Gpu& gpu_;
  control::Ledger& ledger_;
  std::function<bool()> tend_;
  std::atomic<bool> ending_{false};
  std::thread thread_;
};

}  // namespace allfold::cuda
