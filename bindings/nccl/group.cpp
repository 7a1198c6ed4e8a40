#include "group.hpp"

#include <utility>
#include <vector>

#include "allfold/group.hpp"
#include "entry.hpp"
#include "storage.hpp"

namespace allfold::nccl {
namespace {

struct NcclGroup {
  int depth = 0;
  std::vector<CommPtr> callers;
  std::vector<AsyncJob> set_ups;
  std::vector<std::function<ncclResult_t()>> endings;
  /// Of the first call that failed.
  ncclResult_t result = ncclSuccess;
  std::string message;
};

/// Runs the steps of a group's end, and keeps the first failure.
class GroupEndResult {
 public:
  template <class Step>
  void attempt(const Step& step) {
    try {
      if (step() == ncclInProgress) result_ = ncclInProgress;
    } catch (...) {
      if (!failure) failure = NcclFailure::current();
    }
  }

  [[nodiscard]] ncclResult_t result() const {
    if (failure) throw NcclFailure(*failure);
    return result_;
  }

  std::optional<NcclFailure> failure;

 private:
  ncclResult_t result_ = ncclSuccess;
};

/// What becomes of a group's collectives, sends and receives.
enum class QueuedCalls : bool { discard, run };

ncclResult_t close_outermost(NcclGroup& open, QueuedCalls calls) {
  GroupEndResult closing;
  if (const ncclResult_t result = std::exchange(open.result, ncclSuccess); result != ncclSuccess) {
    group_discard();
    closing.failure.emplace(result, std::exchange(open.message, {}));
  } else if (calls == QueuedCalls::discard) {
    group_discard();
  } else {
    closing.attempt([&] {
      const CallLocks locks(open.callers);
      group_end();
      return ncclSuccess;
    });
  }
  open.callers.clear();
  const std::vector<AsyncJob> set_ups = std::exchange(open.set_ups, {});
  if (closing.failure) {
    // A communicator that was only to be suspended or resumed stays as it is.
    for (const AsyncJob& job : set_ups) {
      if (job.comm->phase() == Comm::NcclPhase::joining) job.comm->conclude(closing.failure);
    }
  } else {
    closing.attempt([&] { return run_together(set_ups); });
  }
  for (const auto& ending : std::exchange(open.endings, {})) closing.attempt(ending);
  return closing.result();
}

ncclResult_t close_innermost(QueuedCalls calls) {
  auto& open = per_thread<NcclGroup>();
  if (open.depth == 0) fail(ncclInvalidUsage, "this thread has no group open");
  return --open.depth > 0 ? ncclSuccess : close_outermost(open, calls);
}

}  // namespace

bool in_group() { return per_thread<NcclGroup>().depth > 0; }

void note_call(const CommPtr& comm) {
  auto& open = per_thread<NcclGroup>();
  if (open.depth > 0 && (open.callers.empty() || open.callers.back() != comm))
    open.callers.push_back(comm);
}

ncclResult_t submit_set_up(AsyncJob job) {
  if (!in_group()) return run_together({std::move(job)});
  per_thread<NcclGroup>().set_ups.push_back(std::move(job));
  return ncclSuccess;
}

ncclResult_t submit_ending(std::function<ncclResult_t()> ending) {
  if (!in_group()) return ending();
  per_thread<NcclGroup>().endings.push_back(std::move(ending));
  return ncclSuccess;
}

void fail_group(ncclResult_t result) noexcept {
  try {
    auto& open = per_thread<NcclGroup>();
    if (open.depth == 0 || open.result != ncclSuccess) return;
    open.result = result;
    open.message = latest_message();
  } catch (const std::bad_alloc&) {
    // The code alone must do.
  }
}

}  // namespace allfold::nccl

using namespace allfold::nccl;

ncclResult_t ncclGroupStart() {
  return guarded(__func__, [] {
    auto& open = per_thread<NcclGroup>();
    if (open.depth == 0) allfold::group_start();
    ++open.depth;
  });
}
ALLFOLD_PROFILING_NAME(ncclGroupStart);

ncclResult_t ncclGroupEnd() {
  return guarded(__func__, [] { return close_innermost(QueuedCalls::run); });
}
ALLFOLD_PROFILING_NAME(ncclGroupEnd);

ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t* estimate) {
  if (estimate == nullptr)
    return guarded(__func__, [] { return close_innermost(QueuedCalls::run); });
  // A refusal fails the group, which ends all the same.
  groupable(__func__, [&] {
    constexpr ncclSimInfo_t initial = NCCL_SIM_INFO_INITIALIZER;
    if (estimate->magic != initial.magic || estimate->size < initial.size)
      refuse("estimate was not initialized with NCCL_SIM_INFO_INITIALIZER");
    estimate->estimatedTime = NCCL_UNDEF_FLOAT;
  });
  return guarded(__func__, [] { return close_innermost(QueuedCalls::discard); });
}
ALLFOLD_PROFILING_NAME(ncclGroupSimulateEnd);
