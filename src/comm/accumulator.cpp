// An accumulator's buffers are a stack. The values of this rank's finished subtrees are at the
// bottom, and above them are those that wait for a sibling within the current subtree.
#include "allfold/accumulator.hpp"

#include <algorithm>
#include <bit>
#include <vector>

#include "allfold/memory.hpp"
#include "comm/parts.hpp"
#include "core/failure.hpp"
#include "gpu/runtime/backend.hpp"
#include "numeric/partials.hpp"
#include "numeric/scalar.hpp"

namespace allfold {

class Accumulator::State {
 public:
  State(comm::CommunicatorState& comm, Parts parts, std::size_t count, DataType type,
        const ReduceOp& op)
      : comm_(comm.weak_from_this()),
        device_(*comm.options().device),
        call_(describe(comm, parts, count, type, op)),
        op_(op),
        counts_(parts.counts.begin(), parts.counts.end()),
        own_parts_(parts.counts[comm.rank()]),
        dealing_(parts.counts, type, call_.op),
        subtrees_(dealing_.of_rank(comm.rank())),
        stride_(round_up(count * size_of(is_folded() ? partial_type(type, call_.op) : type), 256)) {
    for (std::size_t below = 0; below < subtrees_.size(); ++below) {
      const std::size_t waiting = std::bit_width(subtrees_[below].parts - 1U);
      buffers_ = std::max(buffers_, below + std::max<std::size_t>(waiting, 1));
    }
    allocate_buffers();
  }

  [[nodiscard]] int missing() const { return own_parts_ - added_; }
  [[nodiscard]] std::size_t bytes() const {
    return buffers_ * stride_ + (keeps_scalar() ? size_of(call_.type) : 0);
  }
  void reset() { added_ = 0; }

  void add(ConstBuffer part, Stream stream) {
    const auto comm = communicator();
    check_part(*comm, {"part", part}, stream);
    if (added_ == 0 && has_pending_call()) allocate_buffers();
    if (call_.count != 0) push(static_cast<const std::byte*>(part.data), stream);
    if (keeps_scalar()) keep_scalar(stream);
    ++added_;
  }

  void finish(const comm::PartsTarget& target) {
    if (missing() != 0) {
      throw UsageError(concat(target.kind, ": the accumulator has ", added_, " of this rank's ",
                              own_parts_, " parts"));
    }
    const auto comm = communicator();
    try {
      comm::submit_accumulated(
          *comm, {memory_, call_.count, call_.type, stride_, is_folded()}, Parts{counts_},
          keeps_scalar() ? ReduceOp::premul_sum_at(kept_scalar()) : op_, target);
    } catch (...) {
      if (!is_refusal(std::current_exception())) reset();
      throw;
    }
    reset();
  }

 private:
  static Call describe(const comm::CommunicatorState& comm, Parts parts, std::size_t count,
                       DataType type, const ReduceOp& op) {
    const comm::ArgumentChecks check("accumulator", CallKind::all_reduce, comm.size());
    check.parts(parts);
    check.buffer({"a part", {nullptr, 0, type}});
    if (count > comm::longest_buffer / size_of(type))
      check.refuse("count is ", count, ", more than memory holds");
    Call call{.type = type, .count = count};
    check.reduction(op, call);
    return call;
  }

  /// A lone part is kept as it is, so that one on each rank makes the ordinary call.
  [[nodiscard]] bool is_folded() const { return own_parts_ > 1; }

  /// A scalar in memory is read when a part is added, so a lone part has a copy of it after it.
  [[nodiscard]] bool keeps_scalar() const {
    return own_parts_ == 1 && call_.scalar_address != nullptr;
  }
  [[nodiscard]] std::byte* kept_scalar() const { return memory_.get() + buffers_ * stride_; }

  [[nodiscard]] std::shared_ptr<comm::CommunicatorState> communicator() const {
    auto comm = comm_.lock();
    if (!comm) throw UsageError("this accumulator's communicator has been destroyed");
    return comm;
  }

  /// Whether a call that is queued, or runs in the background, has yet to read the buffers.
  [[nodiscard]] bool has_pending_call() const {
    // Dropping a copy also orders this thread after one that has dropped its own.
    return std::shared_ptr{memory_}.use_count() > 2;
  }

