#include "gpu_work.hpp"

#include <thread>

#include "errors.hpp"

namespace allfold::pytorch {

std::exception_ptr failure_of(const GpuComms& comms) {
  for (const auto& each : comms) {
    if (const auto error = each->comm.error())
      return translate(std::make_exception_ptr(*error), each->note);
  }
  return nullptr;
}

void raise_failure_of(const GpuComms& comms) {
  const std::exception_ptr failure = failure_of(comms);
  if (!failure) return;
  for (const auto& each : comms) {
    if (!each->comm.error()) continue;
    each->has_raised = true;
    each->comm.hold_failed_calls(nullptr);
  }
  std::rethrow_exception(failure);
}

GpuWork::GpuWork(int rank, const TorchOperation& operation, GpuComms comms, const Staging& staging,
                 c10::Stream caller)
    : ProfiledWork(rank, operation),
      stream_(current_stream(operation.device())),
      caller_(caller),
      comms_(std::move(comms)),
      memory_(staging.storages().vec()),
      outputs_(operation.outputs.vec()),
      future_(make_future(operation.device())) {
  done_.record(stream_);
  std::vector<c10::ivalue::Future::WeakStorage> used;
  used.reserve(outputs_.size());
  for (const at::Tensor& output : outputs_) used.push_back(output.storage().getWeakStorageImpl());
  future_->markCompleted(outputs_, std::move(used));
  finish();
}

GpuWork::~GpuWork() {
  try {
    release_memory(false);
  } catch (const std::exception&) {
    // CUDA has failed or ended, so nothing runs any more.
  }
}

void GpuWork::release_memory(bool caller_has_waited) {
  std::unique_lock lock(mutex_);
  const std::vector<c10::Storage> memory = std::exchange(memory_, {});
  lock.unlock();
  if (caller_has_waited) return;
  for (const c10::Storage& storage : memory)
    c10::impl::getDeviceGuardImpl(c10::kCUDA)->recordDataPtrOnStream(storage.data_ptr(), stream_);
}

void GpuWork::end_burst() const {
  for (const auto& each : comms_) each->bursts.end();
}

bool GpuWork::isCompleted() {
  end_burst();
  return done_.query() || !isSuccess();
}

FuturePtr GpuWork::getFuture() {
  if (may_await_future()) end_burst();
  return future_;
}

void GpuWork::synchronize() {
  end_burst();
  const c10::Stream waiting = current_stream(stream_.device());
  done_.block(waiting);
  release_memory(waiting == caller_);
  Work::synchronize();
}

bool GpuWork::wait(Milliseconds timeout) {
  synchronize();
  const Clock::time_point start = Clock::now();
  while (timeout != kNoTimeout && !isCompleted()) {
    if (Seconds{Clock::now() - start} >= Seconds{timeout}) throw_wait_limit(timeout);
    std::this_thread::sleep_for(std::chrono::microseconds{100});
  }
  stop_if_exited();
  raise_failure_of(comms_);
  return true;
}

}  // namespace allfold::pytorch
