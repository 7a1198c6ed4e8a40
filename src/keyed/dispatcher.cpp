#include "keyed/dispatcher.hpp"

#include <algorithm>
#include <functional>
#include <new>
#include <utility>

namespace allfold::keyed {
namespace {

constexpr std::chrono::milliseconds sweep_period{50};
/// A sleep that overruns by this much means that the process was suspended.
constexpr std::chrono::seconds longest_usual_delay{1};
/// Beyond these, the idle ones that were used longest ago are freed.
constexpr std::size_t most_kept_rosters = 32;

/// Fails and frees a list of arrivals on this thread, which takes no memory.
void finish_all(Arrival* newest, const Fault& fault) noexcept {
  while (newest != nullptr) ArrivalPtr {
      std::exchange(newest, newest->next)
      } -> finish(&fault);
}

}  // namespace

Dispatcher::Dispatcher(const Options& options)
    : office_(options), thread_(hire(&office_, "allfold-manager", [this] { serve(); })) {}

Dispatcher::~Dispatcher() {
  ending_ = true;
  office_.bell->ring();
  thread_.join();
  rosters_.clear();
  retired_rosters_.clear();
  delegates_.clear();
  office_.close();
  // What the last callbacks have submitted.
  while (Arrival* late = arrivals_.exchange(nullptr)) finish_all(late, *stopped_);
}

void Dispatcher::submit(ArrivalPtr arrival) {
  Arrival* newest = arrival.release();
  Arrival* previous = arrivals_.load(std::memory_order_relaxed);
  do {
    newest->next = previous;
  } while (!arrivals_.compare_exchange_weak(previous, newest));
  if (previous == nullptr) office_.bell->ring();
}

void Dispatcher::abort() {
  aborted_ = true;
  office_.bell->ring();
}

std::vector<ArrivalPtr> Dispatcher::take_arrivals() {
  std::vector<ArrivalPtr> taken;
  Arrival* at = arrivals_.exchange(nullptr);
  try {
    for (; at != nullptr; at = at->next) {
      // The ones before it are most often its neighbours in a slab.
      __builtin_prefetch(
          reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(at) - 8 * sizeof *at));
      taken.emplace_back(at);
    }
  } catch (const std::bad_alloc&) {
    finish_all(at, out_of_memory());
    throw;
  }
  std::ranges::reverse(taken);
  return taken;
}

void Dispatcher::serve() {
  // Deadlines are on a clock that stands while the process is suspended.
  Clock::duration suspended{};
  Clock::time_point next_sweep;
  for (;;) {
    const bool ending = ending_;
    const Clock::time_point now = Clock::now();
    const bool sweep = now >= next_sweep;
    if (sweep) next_sweep = now + sweep_period;
    try {
      work(now - suspended, sweep);
    } catch (...) {
      stop(current_fault(), now - suspended);
      // Parting takes memory too, and the other nodes will see this one leave.
      if (ending) return;
    }
    if (ending && std::ranges::none_of(delegates_, &Delegate::parting)) return;
    if (table_.idle() && std::ranges::all_of(delegates_, &Delegate::idle)) {
      office_.bell->wait();
      continue;
    }
    const Clock::time_point due = std::max(next_sweep, Clock::now());
    office_.bell->wait(due);
    if (const Clock::duration delay = Clock::now() - due; delay > longest_usual_delay)
      suspended += delay;
  }
}

void Dispatcher::work(Clock::time_point now, bool sweep) {
  // In this order, so that nothing that was submitted after an abort runs.
  std::vector<ArrivalPtr> arrivals = take_arrivals();
  if (!stopped_ && (aborted_ || ending_)) {
    stop({ErrorKind::aborted, aborted_ ? "the manager was aborted" : "the manager was destroyed"},
         now);
  }
  for (ArrivalPtr& arrival : arrivals) {
    if (&arrivals.back() - &arrival >= 4) prefetch((&arrival)[4].get(), sizeof(Arrival));
    if (!stopped_) {
      table_.add(std::move(arrival), now);
      keep_failures_in_budget();
    } else if (!arrival->is_signal) {
      office_.fail(*arrival, *stopped_);
    }
  }
  for (Roster& roster : rosters_) roster.flush();
  if (sweep) table_.sweep(now);
  for (std::size_t i = 0; i < delegates_.size(); ++i) {
    if (sweep) delegates_[i]->sweep(now);
    delegates_[i]->advance(now);
  }
  keep_failures_in_budget();
  std::erase_if(delegates_, std::mem_fn(&Delegate::is_spent));
  std::erase_if(retired_rosters_, std::mem_fn(&Roster::has_ended));
}

