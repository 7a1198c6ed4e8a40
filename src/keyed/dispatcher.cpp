#include "keyed/dispatcher.hpp"

#include <algorithm>
#include <utility>

namespace allfold::keyed {
namespace {

constexpr std::chrono::milliseconds sweep_period{50};
/// A sleep that overruns by this much means that the process was suspended.
constexpr std::chrono::seconds longest_usual_delay{1};

}  // namespace

Dispatcher::Dispatcher(const Options& options)
    : office_(options), thread_(hire(&office_, "allfold-manager", [this] { serve(); })) {}

Dispatcher::~Dispatcher() {
  ending_ = true;
  office_.bell->ring();
  thread_.join();
  rosters_.clear();
  delegates_.clear();
  office_.close();
  // What the last callbacks have submitted.
  for (std::vector<ArrivalPtr> late; !(late = take_arrivals()).empty();) {
    for (const ArrivalPtr& arrival : late) {
      if (!arrival->is_signal) arrival->finish(&*stopped_);
    }
  }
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
  for (Arrival* at = arrivals_.exchange(nullptr); at != nullptr; at = at->next) {
    // The ones before it are most often its neighbours in a slab.
    __builtin_prefetch(
        reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(at) - 8 * sizeof *at));
    taken.emplace_back(at);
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
}

void Dispatcher::stop(const Fault& fault, Clock::time_point now) {
  if (stopped_) return;
  stopped_ = fault;
  table_.fail_all(nullptr, fault);
  for (Roster& roster : rosters_) roster.abort(fault);
  for (const auto& delegate : delegates_) delegate->abort(fault, now);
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
  auto roster = std::ranges::find_if(
      rosters_, [&](const Roster& known) { return use->sits_in(known.seats()); });
  try {
    if (roster == rosters_.end()) roster = rosters_.emplace(roster, office_, use->seats());
  } catch (const ResourceError&) {
    return office_.fail(*use, current_fault());
  }
  roster->add(std::move(use));
}

void Dispatcher::on_failed(const Use& use, const Arrival* culprit) {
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

void Dispatcher::on_seated(const Use& use) {
  delegate_for(*use.local.communicator_key).offer(use.seats());
}

void Dispatcher::on_stalled(Use& use) {
  delegate_for(*use.local.communicator_key).report_progress(use);
}

}  // namespace allfold::keyed
