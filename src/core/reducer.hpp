// Where the local work of a schedule (plan/schedule.hpp) runs: its reductions and its copies. There
// is a reducer for the CPU and one for a GPU. The transfers between ranks are a transport's job.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "core/call.hpp"

namespace allfold {

/// The type in which a subtree's result travels without changing a bit of the whole tree's.
constexpr DataType partial_type(DataType type, Op op) {
  const bool rounds = is_floating(type) && size_of(type) < 4 && op != Op::min && op != Op::max;
  return rounds ? DataType::float32 : type;
}

/// Whether leaves, subtrees and the root all look alike.
constexpr bool partials_are_results(DataType type, Op op) {
  return partial_type(type, op) == type && op != Op::avg && op != Op::premul_sum;
}

/// An input or the output of one node of the reduction tree.
struct FoldBuffer {
  std::byte* data = nullptr;
  /// It holds a subtree's result, in `partial_type`. Otherwise it holds the call's own type: one
  /// rank's input, or the final result.
  bool partial = false;
};

/// `copy` and `fold` return true if they have only queued their work on the call's stream, where
/// it runs in order. Its output may then be used once a later `fence` has passed.
class Reducer {
 public:
  /// Says, without waiting, whether the work that was queued before it has finished.
  using Fence = std::function<bool()>;

  Reducer() = default;
  Reducer(const Reducer&) = delete;
  Reducer& operator=(const Reducer&) = delete;
  virtual ~Reducer() = default;

  /// As `Backend::check_buffer`.
  virtual void check_buffer(const char* argument, const void* data, std::size_t bytes) = 0;
  /// Throws UsageError if the stream is being captured, since the CPU takes no part in a replay.
  virtual void check_stream(Stream /*stream*/) const {}
  /// Scratch memory that both this reducer and the transports can use.
  [[nodiscard]] virtual std::shared_ptr<std::byte> allocate(std::size_t bytes) const = 0;

  [[nodiscard]] virtual bool copy(void* to, const void* from, std::size_t bytes,
                                  Stream stream) const = 0;
  /// Reduces `count` elements of `inputs` in the tree's order, as a part of `call` on `ranks`
  /// ranks. The only input that a pre-multiplied sum takes is this rank's own. On a GPU the
  /// buffers, and the call's scalar if it has an address, must be in scratch memory.
  [[nodiscard]] virtual bool fold(const Call& call, int ranks, std::span<const FoldBuffer> inputs,
                                  FoldBuffer output, std::size_t count) const = 0;
  /// Null if there is nothing to wait for.
  [[nodiscard]] virtual Fence fence(Stream /*stream*/) const { return nullptr; }

  /// Keeps what a failed call would have written from passing for a result, where its caller
  /// might use it without having seen the failure.
  virtual void discard_output(const Call& /*call*/, int /*rank*/, int /*ranks*/) const noexcept {}
};

}  // namespace allfold
