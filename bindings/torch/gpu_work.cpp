#include "gpu_work.hpp"

#include <thread>

#include "errors.hpp"

namespace allfold::pytorch {

std::exception_ptr failure_of(const GpuLinks& links) {
  for (const auto& link : links) {
    if (const auto error = link->comm.error())
      return translate(std::make_exception_ptr(*error), link->note);
  }
  return nullptr;
}

void raise_failure_of(const GpuLinks& links) {
  const std::exception_ptr failure = failure_of(links);
  if (!failure) return;
  for (const auto& link : links) {
    if (!link->comm.error()) continue;
    link->has_raised = true;
    link->comm.hold_failed_calls(nullptr);
  }
  std::rethrow_exception(failure);
}

GpuWork::GpuWork(int rank, const Operation& operation, GpuLinks links, Staging staging)
    : Work(rank, operation.type, operation.title, operation.inputs.vec()),
      device_(operation.device()),
      links_(std::move(links)),
      staging_(std::move(staging)),
      outputs_(operation.outputs.vec()),
      future_(make_future({device_})) {
  const c10::Stream stream = current_stream(device_);
  done_.record(stream);
  std::vector<c10::ivalue::Future::WeakStorage> used;
  for (const c10::Storage& storage : staging_.storages()) {
    // The caller may drop both the tensor and this before the GPU is done.
    c10::impl::getDeviceGuardImpl(c10::kCUDA)->recordDataPtrOnStream(storage.data_ptr(), stream);
    used.push_back(storage.getWeakStorageImpl());
  }
  future_->markCompleted(outputs_, std::move(used));
  finish();
}

void GpuWork::synchronize() {
  done_.block(current_stream(device_));
  Work::synchronize();
}

bool GpuWork::wait(Milliseconds timeout) {
  synchronize();
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  while (timeout != kNoTimeout && !isCompleted()) {
    TORCH_CHECK_WITH(DistBackendError, std::chrono::steady_clock::now() < deadline,
                     "allfold: the operation timed out: it is not done after ", timeout.count(),
                     " ms");
    std::this_thread::sleep_for(std::chrono::microseconds{100});
  }
  raise_failure_of(links_);
  return true;
}

}  // namespace allfold::pytorch
