// Operations under way on the CPU, and several as one.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "background.hpp"
#include "flight_recorder.hpp"
#include "operation.hpp"

namespace allfold::pytorch {

class Reservation;

using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using FuturePtr = c10::intrusive_ptr<c10::ivalue::Future>;

/// A future of a list of tensors. It orders its users' streams on `device`, if that is a GPU.
FuturePtr make_future(c10::Device device);

/// What `Work::wait` throws when its own limit passes. The operation carries on.
[[noreturn]] void throw_wait_limit(Milliseconds limit);

class CpuWork : public ProfiledWork {
 public:
  CpuWork(int rank, const TorchOperation& operation, Staging staging);

  Staging& staging() { return staging_; }
  [[nodiscard]] OwningProcess owner() const { return owner_; }
  [[nodiscard]] c10::Device device() const { return device_; }
  [[nodiscard]] at::TensorList outputs() const { return outputs_; }
  [[nodiscard]] bool has_ended() const { return has_ended_; }
  /// Once, with a failure or null, and with no lock held. It does not wait for callbacks.
  void end(const std::exception_ptr& failure);

  bool isCompleted() override;
  bool wait(Milliseconds timeout) override;
  FuturePtr getFuture() override;
  /// It only tells how the operation ends, and does not count as waiting.
  FuturePtr getFutureResult() override;
  // NOLINTNEXTLINE(modernize-use-override): only the newer releases have it.
  bool hasFutureResult() const { return true; }
  std::vector<at::Tensor> result() override { return outputs_; }

  /// Marked as completed if this succeeds.
  FlightRecord record;

 protected:
  /// The program may now depend on it, whether or not it has ended.
  virtual void notice() {}
  /// Until it ends or, if that is positive, until `limit` has passed.
  virtual void block(Milliseconds limit) = 0;
  /// The program asks whether it has ended.
  virtual void poll() = 0;
  /// The program has taken its future, and may wait for that unseen. The future's callbacks get
  /// the result.
  virtual std::shared_ptr<Reservation> expect_callbacks() = 0;

 private:
  struct Futures {
    FuturePtr outputs;
    FuturePtr outcome;
    std::shared_ptr<Reservation> reservation;
  };

  void complete(const Futures& futures) const;

  OwningProcess owner_;
  Staging staging_;
  c10::Device device_;
  std::vector<at::Tensor> outputs_;
  std::atomic<bool> has_ended_{false};
  std::mutex futures_mutex_;
  Futures futures_;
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
