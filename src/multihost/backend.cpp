// One rank of a communicator that spans hosts, and the threads that advance its calls.
#include "multihost/backend.hpp"

#include <algorithm>
#include <condition_variable>
#include <cstdlib>
#include <set>
#include <thread>

#include "core/failure.hpp"
#include "health/gossip.hpp"
#include "health/shrink.hpp"
#include "health/split.hpp"
#include "multihost/engine.hpp"
#include "plan/gpu_selector.hpp"
#include "util/back_off.hpp"
#include "util/process.hpp"

namespace allfold::multihost {
namespace {

/// Sets up the transports. Collective.
MultihostContext make_context(bootstrap::Bootstrap& bootstrap, const health::PeerTable& peers,
                              health::Monitor& monitor, const Options& options,
                              const Settings& settings, std::unique_ptr<Reducer> reducer) {
  plan::check_forced_across_hosts(options.protocol);
  const Algorithm forced = plan::beyond_gpus(options.algorithm);
  const plan::Hosts hosts(bootstrap.hosts());
  const bool any_ipv4 = std::ranges::any_of(peers, bootstrap::is_ipv4, &health::PeerEntry::address);
  auto network = transport::make_network_transport(bootstrap, peers[bootstrap.rank()].address,
                                                   any_ipv4, settings);
  std::unique_ptr<transport::Transport> shared_memory;
  bootstrap.on_this_host([&](bootstrap::Bootstrap& host) {
    shared_memory = transport::make_shared_memory_transport(host);
  });
  if (bootstrap.rank() == 0) {
    log_once(LogLevel::info, concat("size ", bootstrap.size(), ", hosts ", hosts.count(),
                                    ", device ", name(*options.device), ", address ",
                                    bootstrap::format_address(peers[0].address), ", timeout ",
                                    options.timeout->count(), " s"));
  }
  return {monitor,
          {hosts, options.device->is_cuda(), forced, settings.thresholds},
          settings.heartbeat,
          std::move(reducer),
          std::move(shared_memory),
          std::move(network)};
}

/// Advances the engines until `done`. Throws what that, or an interrupt, throws.
void drive(std::span<MultihostEngine* const> engines, const std::function<bool()>& done) {
  // Nothing wakes a rank here, so it sleeps for a small part of the time that it has waited.
  constexpr BackOff back_off{.yield_until = std::chrono::milliseconds{1},
                             .sleep_divisor = 16,
                             .longest_sleep = std::chrono::milliseconds{2}};
  Clock::time_point last_move = Clock::now();
  for (Clock::time_point next_check = last_move + inspection_period; !done();) {
    bool moved = false;
    for (MultihostEngine* engine : engines) moved |= engine->advance();
    const Clock::time_point now = Clock::now();
    if (now >= next_check) {
      check_interrupt();
      next_check = Clock::now() + inspection_period;
    }
    if (moved) {
      last_move = now;
    } else {
      back_off.pause(now - last_move);
    }
  }
}

class MultihostBackend final : public Backend {
 public:
  MultihostBackend(bootstrap::Bootstrap& bootstrap, health::Monitor& monitor,
                   const Options& options, const Settings& settings,
                   std::unique_ptr<Reducer> reducer)
      : Backend(options.device->is_cpu() ? BackendKind::cpu_across_hosts
                                         : BackendKind::gpu_across_hosts),
        gossip_(monitor, bootstrap, settings),
        engine_(make_context(bootstrap, gossip_.peers(), monitor, options, settings,
                             std::move(reducer))) {
    try {
      gossip_.start([this] { engine_.progress_while_idle(); },
                    [this] { return engine_.stop_counting(); });
      poll_until(BackOff::every(std::chrono::microseconds{200}), [&] {
        bootstrap.check();
        return gossip_.linked();
      });
      const std::lock_guard lock(open().mutex);
      open().value.insert(this);
    } catch (...) {
      bootstrap.fail(as_seen_by_peers(std::current_exception(), bootstrap.rank()));
      gossip_.leave();
      throw;
    }
  }

  ~MultihostBackend() override {
    {
      const std::lock_guard lock(mutex_);
      ending_ = true;
    }
    woken_.notify_one();
    if (background_.joinable()) background_.join();
    {
      const std::lock_guard lock(open().mutex);
      open().value.erase(this);
    }
    leave();
  }

  /// A program that ends without destroying its communicators has left them; it has not died.
  static void leave_all() {
    const std::lock_guard lock(open().mutex);
    for (MultihostBackend* backend : open().value) backend->leave();
  }

  void check_buffer(const char* argument, const void* data, std::size_t bytes,
                    const Stream* /*stream*/) override {
    engine_.reducer().check_buffer(argument, data, bytes);
  }

  void begin_call(Call& call) override { engine_.reducer().check_stream(call.stream); }

