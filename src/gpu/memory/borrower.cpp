#include "gpu/memory/borrower.hpp"

#include <bit>

#include "gpu/memory/exportable.hpp"
#include "gpu/memory/memory.hpp"
#include "gpu/memory/rest.hpp"
#include "util/process.hpp"

namespace allfold::gpu {
namespace {

bool is_of_this_process(const Ledger::Ticket& ticket) {
  return std::bit_cast<Deed>(ticket).process == process_token();
}

/// The mapping keeps the memory, even if its owner dies.
std::uintptr_t map_loan(const Gpu& gpu, const Ledger::Ticket& ticket, const Descriptor& file) {
  const auto deed = std::bit_cast<Deed>(ticket);
  if (is_of_this_process(ticket)) return is_within_reach(deed.start) ? deed.start : Ledger::refusal;
  if (deed.descriptor_key != 0) {
    const std::uintptr_t mapped = map_exported(gpu, file, deed.bytes);
    return mapped != 0 ? mapped : Ledger::refusal;
  }
  CUdeviceptr address = 0;
  const CUresult result =
      driver().open_ipc(&address, deed.handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
  return result == CUDA_SUCCESS ? address : Ledger::refusal;
}

}  // namespace

void Borrower::answer(bool refuses) {
  ledger_.borrow([&](const Ledger::Ticket& ticket) {
    // Also for a refusal, since a descriptor that waits in the inbox keeps the memory.
    const std::uint64_t key = std::bit_cast<Deed>(ticket).descriptor_key;
    const Descriptor file = key != 0 ? inbox_.take(key) : Descriptor{};
    if (refuses) return Ledger::refusal;
    const OnGpu on(gpu_);
    const RelaxedCapture relaxed;
    return map_loan(gpu_, ticket, file);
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
      if (const auto deed = std::bit_cast<Deed>(ticket); deed.descriptor_key != 0) {
        unmap_exported(address, deed.bytes);
      } else {
        driver().close_ipc(address);
      }
      unmapped = true;
    };
    if (!unmapped) may_wait ? close() : if_at_rest(close);
    return unmapped;
  };
  return ledger_.give_back(unmap, all);
}

}  // namespace allfold::gpu
