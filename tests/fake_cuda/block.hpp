// A thread block on the host (gpu/device/protocol/block.hpp), which checks every access to memory.
#pragma once

#include <array>
#include <atomic>
#include <cstring>

#include "fake_cuda/fibres.hpp"
#include "fake_cuda/state.hpp"
#include "gpu/device/protocol/tree_fold.hpp"
#include "gpu/launch/kernels.hpp"
#include "numeric/cpu_reduce.hpp"
#include "numeric/partials.hpp"
#include "plan/gpu_rms_norm.hpp"
#include "util/clock.hpp"

namespace allfold::fake {

/// What the threads of a block share.
struct BlockState {
  /// Holds threads until enough of them have come.
  struct Barrier {
    int arrived = 0;
    unsigned generation = 0;
    bool all_true = true;
    bool result = true;
  };

  BlockState(int gpu, const char* kernel, unsigned x, unsigned y, int threads)
      : gpu(gpu), x(x), y(y), threads(threads), memory(gpu, kernel) {}

  int gpu;
  unsigned x, y;
  int threads;
  AddressSpace memory;
  Barrier barrier;
  std::array<Barrier, 32> warps;
  std::uint64_t word = 0;
  std::array<std::uint32_t, 2 * plan::most_row_segments> row_partials{};
  /// By warp and lane.
  std::array<std::array<std::uint32_t, gpu::warp_threads>, 32> shuffled{};
  protocol::Workspace workspace{};
  std::vector<std::shared_ptr<Fibre>> fibres;
};

/// One thread's view of its block.
class HostBlock {
 public:
  using Vector = protocol::Vector;

  static constexpr std::uint32_t epoch_mask = ~0U;
  static constexpr std::uint32_t warp_lanes = gpu::warp_threads;
  static constexpr std::uint64_t grace_nanoseconds = 1'000'000;
  static constexpr std::uint32_t polls_between_looks = 64;
  static constexpr bool logs_waits = true;

  HostBlock(BlockState& block, int thread) : block_(block), thread_(thread) {}

  [[nodiscard]] unsigned x() const { return block_.x; }
  [[nodiscard]] unsigned y() const { return block_.y; }
  [[nodiscard]] int thread() const { return thread_; }
  [[nodiscard]] int threads() const { return block_.threads; }
  [[nodiscard]] protocol::Workspace& workspace() const { return block_.workspace; }
  [[nodiscard]] std::uint64_t& shared_word() const { return block_.word; }
  [[nodiscard]] std::uint32_t* row_partials() const { return block_.row_partials.data(); }
  static std::uint64_t nanoseconds() { return to_nanoseconds(Clock::now()); }

  void sync() { sync_all(true); }
  bool sync_all(bool value) { return pass(block_.barrier, threads(), value); }
  bool all_together(bool value) {
    return pass(block_.warps[thread_ / warp_lanes], warp_lanes, value);
  }

  /// The values of all of the warp's lanes.
  std::array<std::uint32_t, warp_lanes> from_lanes(std::uint32_t value) {
    auto& values = block_.shuffled[thread_ / warp_lanes];
    values[thread_ % warp_lanes] = value;
    all_together(true);
    const auto all = values;
    all_together(true);
    return all;
  }

  /// This is not progress, since a thread that is stuck keeps writing to its mailbox.
  void write(std::uint64_t& word, std::uint64_t value) { atomic(word).store(value); }
  void write(std::uint32_t& word, std::uint32_t value) {
    check(&word, sizeof word);
    std::atomic_ref{word}.store(value);
  }
  std::uint64_t read(const std::uint64_t& word) {
    give_way();
    return atomic(word).load();
  }
  std::uint64_t fetch_or(std::uint64_t& word, std::uint64_t bits) {
    return atomic(word).fetch_or(bits);
  }
  std::uint64_t fetch_add(std::uint64_t& word, std::uint64_t value) {
    return atomic(word).fetch_add(value);
  }
  void flip(std::uint64_t& word, std::uint64_t bits) { atomic(word).fetch_xor(bits); }
  void add(std::uint64_t& word, std::uint64_t value) { atomic(word).fetch_add(value); }

