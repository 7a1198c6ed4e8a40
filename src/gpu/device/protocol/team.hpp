// Protocols and algorithms are written once, for a team of lanes that all run the same code: a
// CUDA thread block (gpu/device/block_team.cuh), or fibres in the simulator (tests/simulator).
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>

#include "core/signature.hpp"
#include "numeric/format.hpp"

#ifdef __CUDA_ARCH__
#define ALLFOLD_UNROLL _Pragma("unroll")
#define ALLFOLD_OUT_OF_LINE __host__ __device__ __noinline__
#else
#define ALLFOLD_UNROLL
#define ALLFOLD_OUT_OF_LINE ALLFOLD_HOST_DEVICE
#endif

namespace allfold::protocol {

/// The most ranks in a communicator on GPUs.
inline constexpr int max_ranks = 64;
/// The most for which a lane can hold a vector of each.
inline constexpr int register_ranks = 8;

/// The unit of memory access.
struct alignas(16) Vector {
  std::uint32_t x, y, z, w;

  constexpr bool operator==(const Vector&) const = default;
};

struct Move {
  std::byte* to;
  const std::byte* from;
  std::size_t bytes;
};

/// One rank's input to a reduction.
struct Operand {
  const std::byte* data;
  std::uint64_t scalar;
};

/// Whole vectors for the switch to add. `from` is a multicast address, and `to` may be one.
struct SwitchSum {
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

/// Memory that a team's lanes share and no other team sees.
struct Workspace {
  static constexpr std::size_t landing_bytes = 16384;

  /// By peer: the headers for it and from it, and the bytes that the next packets carry to it.
  Header told[max_ranks];
  Header heard[max_ranks];
  Move parcels[max_ranks];
  /// Unpacked packets, in a piece for each peer.
  Vector landing[landing_bytes / sizeof(Vector)];
};

template <class T>
concept Team = requires(T& team, std::uint64_t& word, Vector& line, std::byte* bytes,
                        Move (*move)(int), Operand (*operand)(int), std::byte* (*output)(int)) {
  // Epochs count modulo this plus one, a power of two.
  { T::epoch_mask } -> std::convertible_to<std::uint32_t>;
  // Long enough for a team that is running to do a little work.
  { T::grace_nanoseconds } -> std::convertible_to<std::uint64_t>;
  // Lanes come in warps of this many, which can make an access together.
  { T::warp_lanes } -> std::convertible_to<std::uint32_t>;
  { team.lane() } -> std::same_as<int>;
  { team.lanes() } -> std::same_as<int>;
  { team.workspace() } -> std::same_as<Workspace&>;
  { team.shared_word() } -> std::same_as<std::uint64_t&>;
  { team.nanoseconds() } -> std::same_as<std::uint64_t>;

  // Barriers among the lanes. The second returns whether every lane passed true.
  team.sync();
  { team.sync_all(true) } -> std::same_as<bool>;

  // One lane's accesses to memory that others use at the same time. They are unordered, but for
  // the fence, and only each 8-byte half of a line is atomic.
  team.write(word, word);
  { team.read(word) } -> std::same_as<std::uint64_t>;
  { team.fetch_or(word, word) } -> std::same_as<std::uint64_t>;
  team.flip(word, /*bits=*/word);
  team.add(word, word);
  team.post(line, line);
  { team.peek(line) } -> std::same_as<Vector>;
  team.fence(/*beyond_this_gpu=*/true);
  // Half a fence: it keeps later accesses behind earlier loads.
  team.acquire(/*beyond_this_gpu=*/true);

  // A warp's accesses to consecutive vectors, of which each cache line is atomic, and its vote.
  team.post_together(line, line);
  { team.peek_together(line) } -> std::same_as<Vector>;
  { team.all_together(true) } -> std::same_as<bool>;

  // Once all of a kernel's teams have said so, the next in its stream may take a place on the GPU,
  // where it waits for this one to end. Until every peer's team runs, it could take theirs.
  team.let_next_kernel_start();
  // That wait. Before it, the callers' buffers may only be prefetched.
  team.await_earlier_kernels();
  team.prefetch(bytes);

  // One lane reads or writes up to 16 bytes at any address, or an aligned vector.
  { team.load(bytes, /*count=*/16) } -> std::same_as<Vector>;
  team.store(bytes, /*count=*/16, line);
  { team.load_whole(bytes) } -> std::same_as<Vector>;
  team.store_whole(bytes, line);

  // Work that all lanes share. It is complete only after the next barrier.
  team.copy(/*moves=*/1, /*longest=*/16, move);
  team.reduce(DataType{}, Op{}, /*operands=*/1, operand, /*outputs=*/1, output, /*bytes=*/16);
  team.sum_in_switch(SwitchSum{});
};

}  // namespace allfold::protocol
