#include "job.hpp"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <csignal>

#include "allfold/group.hpp"

namespace allfold::nccl {
namespace {

std::vector<CommPtr> comms_of(const std::vector<Job>& jobs) {
  std::vector<CommPtr> comms;
  for (const Job& job : jobs) {
    comms.push_back(job.comm);
    if (job.parent) comms.push_back(job.parent);
  }
  return comms;
}

void run_watches(const std::vector<Job>& jobs, bool was_aborted) {
  for (const Job& job : jobs) {
    if (job.watch) job.watch(was_aborted);
  }
}

/// Runs the jobs' watches, and interrupts the jobs once one throws.
class Watcher {
 public:
  explicit Watcher(const std::vector<Job>& jobs) : jobs_(jobs) {
    if (std::ranges::any_of(jobs, [](const Job& job) { return job.watch != nullptr; }))
      thread_ = start_background([this] { run(); });
  }
  Watcher(const Watcher&) = delete;
  Watcher& operator=(const Watcher&) = delete;
  ~Watcher() { stop(); }

  /// Returns what a watch has thrown, if anything.
  std::exception_ptr stop() {
    if (thread_.joinable()) {
      std::unique_lock lock(mutex_);
      is_stopped_ = true;
      lock.unlock();
      stopped_.notify_one();
      thread_.join();
    }
    return thrown_;
  }

 private:
  void run() {
    std::unique_lock lock(mutex_);
    while (!stopped_.wait_for(lock, watch_period, [&] { return is_stopped_; })) {
      try {
        run_watches(jobs_, false);
      } catch (...) {
        if (!thrown_) thrown_ = std::current_exception();
        for (const Job& job : jobs_) job.comm->interrupt();
      }
    }
  }

  const std::vector<Job>& jobs_;
  std::mutex mutex_;
  std::condition_variable stopped_;
  bool is_stopped_ = false;
  std::exception_ptr thrown_;
  std::thread thread_;
};

void take_step(const std::vector<Job>& jobs, std::function<void()> Job::*step) {
  group([&] {
    for (const Job& job : jobs) {
      if (job.comm->phase() == Comm::Phase::ended)
        fail(ncclInvalidUsage, {"the communicator was destroyed or aborted meanwhile"});
      if (job.*step) (job.*step)();
    }
  });
}

void take_steps(const std::vector<Job>& jobs) {
  take_step(jobs, &Job::prepare);
  take_step(jobs, &Job::agree);
  Watcher watcher(jobs);
  try {
    take_step(jobs, &Job::finish);
  } catch (const Error& error) {
    if (!watcher.stop()) {
      if (error.kind() == ErrorKind::aborted) run_watches(jobs, true);
      throw;
    }
  }
  if (const std::exception_ptr thrown = watcher.stop()) std::rethrow_exception(thrown);
}

std::optional<Failure> execute(const std::vector<Job>& jobs) {
  std::optional<Failure> outcome;
  std::vector<CommPtr> comms = comms_of(jobs);
  const Turns turns(comms);
  try {
    take_steps(jobs);
  } catch (...) {
    outcome = Failure::current();
  }
  for (const Job& job : jobs) {
    if (outcome && job.parent && job.parent->failure()) job.parent->release_streams();
    if (outcome && job.clean_up) job.clean_up();
    job.comm->conclude(outcome);
  }
  return outcome;
}

void execute_in_background(const std::vector<Job>& jobs, const std::vector<CommPtr>& comms) {
  std::optional<Failure> outcome;
  try {
    outcome = execute(jobs);
  } catch (...) {
    outcome = Failure::current();
  }
  // Callers poll the parent as well as the child.
  for (const CommPtr& comm : comms) comm->conclude(outcome);
  for (const CommPtr& comm : comms) comm->leave_background();
}

}  // namespace

ncclResult_t run_together(const std::vector<Job>& jobs) {
  if (jobs.empty()) return ncclSuccess;
  if (std::none_of(jobs.begin(), jobs.end(), [](const Job& job) { return job.blocking; })) {
    const std::vector<CommPtr> comms = comms_of(jobs);
    for (const CommPtr& comm : comms) comm->enter_background();
    try {
      start_background([jobs, comms] { execute_in_background(jobs, comms); }).detach();
      return ncclInProgress;
    } catch (...) {
      for (const CommPtr& comm : comms) comm->leave_background();
      for (const Job& job : jobs) job.comm->conclude(Failure::current());
      throw;
    }
  }
  if (const auto outcome = execute(jobs)) throw Failure(*outcome);
  return ncclSuccess;
}

std::thread start_background(std::function<void()> body) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  try {
    std::thread thread([body = std::move(body)] {
      pthread_setname_np(pthread_self(), "allfold-nccl");
      body();
    });
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    return thread;
  } catch (const std::exception& error) {
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    fail(ncclSystemError, {"could not start one more thread: ", error.what()});
  }
}

}  // namespace allfold::nccl
