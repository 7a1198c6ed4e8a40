// The kernels and their arguments, as host code sees them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/device/algorithms/task.hpp"

namespace allfold::gpu {

inline constexpr unsigned warp_threads = 32;
inline constexpr int block_threads = 256;
/// At most. One warp carries the headers.
inline constexpr int ll_threads = block_threads + warp_threads;
/// Two blocks fit on a multiprocessor, so that two communicators can wait for peers at once.
inline constexpr int blocks_per_multiprocessor = 2;
inline constexpr unsigned block_vector_bytes = block_threads * sizeof(protocol::Vector);
/// How many loads a thread has in flight while it copies, and so what a block copies at once.
inline constexpr unsigned copy_depth = 8;
inline constexpr unsigned block_copy_bytes = block_vector_bytes * copy_depth;

/// A kernel's list of work. A short one travels in the launch itself, which takes longer with each
/// byte of capacity.
template <std::size_t Capacity>
struct PayloadOf {
  static constexpr std::size_t capacity = Capacity;

  [[nodiscard]] constexpr const std::byte* start() const {
    return uploaded != nullptr ? uploaded : bytes;
  }

  /// If not null, the list is there instead.
  const std::byte* uploaded;
  alignas(16) std::byte bytes[capacity];
};
using Payload = PayloadOf<800>;
/// It has room for a collective's program on a few hosts.
using MultihostPayload = PayloadOf<3072>;

/// A task, and the blocks that share it. A block runs its tasks in the order of the list.
struct Assignment {
  algorithms::GpuTask task;
  /// Where in the payload an uneven route's pieces are.
  std::uint32_t uneven_at;
  std::uint16_t first_block;
  std::uint16_t blocks;
};

/// Reductions of one type, operator and shape. The payload has a `Scalar` for each rank and then,
/// for each reduction, its length, its inputs and its outputs, in a word each.
struct Reductions {
  DataType type;
  Op op;
  int ranks;
  int outputs;
};

/// A run of a payload on its way to device memory. As an argument, it lasts as long as a graph.
struct Upload {
  static constexpr std::size_t capacity = 4000;

  std::byte* to;
  alignas(16) std::byte bytes[capacity];
};

/// Takes (Payload of Assignment, int count). Its blocks wait for other ranks'.
const void* generic_kernel();
/// The same with a MultihostPayload, whose tasks may have programs.
const void* multihost_kernel();
/// The same again, for tasks that may also have parts on one host.
const void* mixed_kernel();
/// Takes (algorithms::LoneParts), with a block for each channel.
const void* parts_kernel();
/// The same with (algorithms::ShortParts).
const void* fixed_rank_parts_kernel(DataType buffer_type, int ranks);
/// Takes (StackPush, size_t share). Block x does that many elements.
const void* push_kernel();
/// These two take (algorithms::GpuTask), with a block for each channel.
const void* ll_kernel(bool ll128);
const void* fixed_rank_ll_kernel(DataType type, int ranks, bool is_whole);
/// Takes (algorithms::ZeroCopyTask), with a block for each channel.
const void* zero_copy_kernel();
/// These three take (algorithms::NormTask), with a block for each channel. The first has a row of
/// blocks for each of the rows. The second is for rows in registers that take no rounds.
const void* split_rms_norm_kernel(Protocol way, int steps, DataType type, int ranks);
const void* direct_rms_norm_kernel(Algorithm algorithm);
const void* rms_norm_kernel();
/// Takes (Payload, algorithms::LocalNorm), with a block for each `block_rows`.
const void* local_norm_kernel();
/// Takes (Payload, Reductions, size_t share, LaunchCount). Block (x, y) does share x of
/// reduction y.
const void* reductions_kernel();
/// Takes (Payload of protocol::ByteMove, int count, size_t share, LaunchCount). Block x does
/// share x / count of move x % count, so that moves from one source find it in the cache.
const void* moves_kernel();
/// Takes (protocol::NvlsSum), in one block.
const void* nvls_test_kernel();
/// Takes (Upload), in one block.
const void* upload_kernel();
/// Takes (protocol::ReadyMark), in one thread.
const void* ready_mark_kernel();
/// Takes (algorithms::Stamp), in one thread.
const void* stamp_kernel();
/// Takes (algorithms::InputScan), in any number of blocks.
const void* scan_kernel();
/// These take (protocol::Endpoint), the first in one thread and the second in one block.
const void* report_scan_kernel();
const void* hold_scanned_kernel();
/// Takes (numeric::DigestedBuffer, uint64_t* digests), with a block for each of the buffer's.
const void* digest_kernel();

}  // namespace allfold::gpu
