#include "cpu/copy.hpp"

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

#include <algorithm>
#include <chrono>
#include <cstdint>

#include "numeric/cpu_reduce.hpp"
#include "plan/cpu_plan.hpp"

namespace allfold::cpu {
namespace {

#if defined(__x86_64__)
#define ALLFOLD_WITH_AVX512 [[gnu::target("avx512f"), gnu::flatten]]
#else
#define ALLFOLD_WITH_AVX512
#endif

using numeric::prefetch_distance;
using plan::shortest_cache_line;
using Clock = std::chrono::steady_clock;

struct CachedLines {
  static void write(std::byte* to, const std::byte* from) {
    __builtin_prefetch(to + prefetch_distance, 1);
    std::memcpy(to, from, shortest_cache_line);
  }
  static void finish() {}
};

#if defined(__x86_64__)
struct StreamedLines {
  static void write(std::byte* to, const std::byte* from) {
#pragma GCC unroll 4
    for (std::size_t at = 0; at < shortest_cache_line; at += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at)));
    }
  }
  /// A release store does not order these.
  static void finish() { _mm_sfence(); }
};
#else
using StreamedLines = CachedLines;
#endif

/// Copies `from` to `to`, and calls `then(at, bytes)` after each line of `to` or part of one.
template <class Lines, class Then>
void copy_lines(std::byte* to, const std::byte* from, std::size_t bytes, Then then) {
  std::size_t at = std::min(bytes, -reinterpret_cast<std::uintptr_t>(to) % shortest_cache_line);
  std::memcpy(to, from, at);
  then(0, at);
  for (; at + shortest_cache_line <= bytes; at += shortest_cache_line) {
    Lines::write(to + at, from + at);
    then(at, shortest_cache_line);
  }
  std::memcpy(to + at, from + at, bytes - at);
  then(at, bytes - at);
  Lines::finish();
}

template <class Lines>
void copy_ahead(std::byte* to, const std::byte* from, std::size_t bytes) {
  copy_lines<Lines>(to, from, bytes, [from](std::size_t at, std::size_t /*part*/) {
    __builtin_prefetch(from + at + prefetch_distance);
  });
}

/// Calls `copy(at, bytes)` for each line or last part of one, and `prefetch(at)` a page before. It
/// asks for no line past `end`, which another core may be writing.
template <class Prefetch, class Copy>
[[gnu::always_inline]] inline void for_each_line(std::size_t bytes, std::size_t end,
                                                 Prefetch prefetch, Copy copy) {
  constexpr std::size_t distance = 4096;
  for (std::size_t at = 0; at < std::min(distance, end); at += shortest_cache_line) prefetch(at);
  std::size_t at = 0;
  for (; at + shortest_cache_line <= bytes; at += shortest_cache_line) {
    if (at + distance < end) prefetch(at + distance);
    copy(at, shortest_cache_line);
  }
  if (at < bytes) copy(at, bytes - at);
}

/// `memcpy`, in one instruction for a whole line if the caller is built for that.
[[gnu::always_inline]] inline void copy_line(std::byte* to, const std::byte* from,
                                             std::size_t bytes) {
  using Line [[gnu::vector_size(shortest_cache_line), gnu::aligned(1), gnu::may_alias]] = char;
  if (bytes == shortest_cache_line) {
    *reinterpret_cast<Line*>(to) = *reinterpret_cast<const Line*>(from);
  } else {
    std::memcpy(to, from, bytes);
  }
}

/// The second level can have three times as many misses under way as the first.
void prefetch_to_second_level(const std::byte* address) { __builtin_prefetch(address, 0, 2); }

/// Waits for this core's loads and stores.
void drain() {
#if defined(__x86_64__)
  _mm_mfence();
#endif
}

template <class Lines>
Clock::duration time_copy(std::byte* to, const std::byte* from, std::size_t bytes) {
  // The source's own misses must not count.
  for (std::size_t at = 0; at < bytes; at += shortest_cache_line)
    static_cast<void>(*static_cast<const volatile std::byte*>(from + at));
  drain();
  const Clock::time_point start = Clock::now();
  copy_lines<Lines>(to, from, bytes, [](std::size_t /*at*/, std::size_t /*part*/) {});
  drain();
  return Clock::now() - start;
}

}  // namespace

ALLFOLD_WITH_AVX512 void stage_and_deliver(std::byte* staging, std::byte* output,
                                           const std::byte* from, std::size_t bytes,
                                           std::size_t claimable) {
  for_each_line(
      bytes, claimable, [=](std::size_t at) { prefetch_to_write(staging + at); },
      [=](std::size_t at, std::size_t part) {
        copy_line(staging + at, from + at, part);
        if (output != nullptr) copy_line(output + at, from + at, part);
      });
}

void deliver_and_dirty(std::byte* to, std::byte* staging, std::size_t bytes) {
  for_each_line(
      bytes, bytes, [=](std::size_t at) { prefetch_to_second_level(staging + at); },
      [=](std::size_t at, std::size_t part) {
        std::memcpy(to + at, staging + at, part);
        staging[at] = {};
      });
}

ALLFOLD_WITH_AVX512 void Copier::fetch_ahead(std::byte* to, const std::byte* from,
                                             std::size_t bytes) {
  for_each_line(
      bytes, bytes, [=](std::size_t at) { prefetch_to_second_level(from + at); },
      [=](std::size_t at, std::size_t part) { copy_line(to + at, from + at, part); });
}

bool Copier::is_worth_streaming(std::size_t bytes, int ranks) {
  return is_intel() ? bytes >= 4U << 20U : bytes * ranks >= 32U << 20U;
}

void Copier::stage_cold(std::byte* to, const std::byte* from, std::size_t bytes) {
  if (!is_intel()) return copy_ahead<CachedLines>(to, from, bytes);
  std::memcpy(to, from, bytes);
}

void Copier::deliver_cold(std::byte* to, const std::byte* from, std::size_t bytes) const {
  (streams_ ? copy_ahead<StreamedLines> : copy_ahead<CachedLines>)(to, from, bytes);
}

void Copier::exchange(std::byte* to, std::byte* staging, const std::byte* from,
                      std::size_t bytes) const {
  const auto refill = [staging, from](std::size_t at, std::size_t part) {
    __builtin_prefetch(from + at + prefetch_distance);
    std::memcpy(staging + at, from + at, part);
  };
  if (streams_) return copy_lines<StreamedLines>(to, staging, bytes, refill);
  copy_lines<CachedLines>(to, staging, bytes, refill);
}

void OneWayStager::stage_long(std::byte* to, const std::byte* from, std::size_t bytes) {
  std::size_t at = 0;
  if (++steps_ % steps_between_samples == 0) {
    const auto streamed = time_copy<StreamedLines>(to, from, sample_bytes);
    const auto cached =
        time_copy<CachedLines>(to + sample_bytes, from + sample_bytes, sample_bytes);
    // Streaming costs the readers too, so it must win clearly.
    const int vote = cached > streamed * 3 / 2 ? 1 : -1;
    votes_for_streaming_ = std::clamp(votes_for_streaming_ + vote, 0, most_votes);
    at = 2 * sample_bytes;
  }
  if (2 * votes_for_streaming_ > most_votes)
    return copy_ahead<StreamedLines>(to + at, from + at, bytes - at);
  std::memcpy(to + at, from + at, bytes - at);
}

}  // namespace allfold::cpu