void Dispatcher::keep_failures_in_budget() {
  if (!office_.failures.retire_oldest()) return;
  table_.forget_retired();
  for (const auto& delegate : delegates_) delegate->forget_retired();
  std::erase_if(delegates_, std::mem_fn(&Delegate::is_spent));
}

void Dispatcher::stop(Fault fault, Clock::time_point now) noexcept {
  if (stopped_) return;
  stopped_ = std::move(fault);
  table_.fail_all(nullptr, *stopped_);
  for (Roster& roster : rosters_) roster.abort(*stopped_);
  for (const auto& delegate : delegates_) delegate->abort(*stopped_, now);
}

Roster& Dispatcher::roster_for(const Use& use) {
  auto roster = std::ranges::find_if(
      rosters_, [&](const Roster& known) { return use.sits_in(known.seats()); });
  if (roster == rosters_.end()) {
    for (std::size_t i = rosters_.size(); i-- > 0 && rosters_.size() >= most_kept_rosters;) {
      if (!rosters_[i].idle()) continue;
      retired_rosters_.emplace_back(std::move(rosters_[i])).retire();
      rosters_.erase(rosters_.begin() + static_cast<std::ptrdiff_t>(i));
    }
    roster = rosters_.emplace(rosters_.end(), office_, use.seats());
  }
  std::rotate(rosters_.begin(), roster, roster + 1);
  return rosters_.front();
}

Delegate& Dispatcher::delegate_for(const UniqueId& communicator_key) {
  const auto found = std::ranges::find(delegates_, communicator_key, &Delegate::communicator_key);
  if (found != delegates_.end()) return **found;
  return *delegates_.emplace_back(std::make_unique<Delegate>(office_, table_, communicator_key));
}

void Dispatcher::on_ready(UsePtr use) {
  if (use->spans_nodes()) {
    Delegate& delegate = delegate_for(*use->local.communicator_key);
    return delegate.propose(std::move(use));
  }
  Roster* roster = nullptr;
  try {
    roster = &roster_for(*use);
  } catch (const ResourceError&) {
    return office_.fail(*use, current_fault());
  }
  roster->add(std::move(use));
}

void Dispatcher::on_failed(const Use& use, const Arrival* culprit) {
  // Every node refuses such a key by itself, and a report could hold only the start of it.
  if (use.key.size() > longest_key) return;
  const auto tell = [&](const UniqueId& communicator_key, std::optional<std::size_t> reported) {
    auto news = std::make_unique<Use>();
    news->key = use.key;
    news->ticket = use.ticket;
    news->reported = reported;
    news->fault = use.fault;
    delegate_for(communicator_key).propose(std::move(news));
  };
  const UniqueId* own = use.spans_nodes() ? use.local.communicator_key.get() : nullptr;
  if (own != nullptr) tell(*own, use.reported);
  // Either side of a conflict may be the one that the other nodes agree with.
  if (culprit == nullptr || culprit->local.size >= culprit->claim.size) return;
  const UniqueId* other = culprit->local.communicator_key.get();
  if (other != nullptr && (own == nullptr || *own != *other)) tell(*other, std::nullopt);
}

void Dispatcher::on_seated(const UniqueId& communicator_key, Seats seats) {
  delegate_for(communicator_key).offer(std::move(seats));
}

void Dispatcher::on_stalled(Use& use) {
  const auto found =
      std::ranges::find(delegates_, *use.local.communicator_key, &Delegate::communicator_key);
  if (found != delegates_.end()) (*found)->report_progress(use);
}

}  // namespace allfold::keyed
