// One thread's view of a simulated block (gpu/device/protocol/block.hpp), with a defect if a test
// plants one.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <stdexcept>
#include <utility>

#include "gpu/device/protocol/scratch.hpp"
#include "numeric/cpu_reduce.hpp"
#include "numeric/partials.hpp"
#include "simulator/job.hpp"
#include "simulator/machine.hpp"

namespace allfold::simulator {

/// One cache line wide.
struct Warp {
  Machine::Barrier barrier{protocol::ll128_lanes};
  std::array<protocol::Vector, protocol::ll128_lanes> line{};
};

/// What a block's threads share.
struct BlockState {
  Machine::Barrier barrier;
  protocol::Workspace workspace{};
  std::uint64_t word = 0;
  std::array<Warp, 4> warps{};
};

inline protocol::Vector reduce_vectors(DataType type, Op op, int ranks,
                                       const protocol::Vector* values,
                                       const std::uint64_t* scalars) {
  std::array<const std::byte*, protocol::max_ranks> inputs{};
  for (int rank = 0; rank < ranks; ++rank)
    inputs[rank] = reinterpret_cast<const std::byte*>(&values[rank]);
  protocol::Vector result{};
  numeric::find_kernel(InstructionSet::portable, type,
                       op)({inputs.data(), ranks, scalars, reinterpret_cast<std::byte*>(&result),
                            nullptr, sizeof result});
  return result;
}

class SimulatedBlock {
 public:
  using Vector = protocol::Vector;

  static constexpr std::uint32_t epoch_mask = 15;
  static constexpr std::uint32_t warp_lanes = protocol::ll128_lanes;
  static constexpr std::uint64_t grace_nanoseconds = 1000;
  static constexpr std::uint32_t polls_between_looks = 64;
  static constexpr bool logs_waits = false;

  SimulatedBlock(Machine& machine, BlockState& state, int thread,
                 const protocol::GpuScratch& scratch, Defect defect)
      : machine_(machine), state_(state), thread_(thread), scratch_(scratch), defect_(defect) {}

  [[nodiscard]] int thread() const { return thread_; }
  [[nodiscard]] int threads() const { return static_cast<int>(state_.barrier.threads); }
  [[nodiscard]] protocol::Workspace& workspace() const { return state_.workspace; }
  [[nodiscard]] std::uint64_t& shared_word() const { return state_.word; }
  [[nodiscard]] std::uint64_t nanoseconds() const { return machine_.now() + 1; }

  void sync() {
    if (defect_ != Defect::removed_barrier) sync_all(true);
  }
  bool sync_all(bool value) { return machine_.sync(state_.barrier, value); }

  void write(std::uint64_t& word, std::uint64_t value) { store(&word, &value, sizeof value); }
  std::uint64_t read(const std::uint64_t& word) {
    std::uint64_t value = 0;
    load(&value, &word, sizeof value);
    return value;
  }
  // Nothing but these writes their words, so no store to one is pending.
  std::uint64_t fetch_or(std::uint64_t& word, std::uint64_t bits) {
    machine_.yield();
    return std::exchange(word, word | bits);
  }
  std::uint64_t fetch_add(std::uint64_t& word, std::uint64_t value) {
    machine_.yield();
    return std::exchange(word, word + value);
  }
  void flip(std::uint64_t& word, std::uint64_t bits) {
    machine_.yield();
    word ^= bits;
  }
  void add(std::uint64_t& word, std::uint64_t value) {
    machine_.yield();
    word += value;
  }
  void post(Vector& line, Vector value) {
    store(&line.x, &value.x, 8);
    machine_.store(&line.z, &value.z, 8);
  }
  Vector peek(const Vector& line) {
    Vector value{};
    load(&value, &line, sizeof value);
    return value;
  }
  void post_together(Vector& line, Vector value) {
    warp().line[thread_ % warp_lanes] = value;
    all_together(true);
    if (defect_ == Defect::torn_line) {
      post(line, value);
    } else if (thread_ % warp_lanes == 0) {
      machine_.store_whole(&line, warp().line.data(), sizeof warp().line);
    }
    all_together(true);
  }
  Vector peek_together(const Vector& line) {
    if (thread_ % warp_lanes == 0) machine_.load(warp().line.data(), &line, sizeof warp().line);
    all_together(true);
    const Vector value = warp().line[thread_ % warp_lanes];
    all_together(true);
    return value;
  }
  bool all_together(bool value) { return machine_.sync(warp().barrier, value); }

  /// The next kernel starts as this block ends its share, and its first wait runs `end_kernel`.
  void start_next_early(std::function<void()> end_kernel) { end_kernel_ = std::move(end_kernel); }
  void let_next_kernel_start() {}
  void await_earlier_kernels(const Vector* /*first*/ = {}, const Vector* /*second*/ = {}) {
    if (end_kernel_) std::exchange(end_kernel_, nullptr)();
  }
  void prefetch(const std::byte* /*address*/) {}

  void fence(bool /*system_scope*/) {
    if (defect_ != Defect::weakened_release) machine_.fence();
  }

  void release(bool system_scope) { fence(system_scope); }
  /// Loads are never reordered here.
  void acquire(bool /*system_scope*/) {}

  Vector load_whole(const std::byte* from) { return load(from, sizeof(Vector)); }
  void store_whole(std::byte* to, Vector value) { store(to, sizeof value, value); }
  void store(std::byte* to, std::size_t bytes, Vector value) {
    store(to, &value, std::min(bytes, sizeof value));
  }
  Vector load(const std::byte* from, std::size_t bytes) {
    Vector value{};
    load(&value, from, std::min(bytes, sizeof value));
    return value;
  }

