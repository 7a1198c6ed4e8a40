// Decides which thread runs a call: the caller's, unless it is non-blocking or follows one.
#include <algorithm>

#include "core/failure.hpp"
#include "cpu/entry.hpp"
#include "cpu/executor.hpp"
#include "cpu/region_check.hpp"
#include "cpu/worker.hpp"
#include "util/stack_memory.hpp"

namespace allfold::cpu {
namespace {

class CpuBackend final : public Backend {
 public:
  CpuBackend(bootstrap::Bootstrap& bootstrap, health::Monitor& monitor, const Options& options,
             const Settings& settings, FindGpu find_gpu)
      : engine(bootstrap, monitor, options, settings), regions_(find_gpu) {}

  void check_buffer(const char* argument, const void* data, std::size_t /*bytes*/) override {
    regions_.require_on_host(argument, data);
  }

  void check_buffer_on(Stream /*stream*/, const char* argument, const void* data,
                       std::size_t bytes) override {
    check_buffer(argument, data, bytes);
  }

  void run(const Call& call) override {
    if (!worker.busy()) return run_alone(engine, call);
    const Submission submission{this, call};
    run_group({&submission, 1});
  }

  void drain() override {
    try {
      worker.drain(true);
    } catch (...) {
      stop(as_seen_by_peers(std::current_exception(), engine.rank));
      throw;
    }
  }

  void notice_failure() noexcept override { engine.wake_all(); }

  [[nodiscard]] bool has_message(int peer) const override {
    const std::uint64_t next = engine.scratch.credit(peer, engine.rank).emptied.load() + 1;
    return engine.scratch.cell(peer, engine.rank, next).number.load() >= next;
  }

  [[nodiscard]] Choice last_choice() const override {
    return engine.last_choice.load(std::memory_order_relaxed);
  }

  /// Fails the communicator, and returns when the worker has let go of every buffer.
  void stop(const Error& error) {
    engine.monitor.fail(error);
    notice_failure();
    worker.drain(false);
  }

  Engine engine;
  Worker worker{engine};

 private:
  RegionCheck regions_;
};

CpuBackend& backend_of(const Submission& submission) {
  return static_cast<CpuBackend&>(*submission.backend);
}

void stop_all(std::span<const Submission> calls, const std::exception_ptr& thrown) {
  for (const Submission& submission : calls) {
    CpuBackend& backend = backend_of(submission);
    backend.stop(in_group_with(thrown, backend.engine.rank));
  }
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

}  // namespace

std::unique_ptr<Backend> make_backend(bootstrap::Bootstrap& bootstrap, health::Monitor& monitor,
                                      const Options& options, const Settings& settings,
                                      FindGpu find_gpu) {
  return std::make_unique<CpuBackend>(bootstrap, monitor, options, settings, find_gpu);
}

void run_group(std::span<const Submission> calls) {
  const auto follows_worker = [](const Submission& call) { return backend_of(call).worker.busy(); };
  if (std::ranges::any_of(calls, follows_worker)) return run_on_workers(calls);
  StackMemory memory;
  Executor executor(&memory);
  for (const Submission& submission : calls)
    executor.add(backend_of(submission).engine, submission.call);
  executor.run();
}

bool can_run_few(Backend& backend, std::span<const Call* const> calls) {
  return !static_cast<CpuBackend&>(backend).worker.busy() && can_start_together(calls);
}

void run_few(Backend& backend, std::span<const Call* const> calls) {
  run_together(static_cast<CpuBackend&>(backend).engine, calls);
}

std::shared_ptr<Completion> start_group(std::span<const Submission> calls) {
  auto completion = std::make_shared<Completion>(calls.size());
  try {
    for (const Submission& submission : calls)
      backend_of(submission).worker.submit(submission.call, completion);
  } catch (...) {
    stop_all(calls, std::current_exception());
    throw;
  }
  return completion;
}

}  // namespace allfold::cpu
