#include "cuda/borrower.hpp"

#include <bit>
#include <cstdlib>
#include <mutex>
#include <set>
#include <utility>

#include "base/clock.hpp"
#include "base/process.hpp"
#include "cuda/launcher.hpp"
#include "cuda/memory.hpp"
#include "cuda/rest.hpp"

namespace allfold::cuda {
namespace {

using control::Ledger;

struct Borrowers {
  /// Held for all their calls to CUDA, so that none is under way while the process exits.
  std::mutex mutex;
  std::set<Borrower*> all;
  bool exiting = false;
};

void stop_borrowing() {
  auto& borrowers = per_process<Borrowers>();
  const std::lock_guard lock(borrowers.mutex);
  borrowers.exiting = true;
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

Borrower::Borrower(const Gpu& gpu, Ledger& ledger, std::function<bool()> tend)
    : gpu_(gpu), ledger_(ledger), tend_(std::move(tend)) {
  // CUDA has started, so this runs before its own handlers.
  [[maybe_unused]] static const int registered = std::atexit(stop_borrowing);
  thread_ = start_thread("allfold-loans", [this] { run(); });
}

Borrower::~Borrower() {
  ending_ = true;
  ledger_.wake();
  thread_.join();
}

void Borrower::run() {
  auto& borrowers = per_process<Borrowers>();
  std::unique_lock lock(borrowers.mutex);
  borrowers.all.insert(this);
  for (std::uint32_t heard = ledger_.rings(); !ending_ && !borrowers.exiting;
       heard = ledger_.rings()) {
    const bool busy = serve();
    lock.unlock();
    ledger_.sleep(heard, busy ? inspection_period : std::chrono::hours{1});
    lock.lock();
  }
  borrowers.all.erase(this);
  if (borrowers.exiting) return;
  const auto retire = [&gpu = gpu_](const Ledger::Ticket& ticket, std::uintptr_t address) {
    release_at_rest([&gpu, ticket, address] {
      const OnGpu on(gpu);
      unmap_loan(ticket, address);
    });
  };
  ledger_.give_back(retire, /*all=*/true);
}

bool Borrower::serve() {
  if (ledger_.rings() == 0) return false;
  const OnGpu on(gpu_);
  const RelaxedCapture relaxed;
  ledger_.borrow(map_loan);
  const bool lends = tend_();
  if (!ledger_.has_ended_loans()) return lends;
  if_none_is_launching([&] {
    if (Sequence::all_at_rest()) ledger_.give_back(unmap_loan);
  });
  return true;
}

void Borrower::give_back_now(const Gpu& gpu) {
  auto& borrowers = per_process<Borrowers>();
  const std::lock_guard lock(borrowers.mutex);
  for (Borrower* borrower : borrowers.all) {
    if (&borrower->gpu_ == &gpu && !borrowers.exiting) borrower->ledger_.give_back(unmap_loan);
  }
}

}  // namespace allfold::cuda
