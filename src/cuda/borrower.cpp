#include "cuda/borrower.hpp"

#include <bit>
#include <cstdlib>
#include <mutex>

#include "base/process.hpp"
#include "cuda/memory.hpp"
#include "cuda/rest.hpp"

namespace allfold::cuda {
namespace {

using control::Ledger;

/// No thread may be inside CUDA while the process's exit takes it apart.
struct Exit {
  std::mutex mutex;
  bool begun = false;
};

void stop_borrowing() {
  auto& exit = per_process<Exit>();
  const std::lock_guard lock(exit.mutex);
  exit.begun = true;
}

bool is_of_this_process(const Ledger::Ticket& ticket) {
  return std::bit_cast<Deed>(ticket).process == process_token();
}

/// The mapping keeps the memory, even if its owner frees it or dies.
std::uintptr_t map_loan(const Ledger::Ticket& ticket) {
  const auto deed = std::bit_cast<Deed>(ticket);
  if (is_of_this_process(ticket)) return is_within_reach(deed.start) ? deed.start : Ledger::refusal;
  CUdeviceptr address = 0;
  const CUresult result =
      driver().open_ipc(&address, deed.handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
  return result == CUDA_SUCCESS ? address : Ledger::refusal;
}

void unmap_loan(const Ledger::Ticket& ticket, std::uintptr_t address) {
  if (!is_of_this_process(ticket)) driver().close_ipc(address);
}

}  // namespace

Borrower::Borrower(const Gpu& gpu, Ledger& ledger) : gpu_(gpu), ledger_(ledger) {
  // CUDA has started, so this runs before its own handlers.
  [[maybe_unused]] static const int registered = std::atexit(stop_borrowing);
  thread_ = start_thread("allfold-loans", [this] { run(); });
}

Borrower::~Borrower() {
  ending_ = true;
  ledger_.wake();
  thread_.join();
  const auto retire = [&gpu = gpu_](const Ledger::Ticket& ticket, std::uintptr_t address) {
    release_at_rest([&gpu, ticket, address] {
      const OnGpu on(gpu);
      unmap_loan(ticket, address);
    });
  };
  ledger_.give_back(retire, /*all=*/true);
}

void Borrower::give_back() { ledger_.give_back(unmap_loan); }

void Borrower::run() {
  for (std::uint32_t heard = 0; !ending_;) {
    ledger_.sleep(heard);
    heard = ledger_.rings();
    auto& exit = per_process<Exit>();
    const std::lock_guard lock(exit.mutex);
    if (exit.begun || ending_) return;
    const OnGpu on(gpu_);
    const RelaxedCapture relaxed;
    ledger_.borrow(map_loan);
  }
}

}  // namespace allfold::cuda
