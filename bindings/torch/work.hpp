// Operations under way on the CPU, and several as one.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <vector>

#include "allfold/group.hpp"
#include "link.hpp"

namespace allfold::pytorch {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using FuturePtr = c10::intrusive_ptr<c10::ivalue::Future>;

/// A future of a list of tensors. It orders its users' streams on those of `gpus`.
FuturePtr make_future(std::vector<c10::Device> gpus = {});

class HostWork final : public c10d::Work {
 public:
  HostWork(int rank, const Operation& operation);

  Staging& staging() { return staging_; }
  /// Ends when `request` does. Call it before anybody else sees this.
  void follow(const Request& request);
  /// Ends it, with a failure or null, and does not wait for the future's callbacks.
  void end(const std::exception_ptr& failure);
  void set_source(int rank) { source_ = rank; }

  bool wait(Milliseconds timeout) override;
  FuturePtr getFuture() override;
  std::vector<at::Tensor> result() override { return outputs_; }
  int sourceRank() const override { return source_; }

 private:
  c10::intrusive_ptr<HostWork> self() { return c10::intrusive_ptr<HostWork>::reclaim_copy(this); }
  void complete(std::exception_ptr failure);

  Staging staging_{c10::kCPU};
  std::vector<at::Tensor> outputs_;
  std::optional<Request> request_;
  const FuturePtr future_ = make_future();
  std::atomic<int> source_{-1};
  std::atomic<bool> completing_{false};
  /// While this is held and `handed_out_` is false, the future has no foreign callback.
  std::mutex hand_out_;
  bool handed_out_ = false;
};

class JointWork final : public c10d::Work {
 public:
  JointWork(int rank, std::vector<WorkPtr> parts)
      : Work(rank, c10d::OpType::COALESCED), parts_(std::move(parts)) {}

  bool isCompleted() override;
  bool isSuccess() const override { return exception() == nullptr; }
  std::exception_ptr exception() const override;
  void synchronize() override;
  bool wait(Milliseconds timeout) override;
  FuturePtr getFuture() override;
  std::vector<at::Tensor> result() override;

 private:
  std::vector<WorkPtr> parts_;
};

}  // namespace allfold::pytorch
