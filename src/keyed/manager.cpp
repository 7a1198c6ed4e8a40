#include "allfold/manager.hpp"

#include <pthread.h>

#include <atomic>

#include "allfold/group.hpp"
#include "allfold/system.hpp"
#include "keyed/dispatcher.hpp"

namespace allfold {
namespace {

using keyed::Dispatcher;
using keyed::Kind;

std::atomic<unsigned> forks{0};
[[maybe_unused]] const int fork_counter = pthread_atfork(nullptr, nullptr, [] { ++forks; });

bool is_inherited(const Dispatcher& dispatcher) {
  return dispatcher.generation != forks.load(std::memory_order_relaxed);
}

Dispatcher& usable(Dispatcher& dispatcher) {
  if (!is_inherited(dispatcher)) return dispatcher;
  throw UsageError("this manager belongs to the parent process; a forked child must make its own");
}

/// Checks the options and fills them in, as a communicator that is never set up does.
Options filled_in(const Options& options) {
  group_start();
  struct Discard {
    ~Discard() { group_discard(); }
  } const discard;
  return Communicator(1, 0, UniqueId::generate_local(), options).options();
}

void submit(Dispatcher& dispatcher, Kind kind, bool sends, const Manager::Collective& collective,
            const Manager::Participant& participant, const ReduceOp& op,
            Manager::Callback&& on_done) {
  usable(dispatcher);
  if (!on_done) throw InvalidArgumentError(keyed::words(kind, ": on_done is empty"));
  dispatcher.submit(std::make_unique<keyed::Arrival>(
      kind, sends, collective, participant, op, dispatcher.default_device(), std::move(on_done)));
}

std::future<int> submit(Dispatcher& dispatcher, Kind kind, bool sends,
                        const Manager::Collective& collective,
                        const Manager::Participant& participant, const ReduceOp& op) {
  auto promise = std::make_shared<std::promise<int>>();
  std::future<int> future = promise->get_future();
  submit(dispatcher, kind, sends, collective, participant, op,
         [promise = std::move(promise)](const Manager::Outcome& outcome) {
           if (!outcome.error) return promise->set_value(outcome.rank);
           std::exception_ptr thrown;
           try {
             outcome.error->raise();
           } catch (const Error&) {
             thrown = std::current_exception();
           }
           promise->set_exception(std::move(thrown));
         });
  return future;
}

}  // namespace

Manager::Manager(const Options& options) : dispatcher_(new Dispatcher(filled_in(options))) {
  dispatcher_->generation = forks;
}

Manager::~Manager() {
  Dispatcher* dispatcher = dispatcher_;
  // A forked child has none of the threads.
  if (is_inherited(*dispatcher)) return;
  if (!dispatcher->employs_caller()) {
    delete dispatcher;
    return;
  }
  // A thread cannot wait for itself.
  dispatcher->abort();
  try {
    keyed::hire(nullptr, "allfold-ending", [dispatcher] { delete dispatcher; }).detach();
  } catch (const std::exception&) {
    // Aborted, it only sleeps.
  }
}

void Manager::all_reduce(const Collective& collective, const Participant& participant,
                         const ReduceOp& op, Callback on_done) {
  submit(*dispatcher_, Kind::all_reduce, false, collective, participant, op, std::move(on_done));
}

std::future<int> Manager::all_reduce(const Collective& collective, const Participant& participant,
                                     const ReduceOp& op) {
  return submit(*dispatcher_, Kind::all_reduce, false, collective, participant, op);
}

void Manager::reduce(const Collective& collective, const Participant& participant,
                     const ReduceOp& op, Callback on_done) {
  submit(*dispatcher_, Kind::reduce, false, collective, participant, op, std::move(on_done));
}

std::future<int> Manager::reduce(const Collective& collective, const Participant& participant,
                                 const ReduceOp& op) {
  return submit(*dispatcher_, Kind::reduce, false, collective, participant, op);
}

void Manager::reduce_scatter(const Collective& collective, const Participant& participant,
                             const ReduceOp& op, Callback on_done) {
  submit(*dispatcher_, Kind::reduce_scatter, false, collective, participant, op,
         std::move(on_done));
}

std::future<int> Manager::reduce_scatter(const Collective& collective,
                                         const Participant& participant, const ReduceOp& op) {
  return submit(*dispatcher_, Kind::reduce_scatter, false, collective, participant, op);
}

void Manager::all_gather(const Collective& collective, const Participant& participant,
                         Callback on_done) {
  submit(*dispatcher_, Kind::all_gather, false, collective, participant, {}, std::move(on_done));
}

std::future<int> Manager::all_gather(const Collective& collective, const Participant& participant) {
  return submit(*dispatcher_, Kind::all_gather, false, collective, participant, {});
}

void Manager::all_to_all(const Collective& collective, const Participant& participant,
                         Callback on_done) {
  submit(*dispatcher_, Kind::all_to_all, false, collective, participant, {}, std::move(on_done));
}

std::future<int> Manager::all_to_all(const Collective& collective, const Participant& participant) {
  return submit(*dispatcher_, Kind::all_to_all, false, collective, participant, {});
}

void Manager::broadcast_send(const Collective& collective, const Participant& participant,
                             Callback on_done) {
  submit(*dispatcher_, Kind::broadcast, true, collective, participant, {}, std::move(on_done));
}

std::future<int> Manager::broadcast_send(const Collective& collective,
                                         const Participant& participant) {
  return submit(*dispatcher_, Kind::broadcast, true, collective, participant, {});
}

void Manager::broadcast_recv(const Collective& collective, const Participant& participant,
                             Callback on_done) {
  submit(*dispatcher_, Kind::broadcast, false, collective, participant, {}, std::move(on_done));
}

std::future<int> Manager::broadcast_recv(const Collective& collective,
                                         const Participant& participant) {
  return submit(*dispatcher_, Kind::broadcast, false, collective, participant, {});
}

void Manager::signal_ready(std::string_view key) {
  usable(*dispatcher_).submit(std::make_unique<keyed::Arrival>(key));
}

void Manager::abort() {
  if (!is_inherited(*dispatcher_)) dispatcher_->abort();
}

}  // namespace allfold
