// An operation that is on a stream.
#pragma once

#include <c10/core/Event.h>

#include "gpu.hpp"

namespace allfold::pytorch {

/// The first failure of any of them, as PyTorch's error, or null.
std::exception_ptr failure_of(const GpuLinks& links);

/// Throws that, if there is one. Their failed calls then hold no stream.
void raise_failure_of(const GpuLinks& links);

class GpuWork final : public c10d::Work {
 public:
  /// The operation is the last thing on the current stream.
  GpuWork(int rank, const Operation& operation, GpuLinks links, Staging staging);

  bool isCompleted() override { return done_.query() || !isSuccess(); }
  bool isSuccess() const override { return exception() == nullptr; }
  std::exception_ptr exception() const override { return failure_of(links_); }
  /// Makes the current stream wait.
  void synchronize() override;
  void blockCurrentStream() override { synchronize(); }
  /// The same; with a timeout, the host waits too.
  bool wait(Milliseconds timeout) override;
  FuturePtr getFuture() override { return future_; }
  std::vector<at::Tensor> result() override { return outputs_; }

 private:
  c10::Device device_;
  GpuLinks links_;
  Staging staging_;
  std::vector<at::Tensor> outputs_;
  c10::Event done_{c10::kCUDA};
  FuturePtr future_;
};

inline c10::Stream current_stream(c10::Device device) {
  return c10::impl::getDeviceGuardImpl(c10::kCUDA)->getStream(device);
}

}  // namespace allfold::pytorch
