// Keyed collectives. The manager's threads never take the GIL: they queue each outcome, and a
// Python thread takes them in bulk.
#include "allfold/manager.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>
#include <new>

#include "call.hpp"

namespace allfold::python {
namespace {

class OutcomeQueue {
 public:
  struct QueuedOutcome {
    std::uint64_t token = 0;
    Manager::Outcome outcome{};
  };

  /// Stands for an error that there is no memory for. Copies share its text.
  const ResourceError spare_error{"the manager ran out of memory"};

  /// `entry` was made with its participant, so that no shortage of memory can lose the outcome.
  void put(std::list<QueuedOutcome>& entry, const Manager::Outcome& outcome) {
    try {
      entry.front().outcome = outcome;
    } catch (const std::bad_alloc&) {
      entry.front().outcome = {outcome.rank, spare_error};
    }
    const std::lock_guard lock(mutex_);
    entries_.splice(entries_.end(), entry);
    changed_.notify_one();
  }

  void close() {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    changed_.notify_one();
  }

  /// Waits for some. Empty once no more can come.
  std::list<QueuedOutcome> take() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return closed_ || !entries_.empty(); });
    return std::exchange(entries_, {});
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<QueuedOutcome> entries_;
  bool closed_ = false;
};

/// The object behind `allfold.Manager`. A call shares in the manager while it is without the GIL.
class ManagerHandle {
 public:
  explicit ManagerHandle(const Options& options) {
    // In a forked child the lock may be held for ever, and the condition has a waiter that is not
    // there, so both are left alone.
    const auto is_own = [process = getpid()] { return getpid() == process; };
    outcomes_ = std::shared_ptr<OutcomeQueue>(new OutcomeQueue, [is_own](OutcomeQueue* outcomes) {
      if (is_own()) delete outcomes;
    });
    manager_ = std::shared_ptr<Manager>(new Manager(options),
                                        [is_own, outcomes = outcomes_](Manager* manager) {
                                          delete manager;
                                          if (is_own()) outcomes->close();
                                        });
  }

  /// Runs `work(manager)` without the GIL. False once it has been destroyed.
  template <class Work>
  bool use(Work&& work) {
    std::shared_ptr<Manager> shared = manager_;
    if (!shared) return false;
    without_gil([&] { work(*std::exchange(shared, nullptr)); });
    return true;
  }

  void destroy() {
    std::shared_ptr<Manager> last = std::move(manager_);
    without_gil([&] { last.reset(); });
  }

  [[nodiscard]] Manager::Callback callback(std::uint64_t token) const {
    return [outcomes = outcomes_.get(), entry = std::list<OutcomeQueue::QueuedOutcome>{{token}}](
               const Manager::Outcome& outcome) mutable { outcomes->put(entry, outcome); };
  }

  /// If it runs out of memory, it loses no outcome, and the next try needs less.
  nb::list take() {
    constexpr std::size_t most_at_once = 256;
    if (taken_.empty()) taken_ = without_gil([&] { return outcomes_->take(); });
    const auto end = std::next(taken_.begin(), std::min(taken_.size(), most_at_once));
    try {
      nb::list some;
      for (auto entry = taken_.begin(); entry != end; ++entry)
        some.append(nb::make_tuple(entry->token, entry->outcome.rank, failure_of(entry->outcome)));
      taken_.erase(taken_.begin(), end);
      return some;
    } catch (const std::exception&) {
      for (OutcomeQueue::QueuedOutcome& entry : taken_) {
        if (entry.outcome.error) entry.outcome.error = outcomes_->spare_error;
      }
      throw;
    }
  }

 private:
  static nb::object failure_of(const Manager::Outcome& outcome) {
    const std::optional<Error>& error = outcome.error;
    if (!error) return nb::none();
    return nb::make_tuple(static_cast<int>(error->kind()), to_text(error->what()), error->ranks());
  }

  std::shared_ptr<OutcomeQueue> outcomes_;
  std::list<OutcomeQueue::QueuedOutcome> taken_;
  std::shared_ptr<Manager> manager_;
};

std::optional<int> to_optional_int(nb::handle value, const char* name) {
  return value.is_none() ? std::nullopt : std::optional{to_int(value, name)};
}

std::string to_key(nb::handle key) {
  // nanobind's conversion to a string aborts if memory is out.
  std::string_view text;
  if (!nb::try_cast(key, text)) refuse("key", key, "a string");
  return std::string{text};
}

/// `common` is (key, nranks, local_nranks, communicator key, root, wait_for_ready).
Manager::Collective to_collective(const nb::tuple& common) {
  Manager::Collective collective{.key = to_key(common[0]),
                                 .size = to_int(common[1], "nranks"),
                                 .local_size = to_optional_int(common[2], "local_nranks"),
                                 .root = to_optional_int(common[4], "root"),
                                 .wait_for_ready = nb::cast<bool>(common[5])};
  if (!common[3].is_none())
    collective.communicator_key = UniqueId::from_hex(nb::cast<std::string_view>(common[3]));
  return collective;
}

/// Adds what must stay alive to `held`.
bool submit(ManagerHandle& handle, std::uint64_t token, nb::list held, const std::string& call,
            const nb::tuple& common, nb::handle sendbuf, nb::handle recvbuf, nb::handle op,
            nb::handle rank, int gpu, nb::handle stream) {
  const Manager::Collective collective = to_collective(common);
  Manager::Participant self{.rank = to_optional_int(rank, "rank"),
                            .device = gpu < 0 ? Device::cpu() : Device::cuda(gpu)};
  ArgumentReader arguments{*self.device, stream};
  const bool receives = call == "broadcast" && sendbuf.is_none();
  const bool may_lack_output = call == "reduce" || (call == "broadcast" && !receives);
  if (!receives) self.input = arguments.input(sendbuf);
  if (!may_lack_output || !recvbuf.is_none()) self.output = arguments.output(recvbuf);
  const bool reduces = call.find("reduce") != std::string::npos;
  const ReduceOp how = reduces ? arguments.op(op) : ReduceOp{};
  if (call == "all_to_all") arguments.check_even_pieces(self.input, std::max(collective.size, 1));
  self.stream = arguments.stream();
  for (const nb::object& owner : arguments.owners()) held.append(owner);

  return handle.use([&](Manager& manager) {
    Manager::Callback done = handle.callback(token);
    if (call == "all_reduce") return manager.all_reduce(collective, self, how, std::move(done));
    if (call == "reduce") return manager.reduce(collective, self, how, std::move(done));
    if (reduces) return manager.reduce_scatter(collective, self, how, std::move(done));
    if (call == "all_gather") return manager.all_gather(collective, self, std::move(done));
    if (call == "all_to_all") return manager.all_to_all(collective, self, std::move(done));
    if (receives) return manager.broadcast_recv(collective, self, std::move(done));
    manager.broadcast_send(collective, self, std::move(done));
  });
}

}  // namespace

void bind_manager(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<ManagerHandle>(module, "ManagerHandle")
      .def(nb::init<const Options&>())
      .def("submit", submit, any, any, any, any, any, any, any, any, any, any)
      .def("take", &ManagerHandle::take)
      .def(
          "signal_ready",
          [](ManagerHandle& handle, nb::handle key) {
            handle.use([text = to_key(key)](Manager& manager) { manager.signal_ready(text); });
          },
          any)
      .def("abort",
           [](ManagerHandle& handle) { handle.use([](Manager& manager) { manager.abort(); }); })
      .def("destroy", &ManagerHandle::destroy);
}

}  // namespace allfold::python
