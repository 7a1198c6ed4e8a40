// Copies between a caller's buffer and staging memory, each in the way that suits its length.
#pragma once

#include <cstddef>
#include <cstring>

#include "core/call.hpp"

namespace allfold::cpu {

/// Intel's servers have one shared cache, which is little faster than memory, and a string copy
/// that takes a line from another core without fetching what it held. AMD's have a fast cache for
/// every few cores, and taking a line back from another of those is slower than memory.
inline bool is_intel() {
#if defined(__x86_64__)
  return __builtin_cpu_is("intel") != 0;
#else
  return false;
#endif
}

/// Intel's string copy is so fast that a loop with prefetches beats it only by copying whole lines.
inline bool is_intel_with_avx512() {
#if defined(__x86_64__)
  return is_intel() && __builtin_cpu_supports("avx512f") != 0;
#else
  return false;
#endif
}

inline void prefetch_to_write(const void* address) {
#if defined(__x86_64__)
  // The builtin would only read, unless the whole library were built for newer processors.
  asm volatile("prefetchw %0" ::"m"(*static_cast<const char*>(address)));
#else
  __builtin_prefetch(address, 1);
#endif
}

/// `memcpy`, without a call for the few bytes that fit beside a flag.
[[gnu::always_inline]] inline void copy_short(std::byte* to, const std::byte* from,
                                              std::size_t bytes) {
  const auto copy_ends = [&]<std::size_t Width>() {
    std::memcpy(to, from, Width);
    std::memcpy(to + bytes - Width, from + bytes - Width, Width);
  };
  if (bytes > 32 || bytes < 4) {
    if (bytes != 0) std::memcpy(to, from, bytes);
  } else if (bytes >= 16) {
    copy_ends.operator()<16>();
  } else if (bytes >= 8) {
    copy_ends.operator()<8>();
  } else {
    copy_ends.operator()<4>();
  }
}

/// Stages into lines that other cores have read, and asks for them well ahead, up to `claimable`
/// bytes from `staging`. Meanwhile it fills `output` with the same bytes, unless that is null. It
/// needs `is_intel_with_avx512`.
void stage_and_deliver(std::byte* staging, std::byte* output, const std::byte* from,
                       std::size_t bytes, std::size_t claimable);

/// For the only reader of staging memory. Between AMD's caches, the sender takes a line back five
/// times as fast if its reader has written to it.
void deliver_and_dirty(std::byte* to, std::byte* staging, std::size_t bytes);

/// Serves one call. How it copies is each rank's own choice.
class Copier {
 public:
  /// For a short call.
  Copier() = default;
  /// `bytes` is about the length of the call's longer buffer.
  Copier(CallKind kind, std::size_t bytes, int ranks, bool overwrites_input)
      : cold_(bytes * ranks >= least_cold_in_all &&
              (is_reduction(kind) || is_intel() || bytes * ranks >= least_cold_to_move_on_amd)),
        streams_(cold_ && !overwrites_input && is_worth_streaming(bytes, ranks)),
        reads_one_peer_(ranks == 2 || is_point_to_point(kind) || is_from_root(kind)) {}

  /// Whether the ranks' buffers are unlikely to be in the caches.
  [[nodiscard]] bool cold() const { return cold_; }

  /// A step of the input, into staging memory.
  void stage(std::byte* to, const std::byte* from, std::size_t bytes) const {
    if (cold_) return stage_cold(to, from, bytes);
    std::memcpy(to, from, bytes);
  }

  /// A step of the output, from anywhere.
  void deliver(std::byte* to, const std::byte* from, std::size_t bytes) const {
    if (cold_) return deliver_cold(to, from, bytes);
    std::memcpy(to, from, bytes);
  }

  /// Whether to prefetch `bytes` that another core has written. The processor's own prefetcher is
  /// enough for a few lines, and for several peers' at once.
  [[nodiscard]] bool prefetches_peer(std::size_t bytes) const {
    return reads_one_peer_ && !cold_ && bytes >= least_prefetched;
  }

  /// As `deliver`, from memory that another core has written.
  void fetch(std::byte* to, const std::byte* from, std::size_t bytes) const {
    if (prefetches_peer(bytes) && is_intel_with_avx512()) return fetch_ahead(to, from, bytes);
    deliver(to, from, bytes);
  }

  /// Delivers `staging` and stages `from` over it, in one pass, so that the two buffers' misses
  /// overlap. That pays only if they are cold.
  void exchange(std::byte* to, std::byte* staging, const std::byte* from, std::size_t bytes) const;

 private:
  static constexpr std::size_t least_cold_in_all = 8 << 20;
  static constexpr std::size_t least_cold_to_move_on_amd = 64 << 20;
  static constexpr std::size_t least_prefetched = 16 << 10;

  static void fetch_ahead(std::byte* to, const std::byte* from, std::size_t bytes);
  static bool is_worth_streaming(std::size_t bytes, int ranks);
  static void stage_cold(std::byte* to, const std::byte* from, std::size_t bytes);
  void deliver_cold(std::byte* to, const std::byte* from, std::size_t bytes) const;

  bool cold_ = false;
  /// The output bypasses the caches, which saves reading it before it is written.
  bool streams_ = false;
  bool reads_one_peer_ = false;
};

/// Stages into memory that other cores were the last to read. If they share no cache with this one,
/// it is faster to bypass the caches than to take the lines back. The scheduler or a hypervisor can
/// change that at any moment, so it times both ways now and then.
class OneWayStager {
 public:
  void stage(std::byte* to, const std::byte* from, std::size_t bytes) {
    if (bytes >= 2 * sample_bytes && !is_intel()) return stage_long(to, from, bytes);
    std::memcpy(to, from, bytes);
  }

 private:
  static constexpr std::size_t sample_bytes = 4096;
  static constexpr unsigned steps_between_samples = 16;
  /// One odd sample, such as a page fault, changes nothing.
  static constexpr int most_votes = 3;

  void stage_long(std::byte* to, const std::byte* from, std::size_t bytes);

  unsigned steps_ = 0;
  int votes_for_streaming_ = 0;
};

}  // namespace allfold::cpu