  void post(Vector& line, Vector value) {
    const auto halves = numeric::bits_as<std::array<std::uint64_t, 2>>(value);
    for (const int i : {0, 1}) atomic(half_of(line, i)).store(halves[i], std::memory_order_release);
    note_progress();
  }
  Vector peek(const Vector& line) {
    give_way();
    return numeric::bits_as<Vector>(
        std::array{atomic(half_of(line, 0)).load(), atomic(half_of(line, 1)).load()});
  }
  // The last vector of a cache line has its flag. Another process finds the line whole, because
  // that vector is written last and read first.
  void post_together(Vector& line, Vector value) {
    if (!ends_line()) post(line, value);
    all_together(true);
    if (ends_line()) post(line, value);
  }
  Vector peek_together(const Vector& line) {
    const Vector last = ends_line() ? peek(line) : Vector{};
    all_together(true);
    return ends_line() ? last : peek(line);
  }

  static void fence(bool /*system_scope*/) { std::atomic_thread_fence(std::memory_order_seq_cst); }
  static void release(bool system_scope) { fence(system_scope); }
  static void acquire(bool /*system_scope*/) {}
  static void let_next_kernel_start() {}
  static void await_earlier_kernels(const Vector* /*first*/ = {}, const Vector* /*second*/ = {}) {}
  static void prefetch(const std::byte* /*address*/) {}

  Vector load_whole(const std::byte* from) { return load(aligned(from), sizeof(Vector)); }
  void store_whole(std::byte* to, Vector value) { store(aligned(to), sizeof value, value); }
  Vector load(const std::byte* from, std::size_t bytes) {
    Vector value{};
    check(from, bytes = std::min(bytes, sizeof value));
    std::memcpy(&value, from, bytes);
    return value;
  }
  void store(std::byte* to, std::size_t bytes, Vector value) {
    check(to, bytes = std::min(bytes, sizeof value));
    std::memcpy(to, &value, bytes);
  }

  // The first thread does all of the work that a real block shares.

  template <class MoveAt>
  void copy(int count, std::size_t /*longest*/, const MoveAt& move_at) {
    sync();
    // A GPU makes the moves side by side, so they must not rely on their order.
    for (int i = count - 1; thread_ == 0 && i >= 0; --i) {
      const protocol::ByteMove move = move_at(i);
      if (move.bytes == 0 || move.to == move.from) continue;
      const bool reads = cross_link(check(move.from, move.bytes), move.bytes);
      const bool writes = cross_link(check(move.to, move.bytes), move.bytes);
      if (reads && writes) std::memmove(move.to, move.from, move.bytes);
      note_progress();
    }
    sync();
  }

  template <class OperandAt, class OutputAt>
  void reduce(DataType type, Op op, int ranks, const OperandAt& operand, int outputs,
              const OutputAt& output, std::size_t bytes) {
    sync();
    if (thread_ == 0) {
      std::vector<const std::byte*> inputs;
      std::vector<std::uint64_t> scalars;
      for (int rank = 0; rank < ranks; ++rank) {
        inputs.push_back(operand(rank).data);
        scalars.push_back(operand(rank).scalar);
        check(inputs.back(), bytes);
      }
      const std::vector<std::byte> result = reduced(type, op, inputs, scalars.data(), bytes);
      for (int i = 0; i < outputs; ++i) {
        if (output(i) != nullptr) put(output(i), result);
      }
    }
    sync();
  }

  template <class BufferAt>
  void fold(const protocol::FoldShape& shape, const BufferAt& buffer) {
    sync();
    if (thread_ == 0) {
      std::vector<FoldBuffer> buffers;
      for (int i = 0; i <= shape.sources; ++i) {
        const auto [data, partial] = buffers.emplace_back(buffer(i));
        check(data, shape.count * (i == 0 ? shape.rule.widths().of_output(partial)
                                          : shape.rule.widths().of_source(partial)));
      }
      numeric::fold_partials(InstructionSet::portable, shape.rule, std::span{buffers}.subspan(1),
                             buffers[0], shape.count);
      note_progress();
    }
    sync();
  }

