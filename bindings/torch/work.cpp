#include "work.hpp"

#include <algorithm>

#include "background.hpp"
#include "errors.hpp"

namespace allfold::pytorch {

FuturePtr make_future(std::vector<c10::Device> gpus) {
  return c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::move(gpus));
}

HostWork::HostWork(int rank, const Operation& operation)
    : Work(rank, operation.type, operation.title, operation.inputs.vec()),
      outputs_(operation.outputs.vec()) {
  // As the first callback, so that the work is done when the future is, whatever the others do.
  future_->addCallback([this](c10::ivalue::Future& future) { finish(future.exception_ptr()); });
}

void HostWork::follow(const Request& request) {
  request_ = request;
  when_done(request, [work = self()](const std::exception_ptr& failure) { work->end(failure); });
}

void HostWork::end(const std::exception_ptr& failure) {
  if (const std::lock_guard lock(hand_out_); !handed_out_) return complete(failure);
  // A callback may wait for another collective, as PowerSGD's do.
  in_background([work = self(), failure] { work->complete(failure); });
}

void HostWork::complete(std::exception_ptr failure) {
  if (completing_.exchange(true)) return;
  try {
    if (!failure) staging_.write_back();
  } catch (...) {
    failure = std::current_exception();
  }
  if (failure) return future_->setError(translate(failure));
  future_->markCompleted(outputs_);
}

bool HostWork::wait(Milliseconds timeout) {
  // Waiting for the request itself saves waking the thread that runs `end`.
  if (request_ && timeout == kNoTimeout) {
    std::exception_ptr failure;
    try {
      request_->wait();
    } catch (const Error&) {
      failure = std::current_exception();
    }
    complete(failure);
  }
  return Work::wait(timeout);
}

FuturePtr HostWork::getFuture() {
  const std::lock_guard lock(hand_out_);
  handed_out_ = true;
  return future_;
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
  std::vector<c10::Device> gpus;
  for (const WorkPtr& part : parts_) {
    const FuturePtr future = part->getFuture();
    std::ranges::copy(future->devices(), std::back_inserter(gpus));
    futures.push_back(future);
  }
  const FuturePtr joint = make_future(std::move(gpus));
  c10::collectAll(futures)->addCallback([joint, futures, outputs = result()](auto& all) {
    if (all.hasError()) return joint->setError(all.exception_ptr());
    // On a GPU this makes the current stream wait, and `joint` takes its event from that.
    for (const FuturePtr& future : futures.vec()) future->wait();
    joint->markCompleted(outputs);
  });
  return joint;
}

}  // namespace allfold::pytorch
