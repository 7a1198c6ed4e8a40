// Decides which thread runs a call: the caller's, unless it is non-blocking or follows one.
#include <algorithm>

#include "core/failure.hpp"
#include "cpu/backend.hpp"
#include "cpu/executor.hpp"
#include "cpu/worker.hpp"
#include "health/local_backend.hpp"
#include "util/stack_memory.hpp"

namespace allfold::cpu {
namespace {

class CpuBackend final : public health::LocalBackend {
 public:
  CpuBackend(bootstrap::Bootstrap& bootstrap, health::Team ranks, const Options& options,
             const Settings& settings, FindGpu find_gpu)
      : LocalBackend(BackendKind::cpu, std::move(ranks)),
        engine_(bootstrap, team(), options, settings),
        buffer_check_(find_gpu) {}

  void check_buffer(const char* argument, const void* data, std::size_t /*bytes*/,
                    const Stream* /*stream*/) override {
    buffer_check_.check(argument, data);
  }

  void run(const Call& call) override {
    if (!worker_.busy()) return run_alone(engine_, call);
    const Submission submission{this, &call};
    run_on_workers({&submission, 1});
  }

  void run_group(std::span<const Submission> calls) override {
    if (!worker_.busy() && can_start_together(calls)) return run_together(engine_, calls);
    if (std::ranges::any_of(calls, [](const Submission& call) { return of(call).worker_.busy(); }))
      return run_on_workers(calls);
    StackMemory memory;
    Executor executor(&memory);
    for (const Submission& submission : calls)
      executor.add(of(submission).engine_, *submission.call);
    executor.run();
  }

  std::shared_ptr<Completion> start_group(std::span<const Submission> calls) override {
    auto completion = std::make_shared<Completion>(calls.size());
    try {
      for (const Submission& submission : calls) {
        if (!of(submission).finish_at_once(*submission.call, *completion))
          of(submission).worker_.submit(*submission.call, completion);
      }
    } catch (...) {
      stop_all(calls, std::current_exception());
      throw;
    }
    return completion;
  }

  void drain() override {
    try {
      worker_.drain(true);
    } catch (...) {
      stop(as_seen_by_peers(std::current_exception(), engine_.communicator_rank));
      throw;
    }
  }

  void notice_failure() noexcept override { engine_.wake_all(); }

  [[nodiscard]] bool has_message(int peer) const override { return engine_.has_message(peer); }

  [[nodiscard]] Choice last_choice() const override {
    return engine_.last_choice.load(std::memory_order_relaxed);
  }

 private:
  static CpuBackend& of(const Submission& submission) { return backend_of<CpuBackend>(submission); }

  /// A short message that need not wait is over sooner than the worker would wake.
  bool finish_at_once(const Call& call, Completion& completion) {
    // This comes first, since a busy worker may take the message that has arrived.
    if (worker_.busy()) return false;
    if (call.kind != CallKind::send &&
        !(call.kind == CallKind::recv && engine_.has_message(call.peer)))
      return false;
    std::exception_ptr failure;
    try {
      if (!engine_.try_run(call)) return false;
    } catch (...) {
      engine_.give_up(failure = std::current_exception());
    }
    completion.finish_part(failure);
    return true;
  }

  /// Fails the communicator, and returns when the worker has let go of every buffer.
  void stop(const Error& error) {
    team().monitor().fail(error);
    notice_failure();
    worker_.drain(false);
  }

  static void stop_all(std::span<const Submission> calls, const std::exception_ptr& thrown) {
    for (const Submission& call : calls)
      of(call).stop(in_group_with(thrown, of(call).engine_.communicator_rank));
  }

  void run_on_workers(std::span<const Submission> calls) {
    const std::shared_ptr<Completion> completion = start_group(calls);
    try {
      completion->wait_until(Clock::time_point::max());
    } catch (...) {
      if (!completion->done()) stop_all(calls, std::current_exception());
      throw;
    }
  }

  CpuEngine engine_;
  BackgroundWorker worker_{engine_};
  CpuBufferCheck buffer_check_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(bootstrap::Bootstrap& bootstrap, health::Team team,
                                      const Options& options, const Settings& settings,
                                      FindGpu find_gpu) {
  return std::make_unique<CpuBackend>(bootstrap, std::move(team), options, settings, find_gpu);
}

}  // namespace allfold::cpu
