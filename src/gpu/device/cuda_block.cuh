// A CUDA thread block, as the `ThreadBlock` of gpu/device/protocol/block.hpp.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/device/copy.cuh"
#include "gpu/device/fold.cuh"
#include "gpu/device/nvls.cuh"
#include "gpu/device/protocol/block.hpp"
#include "gpu/device/reduce.cuh"
#include "gpu/device/tree_fold.cuh"
#include "plan/gpu_rms_norm.hpp"

namespace allfold::gpu {

/// Holds nothing: its memory is the block's shared memory.
class CudaBlock {
 public:
  static constexpr std::uint32_t epoch_mask = ~0U;
  static constexpr std::uint32_t warp_lanes = warp_threads;
  static constexpr std::uint64_t grace_nanoseconds = 5'000'000;
  /// About a millisecond. A look at the mailbox crosses PCIe.
  static constexpr std::uint32_t polls_between_looks = 2048;
  static constexpr bool logs_waits = true;

  /// Volatile, or the compiler keeps all that follows from it in registers across every loop.
  __device__ static int thread() {
    int index;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
    return index;
  }
  __device__ static int threads() { return block_threads; }
  __device__ static protocol::Workspace& workspace() { return shared<protocol::Workspace>(); }
  __device__ static std::uint64_t& shared_word() { return shared<std::uint64_t>(); }
  __device__ static std::uint64_t nanoseconds() {
    std::uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
  }

  __device__ static void sync() { __syncthreads(); }
  __device__ static bool sync_all(bool value) { return __syncthreads_and(value) != 0; }

  // A volatile access is a relaxed one at system scope.
  __device__ static void write(std::uint64_t& word, std::uint64_t value) {
    asm volatile("st.volatile.global.u64 [%0], %1;" ::"l"(&word), "l"(value) : "memory");
  }
  __device__ static void write(std::uint32_t& word, std::uint32_t value) {
    asm volatile("st.global.u32 [%0], %1;" ::"l"(&word), "r"(value) : "memory");
  }
  __device__ static std::uint64_t read(const std::uint64_t& word) {
    std::uint64_t value;
    asm volatile("ld.volatile.global.u64 %0, [%1];" : "=l"(value) : "l"(&word) : "memory");
    return value;
  }
  __device__ static std::uint64_t fetch_or(std::uint64_t& word, std::uint64_t value) {
    std::uint64_t old;
    asm volatile("atom.global.or.b64 %0, [%1], %2;"
                 : "=l"(old)
                 : "l"(&word), "l"(value)
                 : "memory");
    return old;
  }
  __device__ static std::uint64_t fetch_add(std::uint64_t& word, std::uint64_t value) {
    std::uint64_t old;
    asm volatile("atom.global.add.u64 %0, [%1], %2;"
                 : "=l"(old)
                 : "l"(&word), "l"(value)
                 : "memory");
    return old;
  }
  __device__ static void flip(std::uint64_t& word, std::uint64_t bits) {
    asm volatile("red.global.xor.b64 [%0], %1;" ::"l"(&word), "l"(bits) : "memory");
  }
  __device__ static void add(std::uint64_t& word, std::uint64_t value) {
    asm volatile("red.global.add.u64 [%0], %1;" ::"l"(&word), "l"(value) : "memory");
  }
  __device__ static void post(Vector& line, Vector value) {
    const auto halves = numeric::bits_as<ulonglong2>(value);
    asm volatile("st.volatile.global.v2.u64 [%0], {%1, %2};" ::"l"(&line), "l"(halves.x),
                 "l"(halves.y)
                 : "memory");
  }
  __device__ static Vector peek(const Vector& line) {
    ulonglong2 halves;
    asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(halves.x), "=l"(halves.y)
                 : "l"(&line)
                 : "memory");
    return numeric::bits_as<Vector>(halves);
  }
  __device__ static void post_together(Vector& line, Vector value) {
    __syncwarp();
    post(line, value);
  }
  __device__ static Vector peek_together(const Vector& line) {
    __syncwarp();
    return peek(line);
  }
  __device__ static bool all_together(bool value) { return __all_sync(~0U, value) != 0; }

