// One CPU rank of a communicator that spans hosts, and the threads that advance its calls.
#include "multihost/backend.hpp"

#include <algorithm>
#include <condition_variable>
#include <optional>

#include "core/failure.hpp"
#include "health/gossip.hpp"
#include "health/shrink.hpp"
#include "health/split.hpp"
#include "multihost/engine.hpp"
#include "multihost/leaving.hpp"
#include "util/back_off.hpp"
#include "util/process.hpp"
#include "util/stack_memory.hpp"
#include "util/thread_pool.hpp"

namespace allfold::multihost {
namespace {

/// Advances the engines until `done`. Throws what that, or an interrupt, throws.
template <class Done>
void drive(std::span<MultihostEngine* const> engines, const Done& done) {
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
      engines[0]->pause(now - last_move);
    }
  }
}

class MultihostBackend final : public Backend {
 public:
  MultihostBackend(bootstrap::Bootstrap& bootstrap, health::Monitor& monitor,
                   const Options& options, const Settings& settings, cpu::FindGpu find_gpu)
      : Backend(BackendKind::cpu_across_hosts),
        gossip_(monitor, bootstrap, settings),
        engine_(bootstrap, gossip_.peers(), monitor, options, settings),
        buffer_check_(find_gpu) {
    try {
      const auto tick = [this] {
        engine_.check_listener();
        return engine_.busy();
      };
      gossip_.start({transport::answer_peers, tick, [this] { return engine_.stop_counting(); }});
      poll_until(growing_sleeps, [&] {
        bootstrap.check();
        return gossip_.linked();
      });
      at_exit_.emplace([this] { leave(); });
    } catch (...) {
      bootstrap.fail(as_seen_by_peers(std::current_exception(), bootstrap.rank()));
      gossip_.leave();
      throw;
    }
  }

  ~MultihostBackend() override {
    {
      std::unique_lock lock(mutex_);
      thread_left_.wait(lock, [&] { return !has_thread_; });
    }
    at_exit_.reset();
    leave();
  }

  void check_buffer(const char* argument, const void* data, std::size_t /*bytes*/,
                    const Stream* /*stream*/) override {
    buffer_check_.check(argument, data);
  }

  void run(const Call& call) override {
    const Submission submission{this, &call};
    run_group({&submission, 1});
  }

  void run_group(std::span<const Submission> calls) override {
    StackMemory memory;
    std::pmr::vector<MultihostEngine*> engines(&memory);
    for (const Submission& submission : calls) {
      if (std::ranges::count(engines, &of(submission).engine_) == 0)
        engines.push_back(&of(submission).engine_);
    }
    // No call outlasts this function, so none needs to own it.
    Completion completion(calls.size());
    completion.set_awaited_throughout();
    try {
      submit_all(calls, {std::shared_ptr<void>{}, &completion});
      drive(engines, [&] {
        if (completion.done()) return true;
        // One communicator's failure ends the others' calls too.
        for (const MultihostEngine* engine : engines) {
          if (engine->has_given_up()) engine->monitor().throw_if_failed();
        }
        return false;
      });
      completion.wait_until({});
    } catch (...) {
      stop_all(calls, std::current_exception());
      throw;
    }
  }

  std::shared_ptr<Completion> start_group(std::span<const Submission> calls) override {
    try {
      auto completion = std::make_shared<Completion>(calls.size());
      submit_all(calls, completion);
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
      std::vector<ColorAndKey> all(monitor.size());
      all[monitor.rank()] = own;
      // It travels as an all-gather, and is compared as a split.
      run({.kind = CallKind::all_gather,
           .input = reinterpret_cast<std::byte*>(&all[monitor.rank()]),
           .output = reinterpret_cast<std::byte*>(all.data()),
           .count = sizeof own,
           .in_place = true,
           .signature = request.call.signature,
           .number = request.call.number});
      return all;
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
  static MultihostBackend& of(const Submission& submission) {
    return backend_of<MultihostBackend>(submission);
  }

  static void submit_all(std::span<const Submission> calls,
                         const std::shared_ptr<Completion>& completion) {
    for (const Submission& submission : calls) {
      of(submission).gossip_.note_activity();
      of(submission).engine_.submit(*submission.call, completion);
    }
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

  /// After a non-blocking call has been submitted. It keeps a thread until it has none left.
  void wake_background() {
    const std::lock_guard lock(mutex_);
    if (!pool_) pool_ = ThreadPool::get();
    if (!has_thread_) pool_->run([this] { run_background(); });
    has_thread_ = true;
  }

  void run_background() {
    std::unique_lock lock(mutex_);
    for (; engine_.busy(); lock.lock()) {
      lock.unlock();
      drive_until_idle();
    }
    has_thread_ = false;
    thread_left_.notify_all();
  }

  /// Ends this rank's part in good order.
  void leave() {
    engine_.close();
    gossip_.leave();
  }

  health::Gossip gossip_;
  mutable MultihostEngine engine_;
  cpu::CpuBufferCheck buffer_check_;
  std::mutex mutex_;
  std::condition_variable thread_left_;
  bool has_thread_ = false;
  std::shared_ptr<ThreadPool> pool_;
  std::optional<LeaveAtExit> at_exit_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(bootstrap::Bootstrap& bootstrap, health::Monitor& monitor,
                                      const Options& options, const Settings& settings,
                                      cpu::FindGpu find_gpu) {
  return std::make_unique<MultihostBackend>(bootstrap, monitor, options, settings, find_gpu);
}

}  // namespace allfold::multihost