  template <class Describe>
  void fold_tree(const Describe& describe) {
    sync();
    if (const protocol::TreeFold fold = describe(); thread_ == 0 && fold.count != 0) {
      std::vector<numeric::SubtreeOperand> operands;
      for (int i = 0; i < fold.sources; ++i) {
        const auto [data, partial, merges] = fold.source(i);
        check(data, fold.count * fold.rule.widths().of_source(partial));
        operands.push_back({{const_cast<std::byte*>(data), partial}, merges});
      }
      std::vector<std::byte> result(
          fold.count * (fold.copies ? fold.rule.widths().of_source(fold.partial)
                                    : fold.rule.widths().of_output(fold.makes_partials)));
      if (fold.copies) {
        std::memcpy(result.data(), operands[0].buffer.data, result.size());
      } else {
        numeric::fold_subtrees(InstructionSet::portable, fold.rule, operands,
                               {result.data(), fold.makes_partials}, fold.count);
      }
      put(fold.to, result);
      if (fold.also_to != nullptr) put(fold.also_to, result);
      note_progress();
    }
    sync();
  }

  void nvls_sum(const protocol::NvlsSum& job) {
    if (thread_ != 0 || job.bytes == 0) return;
    const std::vector<std::byte*> inputs = block_.memory.members(job.from, job.bytes);
    const std::vector<std::byte> result =
        reduced(job.type, Op::sum, {inputs.begin(), inputs.end()}, nullptr, job.bytes);
    if (!job.to_everyone) return put(job.to, result);
    for (std::byte* to : block_.memory.members(job.to, job.bytes)) std::ranges::copy(result, to);
  }

  /// Returns the GPU that has the memory, or `host`.
  int check(const void* address, std::size_t bytes) {
    const std::size_t offset =
        reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(&workspace());
    return offset < sizeof(protocol::Workspace) ? block_.gpu : block_.memory.check(address, bytes);
  }

  static std::vector<std::byte> reduced(DataType type, Op op,
                                        const std::vector<const std::byte*>& inputs,
                                        const std::uint64_t* scalars, std::size_t bytes) {
    std::vector<std::byte> result(bytes);
    numeric::find_kernel(InstructionSet::portable, type, op)(
        {inputs.data(), static_cast<int>(inputs.size()), scalars, result.data(), nullptr, bytes});
    return result;
  }

  static Vector reduced(DataType type, Op op, std::span<const Vector> vectors) {
    std::vector<const std::byte*> inputs;
    for (const Vector& vector : vectors)
      inputs.push_back(reinterpret_cast<const std::byte*>(&vector));
    Vector result;
    std::memcpy(&result, reduced(type, op, inputs, nullptr, sizeof result).data(), sizeof result);
    return result;
  }

 private:
  template <class Byte>
  static Byte* aligned(Byte* address) {
    if (reinterpret_cast<std::uintptr_t>(address) % sizeof(Vector) != 0)
      report_misuse("a kernel uses a misaligned vector");
    return address;
  }

  static const std::uint64_t& half_of(const Vector& line, int half) {
    return reinterpret_cast<const std::uint64_t*>(&line)[half];
  }

  std::atomic_ref<std::uint64_t> atomic(const std::uint64_t& word) {
    block_.memory.check(&word, sizeof word);
    return std::atomic_ref{const_cast<std::uint64_t&>(word)};
  }

  [[nodiscard]] bool ends_line() const { return thread_ % 8 == 7; }

  /// Only now and then, so that a thread whose data has come does not wait for nothing.
  void give_way() {
    if (++loads_ % 32 == 0) Fibre::yield();
  }

  bool pass(BlockState::Barrier& barrier, int threads, bool value) {
    const unsigned generation = barrier.generation;
    barrier.all_true &= value;
    if (++barrier.arrived == threads) {
      barrier = {0, generation + 1, true, barrier.all_true};
    }
    while (barrier.generation == generation) Fibre::yield();
    return barrier.result;
  }

  void put(std::byte* to, const std::vector<std::byte>& bytes) {
    check(to, bytes.size());
    std::ranges::copy(bytes, to);
    note_progress();
  }

  /// Adds the link's time to the GPU's clock, and returns whether the data gets through.
  [[nodiscard]] bool cross_link(int owner, std::size_t bytes) const {
    if (owner == block_.gpu) return true;
    const Machine& machine = state().machine;
    const Link to_host{.gigabytes_per_second = machine.host_gigabytes_per_second};
    const Link& link = owner == host ? to_host : machine.links[block_.gpu][owner];
    while (link.fault == LinkFault::hangs) Fibre::yield();
    state().contexts[block_.gpu].milliseconds += bytes / link.gigabytes_per_second / 1e6;
    return link.fault != LinkFault::drops_data;
  }

  BlockState& block_;
  int thread_;
  unsigned loads_ = 0;
};

}  // namespace allfold::fake
