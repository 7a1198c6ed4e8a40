#include "multihost/backend.hpp"

#include <cstdlib>
#include <set>

#include "core/failure.hpp"
#include "multihost/set_up.hpp"
#include "util/back_off.hpp"
#include "util/process.hpp"

namespace allfold::multihost {
namespace {

struct OpenBackends {
  std::mutex mutex;
  std::set<MultihostBackend*> backends;
};

/// A program that ends without destroying its communicators has left them; it has not died.
void leave_all() {
  auto& open = per_process<OpenBackends>();
  const std::lock_guard lock(open.mutex);
  for (MultihostBackend* backend : open.backends) backend->leave();
}

// Registered on loading, so that it runs after the handlers of the program itself.
[[maybe_unused]] const int leave_at_exit = std::atexit(leave_all);

std::shared_ptr<Completion> submit_all(std::span<const Submission> calls) {
  auto completion = std::make_shared<Completion>(calls.size());
  for (const Submission& submission : calls)
    backend_of<MultihostBackend>(submission).engine.submit(*submission.call, completion);
  return completion;
}

void stop_all(std::span<const Submission> calls, const std::exception_ptr& thrown) {
  for (const Submission& submission : calls) {
    MultihostEngine& engine = backend_of<MultihostBackend>(submission).engine;
    const int rank = engine.monitor().rank();
    if (calls.size() == 1) {
      engine.give_up(as_seen_by_peers(thrown, rank));
    } else {
      engine.give_up(in_group_with(thrown, rank));
    }
    submission.backend->notice_failure();
  }
}

}  // namespace

MultihostBackend::MultihostBackend(bootstrap::Bootstrap& bootstrap, health::Monitor& monitor,
                                   const Options& options, const Settings& settings,
                                   std::unique_ptr<Reducer> reducer)
    : Backend(options.device->is_cpu() ? BackendKind::cpu_across_hosts
                                       : BackendKind::gpu_across_hosts),
      gossip(monitor, bootstrap, settings),
      engine(
          make_context(bootstrap, gossip.peers(), monitor, options, settings, std::move(reducer))) {
  try {
    gossip.start(
        {[this] { engine.progress_while_idle(); }, [this] { return engine.stop_counting(); }});
    poll_until(BackOff::every(std::chrono::microseconds{200}), [&] {
      bootstrap.check();
      return gossip.linked();
    });
    auto& open = per_process<OpenBackends>();
    const std::lock_guard lock(open.mutex);
    open.backends.insert(this);
  } catch (...) {
    bootstrap.fail(as_seen_by_peers(std::current_exception(), bootstrap.rank()));
    gossip.leave();
    throw;
  }
}

MultihostBackend::~MultihostBackend() {
  background.finish();
  auto& open = per_process<OpenBackends>();
  std::unique_lock lock(open.mutex);
  open.backends.erase(this);
  lock.unlock();
  leave();
}

void MultihostBackend::leave() {
  engine.close();
  gossip.leave();
}

void MultihostBackend::run(const Call& call) {
  const Submission submission{this, &call};
  run_group({&submission, 1});
}

void MultihostBackend::split(const health::SplitRequest& request) {
  using health::ColorAndKey;
  health::Monitor& monitor = engine.monitor();
  health::split(monitor, request, &gossip, [&](ColorAndKey own) {
    // Memory that a GPU's copies can reach too.
    const auto memory = engine.reducer().allocate(monitor.size() * sizeof own);
    const std::span all(reinterpret_cast<ColorAndKey*>(memory.get()), monitor.size());
    all[monitor.rank()] = own;
    // It travels as an all-gather, and is compared as a split.
    run({.kind = CallKind::all_gather,
         .input = memory.get() + monitor.rank() * sizeof own,
         .output = memory.get(),
         .count = sizeof own,
         .signature = request.call.signature,
         .number = request.call.number});
    return std::vector(all.begin(), all.end());
  });
}

void MultihostBackend::drain() {
  try {
    drive(std::array{&engine}, [&] { return !engine.busy(); });
  } catch (...) {
    engine.give_up(as_seen_by_peers(std::current_exception(), engine.monitor().rank()));
    throw;
  }
}

std::unique_ptr<Backend> make_backend(bootstrap::Bootstrap& bootstrap, health::Monitor& monitor,
                                      const Options& options, const Settings& settings,
                                      std::unique_ptr<Reducer> reducer) {
  return std::make_unique<MultihostBackend>(bootstrap, monitor, options, settings,
                                            std::move(reducer));
}

void MultihostBackend::end_call(const Call& call, bool throws) noexcept {
  const health::Monitor& monitor = engine.monitor();
  if (throws && monitor.failed())
    engine.reducer().discard_output(call, monitor.rank(), monitor.size());
}

void MultihostBackend::run_group(std::span<const Submission> calls) {
  std::vector<MultihostEngine*> engines;
  for (const Submission& submission : calls) {
    if (std::ranges::count(engines, &backend_of<MultihostBackend>(submission).engine) == 0)
      engines.push_back(&backend_of<MultihostBackend>(submission).engine);
  }
  try {
    const std::shared_ptr<Completion> completion = submit_all(calls);
    drive(engines, [&] {
      if (completion->done()) return true;
      // One communicator's failure ends the others' calls too.
      for (const MultihostEngine* engine : engines) {
        if (engine->has_given_up()) engine->monitor().throw_if_failed();
      }
      return false;
    });
    completion->wait_until({});
  } catch (...) {
    stop_all(calls, std::current_exception());
    throw;
  }
}

std::shared_ptr<Completion> MultihostBackend::start_group(std::span<const Submission> calls) {
  if (kind() == BackendKind::gpu_across_hosts) return Backend::start_group(calls);
  try {
    std::shared_ptr<Completion> completion = submit_all(calls);
    for (const Submission& submission : calls)
      backend_of<MultihostBackend>(submission).background.wake();
    return completion;
  } catch (...) {
    stop_all(calls, std::current_exception());
    throw;
  }
}

}  // namespace allfold::multihost
