// An operation that is on a stream.
#pragma once

#include <c10/core/Event.h>

#include "gpu.hpp"

namespace allfold::pytorch {

/// The first failure of any of them, as PyTorch's error, or null.
std::exception_ptr failure_of(const GpuComms& comms);

/// Throws that, if there is one. Their failed calls then hold no stream.
void raise_failure_of(const GpuComms& comms);

class GpuWork final : public ProfiledWork {
 public:
  /// The operation is the last thing on the current stream. The program made it on `caller`.
  GpuWork(int rank, const TorchOperation& operation, GpuComms comms, const Staging& staging,
          c10::Stream caller);
  ~GpuWork() override;

  bool isCompleted() override;
  bool isSuccess() const override { return exception() == nullptr; }
  std::exception_ptr exception() const override { return failure_of(comms_); }
  /// Makes the current stream wait.
  void synchronize() override;
  void blockCurrentStream() override { synchronize(); }
  /// The same; with a timeout, the host waits too.
  bool wait(Milliseconds timeout) override;
  FuturePtr getFuture() override;
  std::vector<at::Tensor> result() override { return outputs_; }

 private:
  void end_burst() const;
  /// Lets go of the memory. Unless the caller's stream has waited, PyTorch's allocator must keep it
  /// until the operation is done, and notices that only once the GPU has got there.
  void release_memory(bool caller_has_waited);

  c10::Stream stream_;
  c10::Stream caller_;
  GpuComms comms_;
  std::vector<c10::Storage> memory_;
  std::vector<at::Tensor> outputs_;
  c10::Event done_{c10::kCUDA};
  FuturePtr future_;
};

}  // namespace allfold::pytorch
