#include "allfold/manager.hpp"

#include <new>

#include "allfold/system.hpp"
#include "keyed/dispatcher.hpp"

namespace allfold {
namespace {

using keyed::Dispatcher;
using keyed::KeyedKind;

Dispatcher& usable(Dispatcher& dispatcher) {
  if (!dispatcher.is_inherited()) return dispatcher;
  throw UsageError("this manager belongs to the parent process; a forked child must make its own");
}

template <class Body>
auto or_resource_error(Body body) {
  try {
    return body();
  } catch (const std::bad_alloc&) {
    throw ResourceError(keyed::spare_error());
  }
}

/// One for all futures that fail when memory is out, since the runtime's reserve holds only a few.
const std::exception_ptr& spare_exception() {
  static const auto* thrown = new std::exception_ptr(std::make_exception_ptr(keyed::spare_error()));
  return *thrown;
}

void submit(Dispatcher& dispatcher, KeyedKind kind, bool sends,
            const Manager::Collective& collective, const Manager::Participant& participant,
            const ReduceOp& op, Manager::Callback&& on_done) {
  usable(dispatcher);
  if (!on_done) throw InvalidArgumentError(concat(kind, ": on_done is empty"));
  dispatcher.submit(or_resource_error([&] {
    return std::make_unique<keyed::KeyedSubmission>(
        kind, sends, collective, participant, op, dispatcher.default_device(), std::move(on_done));
  }));
}

std::exception_ptr as_exception(const Error& error) noexcept {
  try {
    // On a full heap the exception would take some of the runtime's reserve, for as long as the
    // future lives. The margin is for what other threads allocate meanwhile.
    constexpr std::size_t margin = 256 << 10;
    ::operator delete(::operator new(margin));
    error.raise();
  } catch (const Error&) {
    return std::current_exception();
  } catch (const std::bad_alloc&) {
    return spare_exception();
  }
}

std::future<int> submit(Dispatcher& dispatcher, KeyedKind kind, bool sends,
                        const Manager::Collective& collective,
                        const Manager::Participant& participant, const ReduceOp& op) {
  return or_resource_error([&] {
    auto promise = std::make_shared<std::promise<int>>();
    std::future<int> future = promise->get_future();
    try {
      submit(dispatcher, kind, sends, collective, participant, op,
             [promise](const Manager::Outcome& outcome) {
               if (!outcome.error) return promise->set_value(outcome.rank);
               promise->set_exception(as_exception(*outcome.error));
             });
    } catch (...) {
      // A promise that is dropped makes an exception of its own, or ends the process if it cannot.
      promise->set_exception(spare_exception());
      throw;
    }
    return future;
  });
}

Dispatcher* make_dispatcher(const Options& options) {
  // While there is memory.
  spare_exception();
  return or_resource_error([&] {
    // A communicator that is never set up checks the options and fills them in.
    Options filled;
    keyed::check_only(
        [&] { filled = Communicator(1, 0, UniqueId::generate_local(), options).options(); });
    return new Dispatcher(filled);
  });
}

}  // namespace

Manager::Manager(const Options& options) : dispatcher_(make_dispatcher(options)) {}

Manager::~Manager() {
  Dispatcher* dispatcher = dispatcher_;
  // A forked child has none of the threads.
  if (dispatcher->is_inherited()) return;
  if (!dispatcher->owns_this_thread()) {
    delete dispatcher;
    return;
  }
  // A thread cannot wait for itself.
  dispatcher->abort();
  try {
    keyed::start_manager_thread(nullptr, "allfold-ending", [dispatcher] {
      delete dispatcher;
    }).detach();
  } catch (const std::exception&) {
    // Aborted, it only sleeps.
  }
}

void Manager::all_reduce(const Collective& collective, const Participant& participant,
                         const ReduceOp& op, Callback on_done) {
  submit(*dispatcher_, KeyedKind::all_reduce, false, collective, participant, op,
         std::move(on_done));
}

std::future<int> Manager::all_reduce(const Collective& collective, const Participant& participant,
                                     const ReduceOp& op) {
  return submit(*dispatcher_, KeyedKind::all_reduce, false, collective, participant, op);
}

void Manager::reduce(const Collective& collective, const Participant& participant,
                     const ReduceOp& op, Callback on_done) {
  submit(*dispatcher_, KeyedKind::reduce, false, collective, participant, op, std::move(on_done));
}

std::future<int> Manager::reduce(const Collective& collective, const Participant& participant,
                                 const ReduceOp& op) {
  return submit(*dispatcher_, KeyedKind::reduce, false, collective, participant, op);
}

void Manager::reduce_scatter(const Collective& collective, const Participant& participant,
                             const ReduceOp& op, Callback on_done) {
  submit(*dispatcher_, KeyedKind::reduce_scatter, false, collective, participant, op,
         std::move(on_done));
}

std::future<int> Manager::reduce_scatter(const Collective& collective,
                                         const Participant& participant, const ReduceOp& op) {
  return submit(*dispatcher_, KeyedKind::reduce_scatter, false, collective, participant, op);
}

void Manager::all_gather(const Collective& collective, const Participant& participant,
                         Callback on_done) {
  submit(*dispatcher_, KeyedKind::all_gather, false, collective, participant, {},
         std::move(on_done));
}

std::future<int> Manager::all_gather(const Collective& collective, const Participant& participant) {
  return submit(*dispatcher_, KeyedKind::all_gather, false, collective, participant, {});
}

void Manager::all_to_all(const Collective& collective, const Participant& participant,
                         Callback on_done) {
  submit(*dispatcher_, KeyedKind::all_to_all, false, collective, participant, {},
         std::move(on_done));
}

std::future<int> Manager::all_to_all(const Collective& collective, const Participant& participant) {
  return submit(*dispatcher_, KeyedKind::all_to_all, false, collective, participant, {});
}

void Manager::broadcast_send(const Collective& collective, const Participant& participant,
                             Callback on_done) {
  submit(*dispatcher_, KeyedKind::broadcast, true, collective, participant, {}, std::move(on_done));
}

std::future<int> Manager::broadcast_send(const Collective& collective,
                                         const Participant& participant) {
  return submit(*dispatcher_, KeyedKind::broadcast, true, collective, participant, {});
}

void Manager::broadcast_recv(const Collective& collective, const Participant& participant,
                             Callback on_done) {
  submit(*dispatcher_, KeyedKind::broadcast, false, collective, participant, {},
         std::move(on_done));
}

std::future<int> Manager::broadcast_recv(const Collective& collective,
                                         const Participant& participant) {
  return submit(*dispatcher_, KeyedKind::broadcast, false, collective, participant, {});
}

void Manager::signal_ready(std::string_view key) {
  if (key.size() > keyed::longest_key)
    throw InvalidArgumentError("signal_ready: " + keyed::key_is_too_long(key));
  usable(*dispatcher_).submit(or_resource_error([&] {
    return std::make_unique<keyed::KeyedSubmission>(key);
  }));
}

void Manager::abort() {
  if (!dispatcher_->is_inherited()) dispatcher_->abort();
}

}  // namespace allfold
