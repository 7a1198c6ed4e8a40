// One of PyTorch's calls, on its way to a communicator.
#pragma once

#include <ATen/record_function.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/ScopeExit.h>

#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "allfold/communicator.hpp"
#include "staging.hpp"

namespace allfold::pytorch {

using Milliseconds = std::chrono::milliseconds;
using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

/// The timeout of a communicator while nobody waits for it.
inline constexpr Seconds no_timeout{1e9};

/// A call has the group's timeout unless its own is positive.
inline Milliseconds effective_timeout(Milliseconds own, Milliseconds of_group) {
  return own > Milliseconds::zero() ? own : of_group;
}

struct TorchOperation {
  c10d::OpType type;
  const char* name;
  at::TensorList inputs;
  /// What its future holds.
  at::TensorList outputs;
  bool async = true;
  /// See `effective_timeout`.
  Milliseconds timeout{};
  /// Its later calls depend on the results of its earlier ones.
  bool is_composite = false;
  /// The root, or the other end of a message. Like the rows, it is only for PyTorch's tools.
  std::optional<int> peer{};
  c10::IntArrayRef input_rows{};
  c10::IntArrayRef output_rows{};
  /// The back end fills in the rest.
  const char* backend = "";
  /// Messages and collectives are numbered apart.
  bool is_message = false;
  std::uint64_t sequence_number = 0;

  [[nodiscard]] c10::Device device() const {
    if (!inputs.empty()) return inputs[0].device();
    return outputs.empty() ? c10::Device(c10::kCPU) : outputs[0].device();
  }
  /// For the profiler.
  [[nodiscard]] std::string title() const { return c10::str(backend, ":", name); }
};

/// Makes Allfold's calls for an operation. It may run later, and on another thread.
using Calls = std::function<void(Communicator&, Stream)>;

/// Checks an operation's tensors and gives them buffers. It reads and writes no data.
using Prepare = c10::function_ref<Calls(Staging&)>;

/// The base of every kind of work. An asynchronous one is a range in the profiler.
class ProfiledWork : public c10d::Work {
 public:
  ProfiledWork(int rank, const TorchOperation& operation)
      : ProfiledWork(rank, operation, operation.async && at::hasCallbacks()) {}

  std::uint64_t getSequencenumber() const override { return sequence_number_; }

 private:
  ProfiledWork(int rank, const TorchOperation& operation, bool is_profiled)
      : Work(rank, operation.type, is_profiled ? operation.title().c_str() : nullptr,
             is_profiled ? std::optional(operation.inputs.vec()) : std::nullopt),
        sequence_number_(operation.sequence_number) {}

  std::uint64_t sequence_number_;
};

}  // namespace allfold::pytorch