  void allocate_buffers() {
    memory_ = comm::or_resource_error(
        [&] { return std::shared_ptr<std::byte[]>(allocate_array<std::byte>(bytes(), device_)); });
  }

  void check_part(comm::CommunicatorState& comm, const comm::Argument& part, Stream stream) const {
    const comm::ArgumentChecks check("add", CallKind::all_reduce, comm.size());
    check.buffer(part);
    if (part.buffer.count != call_.count || (part.buffer.type != call_.type && !part.is_absent())) {
      check.refuse("part has ", part.buffer.count, " × ", part.buffer.type,
                   ", but the accumulator takes ", call_.count, " × ", call_.type);
    }
    if (missing() == 0)
      throw UsageError(concat("add: the accumulator has all ", own_parts_, " parts of this rank"));
    comm.check_buffer("add", part, &stream);
    if (call_.scalar_address != nullptr)
      comm.check_buffer("add", {"op's scalar", {call_.scalar_address, 1, call_.type}}, &stream);
  }

  void push(const std::byte* part, Stream stream) {
    const int number = subtrees_[0].first + added_;
    const auto subtree = std::ranges::upper_bound(subtrees_, number, {}, &Subtree::first) - 1;
    const int index = number - subtree->first;
    const int merges = merges_after(index, subtree->parts);
    const std::size_t place =
        subtree - subtrees_.begin() + std::popcount(static_cast<unsigned>(index)) - merges;
    run({.rule = call_.fold_rule(dealing_.parts()),
         .scalar_address = call_.scalar_address,
         .part = part,
         .to = memory_.get() + place * stride_,
         .stride = stride_,
         .count = call_.count,
         .merges = merges,
         .copies = !is_folded() || !subtree->partial},
        stream);
  }

  void keep_scalar(Stream stream) {
    StackPush copy{};
    copy.rule = call_.fold_rule(1);
    copy.part = static_cast<const std::byte*>(call_.scalar_address);
    copy.to = kept_scalar();
    copy.count = 1;
    copy.copies = true;
    run(copy, stream);
  }

  void run(StackPush work, Stream stream) {
    if (device_.is_cuda()) return gpu::push_part(work, device_.index(), stream);
    work.rule.scalar = numeric::scalar_of(call_);
    numeric::push_part(communicator()->options().instruction_set, work);
  }

  std::weak_ptr<comm::CommunicatorState> comm_;
  Device device_;
  /// It has only the type, the count and the operator.
  Call call_;
  ReduceOp op_;
  std::vector<int> counts_;
  int own_parts_;
  Dealing dealing_;
  /// This rank's.
  std::span<const Subtree> subtrees_;
  std::size_t stride_;
  std::size_t buffers_ = 0;
  std::shared_ptr<std::byte[]> memory_;
  int added_ = 0;
};

Accumulator::Accumulator(Communicator& comm, Parts parts, std::size_t count, DataType type,
                         const ReduceOp& op)
    : state_(comm::or_resource_error(
          [&] { return std::make_unique<State>(comm.state(), parts, count, type, op); })) {}
Accumulator::Accumulator(Accumulator&& other) noexcept = default;
Accumulator& Accumulator::operator=(Accumulator&& other) noexcept = default;
Accumulator::~Accumulator() = default;

Accumulator::State& Accumulator::state() const {
  if (!state_) throw UsageError("this accumulator has been moved from");
  return *state_;
}

void Accumulator::add(ConstBuffer part, Stream stream) { state().add(part, stream); }
int Accumulator::missing() const { return state().missing(); }
void Accumulator::reset() { state().reset(); }
std::size_t Accumulator::bytes() const { return state().bytes(); }

void Accumulator::all_reduce(Buffer recv, Stream stream) {
  state().finish({CallKind::all_reduce, recv, stream});
}

void Accumulator::reduce(Buffer recv, int root, Stream stream) {
  state().finish({CallKind::reduce, recv, stream, root});
}

void Accumulator::reduce_scatter(Buffer recv, Stream stream) {
  state().finish({CallKind::reduce_scatter, recv, stream});
}

void Accumulator::reduce_scatter(Pieces pieces, Buffer recv, Stream stream) {
  state().finish({CallKind::reduce_scatter_uneven, recv, stream, 0, pieces});
}

}  // namespace allfold