  void end_call(const Call& call, bool throws) noexcept override {
    const health::Monitor& monitor = engine_.monitor();
    if (throws && monitor.failed())
      engine_.reducer().discard_output(call, monitor.rank(), monitor.size());
  }

  void run(const Call& call) override {
    const Submission submission{this, &call};
    run_group({&submission, 1});
  }

  void run_group(std::span<const Submission> calls) override {
    std::vector<MultihostEngine*> engines;
    for (const Submission& submission : calls) {
      if (std::ranges::count(engines, &of(submission).engine_) == 0)
        engines.push_back(&of(submission).engine_);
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

  std::shared_ptr<Completion> start_group(std::span<const Submission> calls) override {
    // Only the caller's thread may advance the calls of a rank on a GPU.
    if (kind() == BackendKind::gpu_across_hosts) return Backend::start_group(calls);
    try {
      std::shared_ptr<Completion> completion = submit_all(calls);
      for (const Submission& submission : calls) of(submission).wake_background();
      return completion;
    } catch (...) {
      stop_all(calls, std::current_exception());
      throw;
    }
  }

  void drain() override {
    try {
      drive_until_idle();
    } catch (...) {
      engine_.give_up(as_seen_by_peers(std::current_exception(), engine_.monitor().rank()));
      throw;
    }
  }

  void split(const health::SplitRequest& request) override {
    using health::ColorAndKey;
    health::Monitor& monitor = engine_.monitor();
    health::split(monitor, request, &gossip_, [&](ColorAndKey own) {
      // Memory that a GPU's copies can reach too.
      const auto memory = engine_.reducer().allocate(monitor.size() * sizeof own);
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

  void shrink(const health::ShrinkRequest& request) override {
    health::shrink(engine_.monitor(), request, &gossip_);
  }

  /// Whatever waits here looks for failures by itself, so only the peers need to be told.
  void notice_failure() noexcept override { gossip_.wake(); }
  [[nodiscard]] bool has_message(int peer) const override { return engine_.has_message(peer); }
  [[nodiscard]] bool may_yet_deliver(int peer) const override {
    return engine_.may_yet_deliver(peer);
  }
  [[nodiscard]] Choice last_choice() const override { return engine_.last_choice(); }

 private:
  static Guarded<std::set<MultihostBackend*>>& open() {
    return per_process<Guarded<std::set<MultihostBackend*>>>();
  }

  static MultihostBackend& of(const Submission& submission) {
    return backend_of<MultihostBackend>(submission);
  }

  static std::shared_ptr<Completion> submit_all(std::span<const Submission> calls) {
    auto completion = std::make_shared<Completion>(calls.size());
    for (const Submission& submission : calls)
      of(submission).engine_.submit(*submission.call, completion);
    return completion;
  }

  static void stop_all(std::span<const Submission> calls, const std::exception_ptr& thrown) {
    for (const Submission& submission : calls) {
      MultihostEngine& engine = of(submission).engine_;
      const int rank = engine.monitor().rank();
      if (calls.size() == 1) {
        engine.give_up(as_seen_by_peers(thrown, rank));
      } else {
        engine.give_up(in_group_with(thrown, rank));
      }
      submission.backend->notice_failure();
    }
  }

  void drive_until_idle() {
    drive(std::array{&engine_}, [&] { return !engine_.busy(); });
  }

  /// After a non-blocking call has been submitted. The first one starts the thread.
  void wake_background() {
    const std::lock_guard lock(mutex_);
    if (!background_.joinable())
      background_ = start_thread("allfold-net", [this] { run_background(); });
    woken_.notify_one();
  }

  void run_background() {
    for (std::unique_lock lock(mutex_);; lock.lock()) {
      woken_.wait(lock, [&] { return ending_ || engine_.busy(); });
      if (!engine_.busy()) return;
      lock.unlock();
      drive_until_idle();
    }
  }

  /// Ends this rank's part in good order.
  void leave() {
    engine_.close();
    gossip_.leave();
  }

  health::Gossip gossip_;
  mutable MultihostEngine engine_;
  std::mutex mutex_;
  std::condition_variable woken_;
  bool ending_ = false;
  std::thread background_;
};

// Registered on loading, so that it runs after the handlers of the program itself.
[[maybe_unused]] const int leave_at_exit = std::atexit(MultihostBackend::leave_all);

}  // namespace

std::unique_ptr<Backend> make_backend(bootstrap::Bootstrap& bootstrap, health::Monitor& monitor,
                                      const Options& options, const Settings& settings,
                                      std::unique_ptr<Reducer> reducer) {
  return std::make_unique<MultihostBackend>(bootstrap, monitor, options, settings,
                                            std::move(reducer));
}

}  // namespace allfold::multihost
