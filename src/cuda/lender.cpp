#include "cuda/lender.hpp"

#include <algorithm>
#include <bit>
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
/// Freed memory comes back only once peers have unmapped it. With more than this waiting for that,
/// no more is lent.
constexpr std::size_t most_unreturned_bytes = std::size_t{1} << 30U;

}  // namespace

Lender::Lender(const Setup& setup, control::Session& session,
               std::vector<const Sequence*> sequences)
    : session_(session),
      sequences_(std::move(sequences)),
      memory_(setup.rendezvous.share_memory("allfold-loans", Ledger::bytes_for(session.size()))),
      ledger_(memory_->data(), session.rank(), session.size()) {
  borrower_.emplace(setup.gpu, ledger_, [this] { return tend(); });
}

Lender::~Lender() {
  borrower_.reset();
  if (session_.failed()) return;
  for (const auto& [identity, loan] : loans_) {
    if (ledger_.is_answered(loan.number)) ledger_.end(loan.number);
  }
}

std::optional<algorithms::LentTask> Lender::offer(const algorithms::Task& task,
                                                  const Promise& graph) {
  if (!graph && !any_allocation_is_promised()) return std::nullopt;
  const bool has_input = task.route.input.only != algorithms::Side::nobody;
  // A rank with nothing to lend goes by its own buffer too: an offer that is declined costs time.
  const auto input = lend(has_input ? task.input : task.output, graph, lends_input(task));
  if (!input) return std::nullopt;
  const auto output = lends_output(task) && !task.in_place ? lend(task.output, graph, true) : input;
  if (!output) return std::nullopt;
  return with_offer(task, *input, *output);
}

std::optional<Shifts> Lender::lend(const void* data, const Promise& graph, bool is_used) {
  const std::optional<Allocated> allocation = find_lendable(data);
  if (!allocation) return std::nullopt;
  const Promise promise = graph ? graph : promise_of(*allocation);
  if (!promise) return std::nullopt;
  Shifts shifts{};
  if (!is_used) return shifts;

  std::unique_lock lock(mutex_);
  const auto known = loans_.find(allocation->identity);
  Loan* const loan = known != loans_.end() ? &known->second : post(*allocation);
  if (loan == nullptr) return std::nullopt;
  if (std::ranges::none_of(loan->promises,
                           [&](const auto& each) { return each.lock() == promise; }))
    loan->promises.push_back(promise);
  const int number = loan->number;
  if (known == loans_.end()) {
    // The borrower's thread takes the lock, and peers may be waiting for it.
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

bool Lender::may_post() {
  std::erase_if(ended_, [&](const auto& entry) { return ledger_.is_returned(entry.first); });
  std::size_t unreturned = 0;
  for (const auto& [number, bytes] : ended_) unreturned += bytes;
  return unreturned <= most_unreturned_bytes && std::ranges::all_of(loans_, [&](const auto& entry) {
           return ledger_.is_answered(entry.second.number);
         });
}

Lender::Loan* Lender::post(const Allocated& allocation) {
  Deed deed{.handle = {}, .process = process_token(), .start = allocation.start};
  const RelaxedCapture relaxed;
  if (!may_post() || driver().export_ipc(&deed.handle, allocation.start) != CUDA_SUCCESS)
    return nullptr;
  const std::optional<int> number = ledger_.post(std::bit_cast<Ledger::Ticket>(deed));
  if (!number) return nullptr;
  ended_.erase(*number);
  return &(loans_[allocation.identity] = {*number, allocation.bytes, {}});
}

bool Lender::tend() {
  const std::lock_guard lock(mutex_);
  // After a failure a late peer's kernel may yet start on a call that this rank has given up.
  if (session_.failed()) return false;
  for (auto& [identity, loan] : loans_)
    std::erase_if(loan.promises, [](const auto& promise) { return promise.expired(); });
  const auto is_over = [&](const auto& entry) {
    return entry.second.promises.empty() && ledger_.is_answered(entry.second.number);
  };
  if (std::ranges::any_of(loans_, is_over)) {
    // A call ends only once every peer has finished with its buffers.
    if_none_is_launching([&] {
      if (!std::ranges::all_of(sequences_, &Sequence::has_finished) || session_.failed()) return;
      std::erase_if(loans_, [&](const auto& entry) {
        if (!is_over(entry)) return false;
        ledger_.end(entry.second.number);
        ended_[entry.second.number] = entry.second.bytes;
        return true;
      });
    });
  }
  return !loans_.empty();
}

}  // namespace allfold::cuda
