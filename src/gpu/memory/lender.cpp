#include "gpu/memory/lender.hpp"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <future>
#include <set>
#include <utility>

#include "gpu/memory/exportable.hpp"
#include "gpu/memory/promise.hpp"
#include "gpu/memory/rest.hpp"
#include "gpu/runtime/patience.hpp"
#include "util/process.hpp"

namespace allfold::gpu {
namespace {

using algorithms::Shifts;

static_assert(plan::most_lending_ranks <= Ledger::most_ranks);

/// A peer answers in under a millisecond, unless its process is stopped or stuck in the driver.
constexpr std::chrono::seconds time_to_answer{1};
/// A peer at rest unmaps at once, and ranks that run the same program come to rest together.
constexpr std::chrono::milliseconds time_to_return{100};
constexpr std::chrono::milliseconds time_between_rounds{5};
/// Memory comes back only once peers have unmapped it. This bounds how much may be waiting for that
/// when another loan starts.
constexpr std::size_t most_lingering_bytes = std::size_t{1} << 30U;

struct Lenders {
  std::mutex mutex;
  /// Those whose threads run.
  std::set<std::shared_ptr<Lender>> all;
};

}  // namespace

Lender::Lender(const Setup& setup, const health::Team& team, std::vector<const Sequence*> sequences)
    : gpu_(setup.gpu),
      team_(team),
      has_crew_(setup.placement.crew.size() > 1),
      memory_(setup.bootstrap.share_memory("allfold-loans", Ledger::bytes_for(team.size()))),
      ledger_(memory_->data(), team.rank(), team.size()),
      inbox_(setup.bootstrap),
      borrower_(setup.gpu, ledger_, inbox_),
      sequences_(std::move(sequences)) {}

std::shared_ptr<Lender> Lender::start(const Setup& setup, const health::Team& team,
                                      std::vector<const Sequence*> sequences) {
  const auto lender = std::make_shared<Lender>(setup, team, std::move(sequences));
  const auto attending = std::make_shared<std::promise<void>>();
  const std::future<void> started = attending->get_future();
  start_thread("allfold-loans", [lender, attending] {
    auto& lenders = per_process<Lenders>();
    std::unique_lock lock(lenders.mutex);
    lenders.all.insert(lender);
    lock.unlock();
    lender->ledger_.attend();
    attending->set_value();
    lender->run();
    lender->ledger_.leave();
    lock.lock();
    lenders.all.erase(lender);
  }).detach();
  started.wait();
  return {lender.get(), [lender](Lender* /*same*/) { lender->retire(); }};
}

void Lender::run() {
  for (;;) {
    const std::uint32_t heard = ledger_.rings();
    const bool is_retired = is_retired_;
    Pending pending;
    const bool ran = unless_exiting([&] {
      borrower_.answer(/*refuses=*/is_retired);
      pending = settle(/*may_wait=*/false);
    });
    // Its mappings last as long as the process does, and so must its sign of life.
    if (!ran) {
      for (;;) pause();
    }
    if (is_retired && !pending.any) return;
    ledger_.sleep(heard, pending.any ? std::optional{time_between_rounds} : std::nullopt);
  }
}

void Lender::retire() {
  {
    const std::lock_guard lock(mutex_);
    sequences_.clear();
    is_retired_ = true;
  }
  settle(/*may_wait=*/false);
  ledger_.wake();
}

std::optional<algorithms::LentTask> Lender::offer(const algorithms::Task& task,
                                                  Launcher& launcher) {
  if (!any_allocation_is_promised()) return std::nullopt;
  const bool has_input = task.route.input.only != algorithms::Side::nobody;
  // A rank with nothing to lend goes by its own buffer too: an offer that is declined costs time.
  const auto input = lend(has_input ? task.input : task.output, lends_input(task), launcher);
  if (!input) return std::nullopt;
  const auto output =
      lends_output(task) && !task.in_place ? lend(task.output, true, launcher) : input;
  if (!output) return std::nullopt;
  return with_offer(task, *input, *output);
}

std::optional<Shifts> Lender::lend(const void* data, bool is_used, Launcher& launcher) {
  const std::optional<Allocated> allocation = find_lendable(data);
  const auto promise = allocation ? promise_of(allocation->identity) : nullptr;
  if (!promise) return std::nullopt;
  const bool graph_keeps_it = launcher.is_captured() && !promise->lasts_until_freed;
  // Such a graph's launch takes a second hardware queue, where another rank's could wait for ever.
  if (graph_keeps_it && has_crew_) return std::nullopt;
  Shifts shifts{};
  if (!is_used) return shifts;

  std::unique_lock lock(mutex_);
  const auto known = loans_.find(allocation->identity);
  const bool is_new = known == loans_.end();
  const Loan* const loan = is_new ? post(*allocation, promise->owner) : &known->second;
  if (loan == nullptr) return std::nullopt;
  const int number = loan->number;
  lock.unlock();
  if (is_new) {
    const Clock::time_point deadline = Clock::now() + time_to_answer;
    poll_until(
        [&] { return ledger_.is_answered(number) || team_.failed() || Clock::now() > deadline; },
        [&](Clock::time_point) { ledger_.write_off_absent(); });
  }
  for (int peer = 0; peer < team_.size(); ++peer) {
    if (peer == team_.rank()) continue;
    const std::uintptr_t address = ledger_.answer(number, peer);
    if (address == 0 || address == Ledger::refusal) return std::nullopt;
    shifts[peer] = address - allocation->start;
  }
  launcher.keep(promise, graph_keeps_it);
  return shifts;
}

bool Lender::may_post() const {
  std::size_t lingering = 0;
  for (const Loan& loan : ended_) lingering += loan.bytes;
  return lingering <= most_lingering_bytes && std::ranges::all_of(loans_, [&](const auto& entry) {
           return ledger_.is_answered(entry.second.number);
         });
}

Lender::Loan* Lender::post(const Allocated& allocation, const std::shared_ptr<const void>& owner) {
  Deed deed{.handle = {},
            .process = process_token(),
            .start = allocation.start,
            .bytes = allocation.bytes,
            .descriptor_key = 0};
  const RelaxedCapture relaxed;
  forget_returned();
  if (!may_post() || ledger_.is_full()) return nullptr;
  if (allocation.is_exportable) {
    const Descriptor file = export_allocation(allocation);
    if (!file) return nullptr;
    deed.descriptor_key = random_word() | 1U;
    inbox_.send_to_peers(deed.descriptor_key, file.get());
  } else if (driver().export_ipc(&deed.handle, allocation.start) != CUDA_SUCCESS) {
    return nullptr;
  }
  const std::optional<int> number = ledger_.post(std::bit_cast<Ledger::Ticket>(deed));
  if (!number) return nullptr;
  // If that is the number of one that has been returned since, it is now this loan's.
  std::erase_if(ended_, [&](Loan& loan) {
    if (loan.number == *number) drop_later(gpu_, std::move(loan.owner));
    return loan.number == *number;
  });
  return &(loans_[allocation.identity] = {*number, allocation.bytes, owner});
}

void Lender::forget_returned() {
  std::erase_if(ended_, [&](Loan& loan) {
    const bool is_returned = ledger_.is_returned(loan.number);
    if (is_returned) drop_later(gpu_, std::move(loan.owner));
    return is_returned;
  });
}

bool Lender::end_loans() {
  std::vector<std::uint64_t> over;
  for (auto& [identity, loan] : loans_) {
    const auto promise = is_retired_ ? nullptr : promise_of(identity);
    if (!promise) {
      over.push_back(identity);
    } else if (loan.owner.owner_before(promise->owner) || promise->owner.owner_before(loan.owner)) {
      drop_later(gpu_, std::exchange(loan.owner, promise->owner));
    }
  }
  if (over.empty()) return true;
  // Only now: a launch keeps its promise until its sequence knows of it. When a call ends, peers
  // have finished with its buffers, or its offers are retracted.
  if (!std::ranges::all_of(sequences_, &Sequence::has_finished)) return false;
  ledger_.write_off_absent();
  const Clock::time_point now = Clock::now();
  const bool peers_are_prompt =
      std::ranges::all_of(ended_, [&](const Loan& loan) { return loan.awaited_until > now; });
  bool ended_all = true;
  for (const std::uint64_t identity : over) {
    if (!ledger_.is_answered(loans_.at(identity).number)) {
      ended_all = false;
      continue;
    }
    Loan& loan = ended_.emplace_back(std::move(loans_.extract(identity).mapped()));
    loan.awaited_until = peers_are_prompt ? now + time_to_return : now;
    ledger_.end(loan.number);
  }
  return ended_all;
}

Lender::Pending Lender::settle(bool may_wait) {
  Pending pending;
  {
    const std::lock_guard lock(mutex_);
    if (!ended_.empty()) ledger_.write_off_absent();
    forget_returned();
    pending.any = !end_loans() || !ended_.empty();
    pending.is_imminent = std::ranges::any_of(
        ended_, [now = Clock::now()](const Loan& loan) { return loan.awaited_until > now; });
  }
  pending.any |= !borrower_.give_back(is_retired_, may_wait);
  return pending;
}

void Lender::wake_all() {
  auto& lenders = per_process<Lenders>();
  const std::lock_guard lock(lenders.mutex);
  for (const auto& lender : lenders.all) lender->ledger_.wake();
}

void Lender::settle_all(const Gpu* waited_for) {
  auto& lenders = per_process<Lenders>();
  std::unique_lock lock(lenders.mutex);
  const std::set<std::shared_ptr<Lender>> all = lenders.all;
  lock.unlock();
  const auto is_settled = [&] {
    bool settled = true;
    for (const auto& lender : all)
      settled &= !lender->settle(&lender->gpu_ == waited_for).is_imminent;
    return settled;
  };
  poll_until(is_settled, [](Clock::time_point) {});
}

}  // namespace allfold::gpu