  template <class MoveAt>
  void copy(int count, std::size_t longest, const MoveAt& move_at) {
    for (int i = 0; i < count; ++i) {
      const protocol::ByteMove move = move_at(i);
      if (move.to == move.from) continue;
      share(std::min(move.bytes, longest), [&](std::size_t at, std::size_t bytes) {
        const Vector value = load(move.from + at, bytes);
        store(move.to + at, &value, bytes);
      });
    }
  }

  template <class OperandAt, class OutputAt>
  void reduce(DataType type, Op op, int ranks, const OperandAt& operand, int outputs,
              const OutputAt& output, std::size_t total) {
    share(total, [&](std::size_t at, std::size_t bytes) {
      std::array<Vector, protocol::max_ranks> values{};
      std::array<std::uint64_t, protocol::max_ranks> scalars{};
      for (int rank = 0; rank < ranks; ++rank) {
        values[rank] = load(operand(rank).data + at, bytes);
        scalars[rank] = operand(rank).scalar;
      }
      const Vector result = reduce_vectors(type, op, ranks, values.data(), scalars.data());
      for (int i = 0; i < outputs; ++i) {
        if (output(i) != nullptr) store(output(i) + at, bytes, result);
      }
    });
  }

  template <class BufferAt>
  void fold(const protocol::FoldShape& shape, const BufferAt& buffer) {
    const std::size_t wide = size_of(partial_type(shape.rule.type, shape.rule.op));
    const auto part_of = [&](int index, std::size_t at, std::size_t bytes) {
      const std::size_t width = buffer(index).partial ? wide : size_of(shape.rule.type);
      return std::span{buffer(index).data + at / wide * width, bytes / wide * width};
    };
    share(shape.count * wide, [&](std::size_t at, std::size_t bytes) {
      std::vector<Vector> values(shape.sources + 1);
      std::vector<FoldBuffer> buffers;
      for (int i = 0; i <= shape.sources; ++i) {
        if (i > 0) values[i] = load(part_of(i, at, bytes).data(), part_of(i, at, bytes).size());
        buffers.push_back({reinterpret_cast<std::byte*>(&values[i]), buffer(i).partial});
      }
      numeric::fold_partials(InstructionSet::portable, shape.rule, std::span{buffers}.subspan(1),
                             buffers[0], bytes / wide);
      store(part_of(0, at, bytes).data(), part_of(0, at, bytes).size(), values[0]);
    });
  }

  /// The tree's order is one of those that NVLS may choose.
  void nvls_sum(const protocol::NvlsSum& job) {
    const int ranks = scratch_.everyone();
    const auto on_rank = [&](int rank, const std::byte* address) {
      const std::size_t offset = offset_from(scratch_.region(ranks), address);
      if (offset >= scratch_.geometry().region_bytes() || (offset | job.bytes) % 16 != 0)
        throw std::logic_error("not whole vectors at a multicast address");
      return scratch_.region(rank) + offset;
    };
    reduce(
        job.type, Op::sum, ranks,
        [&](int rank) {
          return protocol::RankOperand{on_rank(rank, job.from), 0};
        },
        job.to_everyone ? ranks : 1,
        [&](int rank) { return job.to_everyone ? on_rank(rank, job.to) : job.to; }, job.bytes);
  }

 private:
  [[nodiscard]] Warp& warp() const { return state_.warps.at(thread_ / warp_lanes); }

  /// Deals out vectors from a different thread each time, so that no thread can count on its own.
  template <class Visit>
  void share(std::size_t total, const Visit& visit) {
    const std::size_t first = (thread_ + ++deals_) % threads() * sizeof(Vector);
    for (std::size_t at = first; at < total; at += threads() * sizeof(Vector)) {
      visit(at, std::min(total - at, sizeof(Vector)));
    }
  }

  void load(void* value, const void* address, std::size_t bytes) {
    machine_.yield();
    machine_.load(value, translate(address), bytes);
  }

  void store(void* address, const void* value, std::size_t bytes) {
    machine_.yield();
    // A workspace is also written without the block's help, so it is never delayed.
    if (offset_from(&workspace(), address) < sizeof(protocol::Workspace)) {
      std::memcpy(address, value, bytes);
    } else {
      machine_.store(translate(address), value, bytes);
    }
  }

  static std::size_t offset_from(const void* base, const void* address) {
    return reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(base);
  }

  /// To reuse slots a hop early, makes each second slot the same memory as the first.
  [[nodiscard]] std::byte* translate(const void* address) const {
    auto* byte = static_cast<std::byte*>(const_cast<void*>(address));
    const plan::Geometry& geometry = scratch_.geometry();
    for (int rank = 0; defect_ == Defect::early_reuse && rank < int(geometry.ranks); ++rank) {
      const std::size_t slot =
          offset_from(scratch_.slot(rank, 0, 0, 0), byte) / geometry.slot_bytes;
      if (slot < 2 * geometry.channels && slot % 2 == 1) return byte - geometry.slot_bytes;
    }
    return byte;
  }

  Machine& machine_;
  BlockState& state_;
  int thread_;
  const protocol::GpuScratch& scratch_;
  Defect defect_;
  int deals_ = 0;
  std::function<void()> end_kernel_;
};

}  // namespace allfold::simulator