  /// Every thread of a kernel that is launched with PDL (launcher.hpp) does this.
  __device__ static void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  }
  __device__ static void await_earlier_kernels(const Vector* first, const Vector* second) {
    if (first != nullptr && second != nullptr) await_earlier_kernels();
  }
  /// A return would first jump to the kernel's end, which the GPU has yet to fetch.
  __device__ static void exit() { asm volatile("exit;"); }
  __device__ static void prefetch(const std::byte* address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
  }
  __device__ static void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
  }

  __device__ static void fence(bool system_scope) {
    if (system_scope) {
      __threadfence_system();
    } else {
      asm volatile("fence.acq_rel.gpu;" ::: "memory");
    }
  }

  __device__ static void release(bool system_scope) {
    if (system_scope) {
      asm volatile("fence.acq_rel.sys;" ::: "memory");
    } else {
      fence(false);
    }
  }

  __device__ static void acquire(bool system_scope) {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ >= 13
    if (system_scope) {
      asm volatile("fence.acquire.sys;" ::: "memory");
    } else {
      asm volatile("fence.acquire.gpu;" ::: "memory");
    }
#else
    fence(system_scope);
#endif
  }

  __device__ static Vector load_whole(const std::byte* from) { return load_global(from); }
  __device__ static void store_whole(std::byte* to, Vector value) { store_global(to, value); }
  __device__ static void store(std::byte* to, std::size_t bytes, Vector value) {
    store_vector(to, bytes, value);
  }
  __device__ static Vector load(const std::byte* from, std::size_t bytes) {
    return load_vector(from, bytes);
  }

  // These three list their work in shared memory, for code that exists once in the kernel.
  template <class MoveAt>
  __device__ __forceinline__ static void copy(int count, std::size_t longest, const MoveAt& move) {
    ByteMove* moves = shared<ByteMove[protocol::max_ranks]>();
    sync();
    if (thread() < count) moves[thread()] = move(thread());
    sync();
    copy_moves(moves, count, longest);
  }

  template <int Held = register_ranks, class OperandAt, class OutputAt>
  __device__ __forceinline__ static void reduce(DataType type, Op op, int ranks,
                                                const OperandAt& operand, int outputs,
                                                const OutputAt& output, std::size_t bytes) {
    ReduceJob& job = shared<ReduceJob>();
    const int output_index = thread() - protocol::max_ranks;
    sync();
    bool aligned = true;
    if (thread() < ranks) {
      const protocol::RankOperand own = operand(thread());
      job.operands[thread()] = own;
      aligned = low_bits(own.data) == 0;
    }
    if (output_index >= 0 && output_index < outputs) {
      aligned = low_bits(job.outputs[output_index] = output(output_index)) == 0;
    }
    run_reduce_job<Held>(job, type, op, ranks, outputs, bytes, sync_all(aligned));
  }

  template <class BufferAt>
  __device__ __forceinline__ static void fold(const protocol::FoldShape& shape,
                                              const BufferAt& buffer) {
    ReduceJob& job = shared<ReduceJob>();
    FoldJob& fold = shared<FoldJob>();
    sync();
    bool aligned = true;
    if (const int index = thread(); index <= shape.sources) {
      const FoldBuffer own = buffer(index);
      aligned = low_bits(own.data) == 0;
      if (index == 0) {
        job.outputs[0] = own.data;
        fold.shape = shape;
        fold.makes_partials = own.partial;
      } else {
        job.operands[index - 1] = {own.data, 0};
        fold.is_partial[index - 1] = own.partial;
      }
    }
    aligned = sync_all(aligned);
    const FoldRule& rule = shape.rule;
    if (!partials_are_results(rule.type, rule.op) || rule.result_type != rule.type)
      return run_fold_job(job, fold, aligned);
    run_reduce_job(job, rule.type, rule.op, shape.sources, 1, shape.count * size_of(rule.type),
                   aligned);
  }

  template <class Describe>
  __device__ __forceinline__ static void fold_tree(Describe describe) {
    sync();
    list_tree_job(describe);
    sync();
    run_tree_job();
  }

  __device__ static void nvls_sum(const protocol::NvlsSum& job) { run_nvls_sum(job); }

 private:
  /// Out of line, or the compiler would work much of it out ahead of the caller's loops.
  template <class Describe>
  __device__ __noinline__ static void list_tree_job(Describe describe) {
    const int index = thread();
    if (index >= TreeJob::most_known) return;
    TreeJob& job = tree_job();
    const TreeFold fold = describe();
    if (index < fold.sources) job.known[index] = fold.source(index);
    if (index != 0) return;
    job.fold = fold;
    job.move = {fold.to, fold.source(0).data, fold.count * fold.widths.of_source(fold.partial)};
  }

  template <class T>
  __device__ __forceinline__ static T& shared() {
    __shared__ T value;
    return value;
  }
};

/// A block of an LL kernel has only as many threads as the message needs.
struct LlBlock : CudaBlock {
  __device__ static int thread() { return static_cast<int>(threadIdx.x); }
  __device__ static int threads() { return static_cast<int>(blockDim.x); }
  __device__ static std::uint32_t* row_partials() {
    __shared__ std::uint32_t partials[2 * plan::most_row_segments];
    return partials;
  }
};

/// More ranks have shorter packets, and the fewer threads may have more registers.
template <int Most>
inline constexpr int fixed_rank_ll_threads = Most <= 4 ? ll_threads : block_threads;
static_assert(plan::unpacked_bytes / 5 / sizeof(Vector) + warp_threads <= block_threads);

}  // namespace allfold::gpu
