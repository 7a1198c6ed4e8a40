#include "keyed/dispatcher.hpp"

#include <algorithm>
#include <new>
#include <utility>

namespace allfold::keyed {
namespace {

constexpr std::chrono::milliseconds sweep_period{50};
/// A sleep that overruns by this much means that the process was suspended.
constexpr std::chrono::seconds longest_usual_delay{1};
/// Beyond these, the idle ones that were used longest ago are freed.
constexpr std::size_t most_kept_pools = 32;

/// Fails and frees a list of submissions on this thread, which takes no memory.
void finish_all(KeyedSubmission* newest, const Fault& fault) noexcept {
  while (newest != nullptr) {
    const SubmissionPtr submission(std::exchange(newest, newest->next));
    submission->finish(&fault);
  }
}

}  // namespace

Dispatcher::Dispatcher(const Options& options)
    : context_(options),
      thread_(start_manager_thread(&context_, "allfold-manager", [this] { serve(); })) {}

Dispatcher::~Dispatcher() {
  ending_ = true;
  context_.wake_event->notify();
  thread_.join();
  pools_.clear();
  retired_pools_.clear();
  agents_.clear();
  context_.close();
  // What the last callbacks have submitted.
  while (KeyedSubmission* late = submissions_.exchange(nullptr)) finish_all(late, *stopped_);
}

void Dispatcher::submit(SubmissionPtr submission) {
  KeyedSubmission* newest = submission.release();
  KeyedSubmission* previous = submissions_.load(std::memory_order_relaxed);
  do {
    newest->next = previous;
  } while (!submissions_.compare_exchange_weak(previous, newest));
  if (previous == nullptr) context_.wake_event->notify();
}

void Dispatcher::abort() {
  aborted_ = true;
  context_.wake_event->notify();
}

std::vector<SubmissionPtr> Dispatcher::take_submissions() {
  std::vector<SubmissionPtr> taken;
  KeyedSubmission* at = submissions_.exchange(nullptr);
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
    if (ending && std::ranges::none_of(agents_, &NodeAgent::closing)) return;
    if (table_.idle() && std::ranges::all_of(agents_, &NodeAgent::idle)) {
      context_.wake_event->wait();
      continue;
    }
    const Clock::time_point due = std::max(next_sweep, Clock::now());
    context_.wake_event->wait(due);
    if (const Clock::duration delay = Clock::now() - due; delay > longest_usual_delay)
      suspended += delay;
  }
}

void Dispatcher::work(Clock::time_point now, bool sweep) {
  // In this order, so that nothing that was submitted after an abort runs.
  std::vector<SubmissionPtr> submissions = take_submissions();
  if (!stopped_ && (aborted_ || ending_)) {
    stop({ErrorKind::aborted, aborted_ ? "the manager was aborted" : "the manager was destroyed"},
         now);
  }
  for (SubmissionPtr& submission : submissions) {
    if (&submissions.back() - &submission >= 4)
      prefetch((&submission)[4].get(), sizeof(KeyedSubmission));
    if (!stopped_) {
      table_.add(std::move(submission), now);
      keep_failures_in_budget();
    } else if (!submission->is_signal) {
      context_.fail(*submission, *stopped_);
    }
  }
  for (BatchWorkerPool& pool : pools_) pool.flush();
  if (sweep) table_.sweep(now);
  for (std::size_t i = 0; i < agents_.size(); ++i) {
    if (sweep) agents_[i]->sweep(now);
    agents_[i]->advance(now);
  }
  keep_failures_in_budget();
  std::erase_if(agents_, std::mem_fn(&NodeAgent::is_disposable));
  std::erase_if(retired_pools_, std::mem_fn(&BatchWorkerPool::has_ended));
}

void Dispatcher::keep_failures_in_budget() {
  if (!context_.failures.retire_oldest()) return;
  table_.forget_retired();
  for (const auto& agent : agents_) agent->forget_retired();
  std::erase_if(agents_, std::mem_fn(&NodeAgent::is_disposable));
}

void Dispatcher::stop(Fault fault, Clock::time_point now) noexcept {
  if (stopped_) return;
  stopped_ = std::move(fault);
  table_.fail_all(nullptr, *stopped_);
  for (BatchWorkerPool& pool : pools_) pool.abort(*stopped_);
  for (const auto& agent : agents_) agent->abort(*stopped_, now);
}

BatchWorkerPool& Dispatcher::pool_for(const KeyUse& use) {
  auto pool = std::ranges::find_if(
      pools_, [&](const BatchWorkerPool& known) { return use.has_layout(known.layout()); });
  if (pool == pools_.end()) {
    for (std::size_t i = pools_.size(); i-- > 0 && pools_.size() >= most_kept_pools;) {
      if (!pools_[i].idle()) continue;
      retired_pools_.emplace_back(std::move(pools_[i])).retire();
      pools_.erase(pools_.begin() + static_cast<std::ptrdiff_t>(i));
    }
    pool = pools_.emplace(pools_.end(), context_, use.layout());
  }
  std::rotate(pools_.begin(), pool, pool + 1);
  return pools_.front();
}

NodeAgent& Dispatcher::agent_for(const UniqueId& communicator_key) {
  const auto found = std::ranges::find(agents_, communicator_key, &NodeAgent::communicator_key);
  if (found != agents_.end()) return **found;
  return *agents_.emplace_back(std::make_unique<NodeAgent>(context_, table_, communicator_key));
}

void Dispatcher::on_ready(UsePtr use) {
  if (use->spans_nodes()) {
    NodeAgent& agent = agent_for(*use->local.communicator_key);
    return agent.submit(std::move(use));
  }
  BatchWorkerPool* pool = nullptr;
  try {
    pool = &pool_for(*use);
  } catch (const ResourceError&) {
    return context_.fail(*use, current_fault());
  }
  pool->add(std::move(use));
}

void Dispatcher::on_failed(const KeyUse& use, const KeyedSubmission* culprit) {
  // Every node refuses such a key by itself, and a report could hold only the start of it.
  if (use.key.size() > longest_key) return;
  const auto report = [&](const UniqueId& communicator_key, std::optional<std::size_t> reported) {
    auto failure = std::make_unique<KeyUse>();
    failure->key = use.key;
    failure->ticket = use.ticket;
    failure->reported = reported;
    failure->fault = use.fault;
    agent_for(communicator_key).submit(std::move(failure));
  };
  const UniqueId* own = use.spans_nodes() ? use.local.communicator_key.get() : nullptr;
  if (own != nullptr) report(*own, use.reported);
  // Either side of a conflict may be the one that the other nodes agree with.
  if (culprit == nullptr || culprit->local.size >= culprit->request.size) return;
  const UniqueId* other = culprit->local.communicator_key.get();
  if (other != nullptr && (own == nullptr || *own != *other)) report(*other, std::nullopt);
}

void Dispatcher::on_layout_known(const UniqueId& communicator_key, NodeLayout layout) {
  agent_for(communicator_key).offer(std::move(layout));
}

void Dispatcher::on_stalled(KeyUse& use) {
  const auto found =
      std::ranges::find(agents_, *use.local.communicator_key, &NodeAgent::communicator_key);
  if (found != agents_.end()) (*found)->report_progress(use);
}

}  // namespace allfold::keyed
