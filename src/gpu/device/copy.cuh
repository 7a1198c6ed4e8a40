// Untyped memory access at any alignment. No byte outside the given range is touched.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/device/protocol/block.hpp"
#include "gpu/launch/kernels.hpp"

namespace allfold::gpu {

using protocol::ByteMove;
using protocol::Vector;

/// The low bits of an address; or them together to find the alignment that several share.
__device__ __forceinline__ unsigned low_bits(const void* address) {
  return static_cast<unsigned>(reinterpret_cast<std::uintptr_t>(address)) % sizeof(Vector);
}

__device__ __forceinline__ const Vector& vector_at(const std::byte* aligned) {
  return *reinterpret_cast<const Vector*>(aligned);
}
__device__ __forceinline__ Vector& vector_at(std::byte* aligned) {
  return *reinterpret_cast<Vector*>(aligned);
}

// These two are for global memory, which the compiler cannot tell from an address that it has read.
__device__ __forceinline__ Vector load_global(const std::byte* aligned) {
  __builtin_assume(__isGlobal(aligned));
  return vector_at(aligned);
}
/// Writes the first `Bytes` of the vector.
template <int Bytes = sizeof(Vector)>
__device__ __forceinline__ void store_global(std::byte* aligned, Vector value) {
  __builtin_assume(__isGlobal(aligned));
  if constexpr (Bytes == sizeof(Vector)) {
    vector_at(aligned) = value;
  } else if constexpr (Bytes == sizeof(uint2)) {
    *reinterpret_cast<uint2*>(aligned) = {value.x, value.y};
  } else {
    static_assert(Bytes == sizeof value.x);
    *reinterpret_cast<std::uint32_t*>(aligned) = value.x;
  }
}

/// Reads at most 16 of `bytes`, and gives zeroes after them.
__device__ __forceinline__ Vector load_vector(const std::byte* from, std::size_t bytes) {
  if (bytes >= sizeof(Vector) && low_bits(from) == 0) return vector_at(from);
  const auto count = static_cast<unsigned>(bytes < sizeof(Vector) ? bytes : sizeof(Vector));
  std::uint32_t words[4] = {};
#pragma unroll
  for (unsigned i = 0; i < sizeof(Vector); ++i) {
    if (i < count) words[i / 4] |= static_cast<std::uint32_t>(from[i]) << i % 4 * 8;
  }
  return {words[0], words[1], words[2], words[3]};
}

/// Writes at most 16 of `bytes`.
__device__ __forceinline__ void store_vector(std::byte* to, std::size_t bytes, Vector value) {
  if (bytes >= sizeof(Vector) && low_bits(to) == 0) {
    vector_at(to) = value;
    return;
  }
  const auto count = static_cast<unsigned>(bytes < sizeof(Vector) ? bytes : sizeof(Vector));
  const std::uint32_t words[4] = {value.x, value.y, value.z, value.w};
#pragma unroll
  for (unsigned i = 0; i < 4; ++i) {
    if (4 * i + 4 <= count && low_bits(to) % 4 == 0) {
      reinterpret_cast<std::uint32_t*>(to)[i] = words[i];
      continue;
    }
#pragma unroll
    for (unsigned j = 0; j < 4; ++j) {
      if (4 * i + j < count) to[4 * i + j] = static_cast<std::byte>(words[i] >> j * 8);
    }
  }
}

inline constexpr unsigned tile_bytes = warp_threads * copy_depth * sizeof(Vector);

/// One warp copies at most a tile.
template <class Unit>
__device__ __forceinline__ void copy_units(std::byte* to, const std::byte* from, unsigned bytes) {
  const unsigned lane = threadIdx.x % warp_threads;
  const unsigned units = bytes / sizeof(Unit);
#pragma unroll 1
  for (unsigned first = lane; first < units; first += warp_threads * copy_depth) {
    Unit held[copy_depth];
#pragma unroll
    for (unsigned i = 0; i < copy_depth; ++i) {
      const unsigned unit = first + i * warp_threads;
      held[i] = unit < units ? reinterpret_cast<const Unit*>(from)[unit] : Unit{};
    }
#pragma unroll
    for (unsigned i = 0; i < copy_depth; ++i) {
      const unsigned unit = first + i * warp_threads;
      if (unit < units) reinterpret_cast<Unit*>(to)[unit] = held[i];
    }
  }
  const unsigned tail = units * sizeof(Unit) + lane;
  if (tail < bytes) to[tail] = from[tail];
}

/// The block makes `count` moves of at most `longest` bytes. Warps take tiles of them in turn, so
/// that the loads of short moves overlap.
inline __device__ __noinline__ void copy_moves(const ByteMove* moves, unsigned count,
                                               unsigned longest) {
  const unsigned items = (longest + tile_bytes - 1) / tile_bytes * count;
  for (unsigned item = threadIdx.x / warp_threads; item < items;
       item += block_threads / warp_threads) {
    const ByteMove move = moves[item % count];
    const unsigned offset = item / count * tile_bytes;
    if (offset >= move.bytes || move.to == move.from) continue;
    const unsigned bytes = min(static_cast<unsigned>(move.bytes) - offset, tile_bytes);
    const unsigned misalignment = low_bits(move.to) | low_bits(move.from);
    if (misalignment == 0) {
      copy_units<Vector>(move.to + offset, move.from + offset, bytes);
    } else if (misalignment % 4 == 0) {
      copy_units<std::uint32_t>(move.to + offset, move.from + offset, bytes);
    } else if (misalignment % 2 == 0) {
      copy_units<std::uint16_t>(move.to + offset, move.from + offset, bytes);
    } else {
      copy_units<std::uint8_t>(move.to + offset, move.from + offset, bytes);
    }
  }
}

}  // namespace allfold::gpu
