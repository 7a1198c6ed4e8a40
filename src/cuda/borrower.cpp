#include "cuda/borrower.hpp"

#include <bit>

#include "base/process.hpp"
#include "cuda/memory.hpp"
#include "cuda/rest.hpp"

namespace allfold::cuda {
namespace {

using control::Ledger;

bool is_of_this_process(const Ledger::Ticket& ticket) {
  return std::bit_cast<Deed>(ticket).process == process_token();
}

/// The mapping keeps the memory, even if its owner dies.
std::uintptr_t map_loan(const Ledger::Ticket& ticket) {
  const auto deed = std::bit_cast<Deed>(ticket);
  if (is_of_this_process(ticket)) return is_within_reach(deed.start) ? deed.start : Ledger::refusal;
  CUdeviceptr address = 0;
  const CUresult result =
      driver().open_ipc(&address, deed.handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
  return result == CUDA_SUCCESS ? address : Ledger::refusal;
}

}  // namespace

void Borrower::answer(bool refuses) {
  ledger_.borrow([&](const Ledger::Ticket& ticket) {
    if (refuses) return Ledger::refusal;
    const OnGpu on(gpu_);
    const RelaxedCapture relaxed;
    return map_loan(ticket);
  });
}

bool Borrower::give_back(bool all, bool may_wait) {
  const std::unique_lock lock(giving_back_, std::try_to_lock);
  if (!lock) return false;
  const auto unmap = [&](const Ledger::Ticket& ticket, std::uintptr_t address) {
    bool unmapped = is_of_this_process(ticket);
    const auto close = [&] {
      const OnGpu on(gpu_);
      const RelaxedCapture relaxed;
      driver().close_ipc(address);
      unmapped = true;
    };
    if (!unmapped) may_wait ? close() : if_at_rest(close);
    return unmapped;
  };
  return ledger_.give_back(unmap, all);
}

}  // namespace allfold::cuda
