#include "work.hpp"

#include <algorithm>

#include "bursts.hpp"
#include "collective_queue.hpp"
#include "errors.hpp"

namespace allfold::pytorch {

FuturePtr make_future(c10::Device device) {
  return c10::make_intrusive<c10::ivalue::Future>(
      c10::ListType::ofTensors(),
      device.is_cpu() ? std::vector<c10::Device>{} : std::vector{device});
}

void throw_wait_limit(Milliseconds limit) {
  throw c10::DistBackendError(
      c10::str("allfold: Operation timed out! It is not done after ", limit.count(), " ms"));
}

CpuWork::CpuWork(int rank, const TorchOperation& operation, Staging staging)
    : ProfiledWork(rank, operation),
      staging_(std::move(staging)),
      device_(operation.device()),
      outputs_(operation.outputs.vec()) {}

void CpuWork::end(const std::exception_ptr& failure) {
  if (!failure) record.complete();
  finish(translate(failure));
  std::unique_lock lock(futures_mutex_);
  has_ended_ = true;
  Futures futures{futures_.outputs, futures_.outcome, std::move(futures_.reservation)};
  lock.unlock();
  if (!futures.outputs && !futures.outcome) return;
  // A callback may wait for another operation, as PowerSGD's do.
  in_background([work = c10::intrusive_ptr<CpuWork>::reclaim_copy(this), futures] {
    if (futures.reservation) futures.reservation->enter();
    work->complete(futures);
    if (futures.reservation) futures.reservation->leave(Reservation::AfterCallback::serve);
  });
}

void CpuWork::complete(const Futures& futures) const {
  const std::exception_ptr failure = exception();
  if (futures.outcome) {
    const auto outcome = failure ? c10d::WorkResult::COMM_ERROR : c10d::WorkResult::SUCCESS;
    futures.outcome->markCompleted(c10::IValue(static_cast<std::uint8_t>(outcome)));
  }
  if (!futures.outputs) return;
  if (failure) return futures.outputs->setError(failure);
  futures.outputs->markCompleted(outputs_);
}

bool CpuWork::isCompleted() {
  notice();
  if (!has_ended_ && owner_.is_this_process()) poll();
  return has_ended_;
}

bool CpuWork::wait(Milliseconds timeout) {
  survive_exit();
  notice();
  if (!has_ended_) {
    translating([&] { owner_.check(); });
    block(timeout);
    stop_if_exited();
    if (!has_ended_) throw_wait_limit(timeout);
  }
  return Work::wait(kNoTimeout);
}

FuturePtr CpuWork::getFuture() {
  translating([&] { owner_.check(); });
  if (may_await_future()) notice();
  std::shared_ptr<Reservation> reservation = has_ended_ ? nullptr : expect_callbacks();
  const std::lock_guard lock(futures_mutex_);
  if (futures_.outputs) return futures_.outputs;
  futures_.outputs = make_future(device_);
  if (has_ended_) {
    complete({futures_.outputs, nullptr, nullptr});
  } else {
    futures_.reservation.swap(reservation);
  }
  return futures_.outputs;
}

FuturePtr CpuWork::getFutureResult() {
  const std::lock_guard lock(futures_mutex_);
  if (futures_.outcome) return futures_.outcome;
  futures_.outcome = c10::make_intrusive<c10::ivalue::Future>(c10::AnyEnumType::get());
  if (has_ended_) complete({nullptr, futures_.outcome, nullptr});
  return futures_.outcome;
}

bool JointWork::isCompleted() {
  return std::ranges::all_of(parts_, [](const WorkPtr& part) { return part->isCompleted(); });
}

std::exception_ptr JointWork::exception() const {
  for (const WorkPtr& part : parts_) {
    if (std::exception_ptr failure = part->exception()) return failure;
  }
  return nullptr;
}

void JointWork::synchronize() {
  for (const WorkPtr& part : parts_) part->synchronize();
  Work::synchronize();
}

bool JointWork::wait(Milliseconds timeout) {
  for (const WorkPtr& part : parts_) part->wait(timeout);
  Work::synchronize();
  return true;
}

std::vector<at::Tensor> JointWork::result() {
  std::vector<at::Tensor> all;
  for (const WorkPtr& part : parts_) std::ranges::copy(part->result(), std::back_inserter(all));
  return all;
}

FuturePtr JointWork::getFuture() {
  c10::List<FuturePtr> futures(c10::FutureType::create(c10::ListType::ofTensors()));
  c10::Device device = c10::kCPU;
  for (const WorkPtr& part : parts_) {
    const FuturePtr future = part->getFuture();
    if (!future->devices().empty()) device = future->devices()[0];
    futures.push_back(future);
  }
  const FuturePtr joint = make_future(device);
  c10::collectAll(futures)->addCallback([joint, futures, outputs = result()](auto& all) {
    if (all.hasError()) return joint->setError(all.exception_ptr());
    // On a GPU this makes the current stream wait, and `joint` takes its event from that.
    for (const FuturePtr& future : futures.vec()) future->wait();
    joint->markCompleted(outputs);
  });
  return joint;
}

}  // namespace allfold::pytorch
