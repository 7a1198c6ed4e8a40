// Protocols and algorithms are written once, for a block of threads that all run the same code: a
// real one (gpu/device/cuda_block.cuh), or fibres in the simulator (tests/simulator).
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/fold.hpp"
#include "core/signature.hpp"
#include "numeric/format.hpp"
#include "plan/gpu_geometry.hpp"

#ifdef __CUDA_ARCH__
#define ALLFOLD_UNROLL _Pragma("unroll")
#define ALLFOLD_KEEP_LOOP _Pragma("unroll 1")
#define ALLFOLD_OUT_OF_LINE __host__ __device__ __noinline__
#else
#define ALLFOLD_UNROLL
#define ALLFOLD_KEEP_LOOP
#define ALLFOLD_OUT_OF_LINE ALLFOLD_HOST_DEVICE
#endif

/// nvcc leaves a long lambda out of line, where its captures are in memory.
#define ALLFOLD_INLINE __attribute__((always_inline))

/// For a template whose callback exists only on the host, or only on the device.
#ifdef __CUDACC__
#define ALLFOLD_FOR_HOST_OR_DEVICE _Pragma("nv_exec_check_disable")
#else
#define ALLFOLD_FOR_HOST_OR_DEVICE
#endif

namespace allfold::protocol {

inline constexpr int max_ranks = plan::max_gpu_ranks;
using plan::register_ranks;

/// The unit of memory access.
struct alignas(plan::vector_bytes) Vector {
  std::uint32_t x, y, z, w;

  constexpr bool operator==(const Vector&) const = default;
};

/// Adding these to floats of `type` changes no bit but a NaN's, so they can pad the tree.
constexpr Vector negative_zeros(DataType type) {
  const std::uint32_t signs = size_of(type) == 4   ? 0x8000'0000
                              : size_of(type) == 2 ? 0x8000'8000
                                                   : 0x8080'8080;
  return {signs, signs, signs, signs};
}

/// Calls `visit(std::integral_constant<int, Most>{})` for the least of 2, 4 and 8 that is not below
/// `ranks`.
ALLFOLD_FOR_HOST_OR_DEVICE
template <class Visit>
ALLFOLD_HOST_DEVICE auto with_most_ranks(int ranks, const Visit& visit) {
  if (ranks <= 2) return visit(std::integral_constant<int, 2>{});
  if (ranks <= 4) return visit(std::integral_constant<int, 4>{});
  return visit(std::integral_constant<int, register_ranks>{});
}

struct ByteMove {
  std::byte* to;
  const std::byte* from;
  std::size_t bytes;
};

/// One rank's input to a reduction.
struct RankOperand {
  const std::byte* data;
  std::uint64_t scalar;
};

/// One node of the reduction tree.
struct FoldShape {
  FoldRule rule;
  int sources;
  std::uint32_t count;
};

/// Whole vectors for NVLS to add. `from` is a multicast address, and `to` may be one.
struct NvlsSum {
  std::byte* to;
  const std::byte* from;
  std::uint32_t bytes;
  DataType type;
  bool to_everyone;
};

/// What one rank tells another in every hop of a collective.
struct alignas(16) Header {
  Signature signature;
  /// For the pre-multiplied sum.
  std::uint64_t scalar;
  /// The sender's longest piece. It differs between ranks only in an uneven all-to-all.
  std::uint64_t span : 63;
  std::uint64_t in_place : 1;
  /// For the direct protocol: the input that is meant for the receiver, and the sender's output.
  const std::byte* input;
  std::byte* output;
};

/// Memory that a block's threads share and no other block sees.
struct Workspace {
  /// By peer: the headers for it and from it, and the bytes that the next packets carry to it.
  Header headers_out[max_ranks];
  Header headers_in[max_ranks];
  ByteMove pieces[max_ranks];
  /// Unpacked packets, in a piece for each peer.
  Vector unpacked[plan::unpacked_bytes / sizeof(Vector)];
};

template <class T>
concept ThreadBlock = requires(T& block, std::uint64_t& word, Vector& line, std::byte* bytes,
                               ByteMove (*move)(int), RankOperand (*operand)(int),
                               std::byte* (*output)(int), FoldBuffer (*buffer)(int)) {
  // Epochs count modulo this plus one, a power of two.
  { T::epoch_mask } -> std::convertible_to<std::uint32_t>;
  // Long enough for a block that is running to do a little work.
  { T::grace_nanoseconds } -> std::convertible_to<std::uint64_t>;
  // Threads come in warps of this many, which can make an access together.
  { T::warp_lanes } -> std::convertible_to<std::uint32_t>;
  // Whether waits are logged for statistics (wait_log.hpp), which no protocol depends on.
  { T::logs_waits } -> std::convertible_to<bool>;
  { block.thread() } -> std::same_as<int>;
  { block.threads() } -> std::same_as<int>;
  { block.workspace() } -> std::same_as<Workspace&>;
  { block.shared_word() } -> std::same_as<std::uint64_t&>;
  { block.nanoseconds() } -> std::same_as<std::uint64_t>;

  // Barriers among the threads. The second returns whether every thread passed true.
  block.sync();
  { block.sync_all(true) } -> std::same_as<bool>;

  // One thread's accesses to memory that others use at the same time. They are unordered, but for
  // the fence, and only each 8-byte half of a line is atomic.
  block.write(word, word);
  { block.read(word) } -> std::same_as<std::uint64_t>;
  { block.fetch_or(word, word) } -> std::same_as<std::uint64_t>;
  { block.fetch_add(word, word) } -> std::same_as<std::uint64_t>;
  block.flip(word, /*bits=*/word);
  block.add(word, word);
  block.post(line, line);
  { block.peek(line) } -> std::same_as<Vector>;
  block.fence(/*system_scope=*/true);
  // Half a fence, which orders earlier accesses only ahead of later stores.
  block.release(/*system_scope=*/true);
  // The other half: it keeps later accesses behind earlier loads.
  block.acquire(/*system_scope=*/true);

  // A warp's accesses to consecutive vectors, of which each cache line is atomic, and its vote.
  block.post_together(line, line);
  { block.peek_together(line) } -> std::same_as<Vector>;
  { block.all_together(true) } -> std::same_as<bool>;

  // Once all of a kernel's blocks have said so, the next in its stream may take a place on the GPU,
  // where it waits for this one to end. Until every peer's block runs, it could take theirs.
  block.let_next_kernel_start();
  // That wait. Before it, the callers' buffers may only be prefetched.
  block.await_earlier_kernels();
  // The same, once two addresses are worked out, which a compiler would put off until after it.
  block.await_earlier_kernels(&line, &line);
  block.prefetch(bytes);

  // One thread reads or writes up to 16 bytes at any address, or an aligned vector.
  { block.load(bytes, /*count=*/16) } -> std::same_as<Vector>;
  block.store(bytes, /*count=*/16, line);
  { block.load_whole(bytes) } -> std::same_as<Vector>;
  block.store_whole(bytes, line);

  // Work that all threads share. It is complete only after the next barrier. `copy` and `fold`
  // begin with one. A copy's moves have no order.
  block.copy(/*moves=*/1, /*longest=*/16, move);
  block.reduce(DataType{}, Op{}, /*operands=*/1, operand, /*outputs=*/1, output, /*bytes=*/16);
  // Buffer 0 is the destination, and the sources follow it.
  block.fold(FoldShape{}, buffer);
  block.nvls_sum(NvlsSum{});
};

}  // namespace allfold::protocol
