#include "job.hpp"

#include <pthread.h>

#include <algorithm>
#include <csignal>

#include "allfold/group.hpp"

namespace allfold::nccl {
namespace {

std::vector<CommPtr> comms_of(const std::vector<AsyncJob>& jobs) {
  std::vector<CommPtr> comms;
  for (const AsyncJob& job : jobs) {
    comms.push_back(job.comm);
    if (job.parent) comms.push_back(job.parent);
  }
  return comms;
}

void take_step(const std::vector<AsyncJob>& jobs, std::function<void()> AsyncJob::*step) {
  group([&] {
    for (const AsyncJob& job : jobs) {
      if (job.comm->phase() == Comm::NcclPhase::ended)
        fail(ncclInvalidUsage, "the communicator was destroyed or aborted meanwhile");
      if (job.*step) (job.*step)();
    }
  });
}

std::optional<NcclFailure> execute(const std::vector<AsyncJob>& jobs) {
  std::optional<NcclFailure> outcome;
  std::vector<CommPtr> comms = comms_of(jobs);
  const CallLocks locks(comms);
  try {
    take_step(jobs, &AsyncJob::prepare);
    take_step(jobs, &AsyncJob::finish);
  } catch (...) {
    outcome = NcclFailure::current();
  }
  for (const AsyncJob& job : jobs) {
    if (outcome && job.parent && job.parent->failure()) job.parent->release_streams();
    if (outcome && job.clean_up) job.clean_up();
    job.comm->conclude(outcome);
  }
  return outcome;
}

void execute_in_background(const std::vector<AsyncJob>& jobs, const std::vector<CommPtr>& comms) {
  std::optional<NcclFailure> outcome;
  try {
    outcome = execute(jobs);
  } catch (...) {
    outcome = NcclFailure::current();
  }
  // Callers poll the parent as well as the child.
  for (const CommPtr& comm : comms) comm->conclude(outcome);
  for (const CommPtr& comm : comms) comm->leave_background();
}

}  // namespace

ncclResult_t run_together(const std::vector<AsyncJob>& jobs) {
  if (jobs.empty()) return ncclSuccess;
  if (std::none_of(jobs.begin(), jobs.end(), [](const AsyncJob& job) { return job.blocking; })) {
    const std::vector<CommPtr> comms = comms_of(jobs);
    for (const CommPtr& comm : comms) comm->enter_background();
    try {
      start_background([jobs, comms] { execute_in_background(jobs, comms); }).detach();
      return ncclInProgress;
    } catch (...) {
      for (const CommPtr& comm : comms) comm->leave_background();
      for (const AsyncJob& job : jobs) job.comm->conclude(NcclFailure::current());
      throw;
    }
  }
  if (const auto outcome = execute(jobs)) throw NcclFailure(*outcome);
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
    fail(ncclSystemError, "could not start one more thread: ", error.what());
  }
}

}  // namespace allfold::nccl
