#include "group.hpp"

#include <utility>
#include <vector>

#include "allfold/group.hpp"
#include "entry.hpp"
#include "storage.hpp"

namespace allfold::nccl {
namespace {

struct OpenGroup {
  int depth = 0;
  std::vector<CommPtr> callers;
  std::vector<Job> set_ups;
  std::vector<std::function<ncclResult_t()>> endings;
  /// Of the first call that failed.
  ncclResult_t result = ncclSuccess;
  std::string message;
};

/// Runs the steps of a group's end, and keeps the first failure.
class Closing {
 public:
  template <class Step>
  void attempt(const Step& step) {
    try {
      if (step() == ncclInProgress) result_ = ncclInProgress;
    } catch (...) {
      if (!failure) failure = Failure::current();
    }
  }

  [[nodiscard]] ncclResult_t result() const {
    if (failure) throw Failure(*failure);
    return result_;
  }

  std::optional<Failure> failure;

 private:
  ncclResult_t result_ = ncclSuccess;
};

ncclResult_t close_outermost(OpenGroup& open) {
  Closing closing;
  if (const ncclResult_t result = std::exchange(open.result, ncclSuccess); result != ncclSuccess) {
    group_discard();
    closing.failure.emplace(result, std::exchange(open.message, {}));
  } else {
    closing.attempt([&] {
      const Turns turns(open.callers);
      group_end();
      return ncclSuccess;
    });
  }
  open.callers.clear();
  const std::vector<Job> set_ups = std::exchange(open.set_ups, {});
  if (closing.failure) {
    for (const Job& job : set_ups) job.comm->conclude(closing.failure);
  } else {
    closing.attempt([&] { return run_together(set_ups); });
  }
  for (const auto& ending : std::exchange(open.endings, {})) closing.attempt(ending);
  return closing.result();
}

ncclResult_t close_innermost() {
  auto& open = per_thread<OpenGroup>();
  if (open.depth == 0) fail(ncclInvalidUsage, {"this thread has no group open"});
  return --open.depth > 0 ? ncclSuccess : close_outermost(open);
}

}  // namespace

bool in_group() { return per_thread<OpenGroup>().depth > 0; }

void note_call(const CommPtr& comm) {
  auto& open = per_thread<OpenGroup>();
  if (open.depth > 0 && (open.callers.empty() || open.callers.back() != comm))
    open.callers.push_back(comm);
}

ncclResult_t submit_set_up(Job job) {
  if (!in_group()) return run_together({std::move(job)});
  per_thread<OpenGroup>().set_ups.push_back(std::move(job));
  return ncclSuccess;
}

ncclResult_t submit_ending(std::function<ncclResult_t()> ending) {
  if (!in_group()) return ending();
  per_thread<OpenGroup>().endings.push_back(std::move(ending));
  return ncclSuccess;
}

void spoil_group(ncclResult_t result) noexcept {
  try {
    auto& open = per_thread<OpenGroup>();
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
    auto& open = per_thread<OpenGroup>();
    if (open.depth == 0) allfold::group_start();
    ++open.depth;
  });
}
ALLFOLD_PROFILING_NAME(ncclGroupStart);

ncclResult_t ncclGroupEnd() { return guarded(__func__, close_innermost); }
ALLFOLD_PROFILING_NAME(ncclGroupEnd);

/// Not supported, but it ends the group as its caller expects, and runs none of it.
extern "C" ALLFOLD_API ncclResult_t ncclGroupSimulateEnd(void* /*estimate*/) {
  const ncclResult_t result = groupable(__func__, [] {
    fail(ncclInvalidUsage, {"Allfold does not support estimating a group's time"});
  });
  try {
    close_innermost();
  } catch (...) {
    // The explanation above stays the latest message.
  }
  return result;
}
ALLFOLD_PROFILING_NAME(ncclGroupSimulateEnd);
