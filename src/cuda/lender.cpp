#include "cuda/lender.hpp"

#include <algorithm>
#include <bit>
#include <set>
#include <utility>

#include "base/process.hpp"
#include "cuda/patience.hpp"
#include "cuda/rest.hpp"

namespace allfold::cuda {
namespace {

using algorithms::Shifts;
using control::Ledger;

static_assert(plan::most_lending_ranks <= Ledger::most_ranks);

/// A peer answers in under a millisecond, unless its process is stopped or stuck in the driver.
constexpr std::chrono::seconds time_to_answer{1};
/// Ranks that run the same program free their buffers at about the same time.
constexpr std::chrono::milliseconds time_to_return{100};
/// Freed memory comes back only once peers have unmapped it. This bounds how much may be waiting
/// for that when another loan starts, and how much is lent that the caller did not ask to.
constexpr std::size_t most_lingering_bytes = std::size_t{1} << 30U;

struct Lenders {
  std::mutex mutex;
  std::set<Lender*> all;
};

}  // namespace

Lender::Lender(const Setup& setup, control::Session& session,
               std::vector<const Sequence*> sequences)
    : gpu_(setup.gpu),
      session_(session),
      sequences_(std::move(sequences)),
      memory_(setup.rendezvous.share_memory("allfold-loans", Ledger::bytes_for(session.size()))),
      ledger_(memory_->data(), session.rank(), session.size()),
      borrower_(setup.gpu, ledger_) {
  auto& lenders = per_process<Lenders>();
  const std::lock_guard lock(lenders.mutex);
  lenders.all.insert(this);
}

Lender::~Lender() {
  auto& lenders = per_process<Lenders>();
  const std::lock_guard lock(lenders.mutex);
  lenders.all.erase(this);
  if (session_.failed()) return;
  for (const auto& [identity, loan] : loans_) {
    if (ledger_.is_answered(loan.number)) ledger_.end(loan.number);
  }
}

std::optional<algorithms::LentTask> Lender::offer(const algorithms::Task& task, bool captured) {
  if (!captured && !any_allocation_is_promised()) return std::nullopt;
  const bool has_input = task.route.input.only != algorithms::Side::nobody;
  // A rank with nothing to lend goes by its own buffer too: an offer that is declined costs time.
  const auto input = lend(has_input ? task.input : task.output, captured, lends_input(task));
  if (!input) return std::nullopt;
  const auto output =
      lends_output(task) && !task.in_place ? lend(task.output, captured, true) : input;
  if (!output) return std::nullopt;
  return with_offer(task, *input, *output);
}

std::optional<Shifts> Lender::lend(const void* data, bool captured, bool is_used) {
  const std::optional<Allocated> allocation = find_lendable(data);
  if (!allocation) return std::nullopt;
  const Promise promise = promise_of(*allocation);
  if (!promise && !captured) return std::nullopt;
  Shifts shifts{};
  if (!is_used) return shifts;

  std::unique_lock lock(mutex_);
  const auto known = loans_.find(allocation->identity);
  Loan* const loan = known != loans_.end() ? &known->second : post(*allocation, !promise);
  if (loan == nullptr) return std::nullopt;
  loan->promise = promise;
  loan->is_captured |= captured;
  const int number = loan->number;
  if (known == loans_.end()) {
    lock.unlock();
    const Clock::time_point deadline = Clock::now() + time_to_answer;
    poll_until(
        [&] { return ledger_.is_answered(number) || session_.failed() || Clock::now() > deadline; },
        [](Clock::time_point) {});
  }
  for (int peer = 0; peer < session_.size(); ++peer) {
    if (peer == session_.rank()) continue;
    const std::uintptr_t address = ledger_.answer(number, peer);
    if (address == 0 || address == Ledger::refusal) return std::nullopt;
    shifts[peer] = address - allocation->start;
  }
  return shifts;
}

void Lender::forget_returned() {
  std::erase_if(ended_, [&](const auto& entry) { return ledger_.is_returned(entry.first); });
}

bool Lender::may_post(std::size_t bytes, bool is_unasked) const {
  std::size_t lingering = is_unasked ? bytes : 0;
  for (const auto& [number, ended] : ended_) lingering += ended.bytes;
  for (const auto& [identity, loan] : loans_) {
    if (!ledger_.is_answered(loan.number)) return false;
    // One whose promise is gone may have been freed, though it could not be ended.
    if (loan.is_unasked ? is_unasked : loan.promise.expired()) lingering += loan.allocation.bytes;
  }
  return lingering <= most_lingering_bytes;
}

Lender::Loan* Lender::post(const Allocated& allocation, bool is_unasked) {
  Deed deed{.handle = {}, .process = process_token(), .start = allocation.start};
  const RelaxedCapture relaxed;
  forget_returned();
  if (!may_post(allocation.bytes, is_unasked) ||
      driver().export_ipc(&deed.handle, allocation.start) != CUDA_SUCCESS) {
    return nullptr;
  }
  const std::optional<int> number = ledger_.post(std::bit_cast<Ledger::Ticket>(deed));
  if (!number) return nullptr;
  ended_.erase(*number);
  return &(loans_[allocation.identity] = {*number, allocation, is_unasked});
}

bool Lender::is_over(const Loan& loan) const {
  return loan.promise.expired() && !loan.is_captured && ledger_.is_answered(loan.number);
}

void Lender::release_freed() {
  for (auto& [identity, loan] : loans_) {
    if (!loan.is_captured) continue;
    const auto now = find_lendable(reinterpret_cast<const void*>(loan.allocation.start));
    loan.is_captured = now && now->identity == identity;
  }
}

void Lender::end_loans() {
  // A call ends only once every peer has finished with its buffers, unless it has failed.
  if (!std::ranges::all_of(sequences_, &Sequence::has_finished) || session_.failed()) return;
  const Clock::time_point now = Clock::now();
  const bool peers_are_prompt = std::ranges::all_of(
      ended_, [&](const auto& entry) { return entry.second.awaited_until > now; });
  std::erase_if(loans_, [&](const auto& entry) {
    const Loan& loan = entry.second;
    if (!is_over(loan)) return false;
    ledger_.end(loan.number);
    ended_[loan.number] = {loan.allocation.bytes, peers_are_prompt ? now + time_to_return : now};
    return true;
  });
}

bool Lender::settle(bool may_unmap) {
  const std::lock_guard lock(mutex_);
  // A peer ends its own loans before it returns this rank's, so those are seen below.
  forget_returned();
  if (may_unmap) release_freed();
  const bool any_is_over =
      std::ranges::any_of(loans_, [&](const auto& entry) { return is_over(entry.second); });
  if (!any_is_over && ended_.empty() && !ledger_.has_ended_loans()) return false;
  const OnGpu on(gpu_);
  const RelaxedCapture relaxed;
  bool at_rest = false;
  if_none_is_launching([&] {
    if (any_is_over) end_loans();
    at_rest = Sequence::all_at_rest();
    if (at_rest) borrower_.give_back();
  });
  // Without the lock: a kernel that this waits for may need a launch on another GPU.
  if (may_unmap && !at_rest) borrower_.give_back();
  return (may_unmap || at_rest) &&
         std::ranges::any_of(ended_, [now = Clock::now()](const auto& entry) {
           return entry.second.awaited_until > now;
         });
}

void Lender::settle_all(const Gpu* waited_for) {
  const auto is_settled = [&] {
    auto& lenders = per_process<Lenders>();
    const std::lock_guard lock(lenders.mutex);
    bool settled = true;
    for (Lender* lender : lenders.all) settled &= !lender->settle(&lender->gpu_ == waited_for);
    return settled;
  };
  poll_until(is_settled, [](Clock::time_point) {});
}

}  // namespace allfold::cuda
