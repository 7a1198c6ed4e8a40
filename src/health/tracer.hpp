// Records one rank's calls in its process's trace file.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <set>
#include <utility>

#include "core/call.hpp"
#include "health/board.hpp"
#include "health/counters.hpp"
#include "health/trace_file.hpp"
#include "util/clock.hpp"

namespace allfold::health {

/// Any thread may call it, but one at a time begins calls.
class Tracer {
 public:
  Tracer(std::shared_ptr<TraceFile> file, const Board& board, int rank, std::uint64_t id)
      : file_(std::move(file)), member_(file_->add_member()), board_(board), rank_(rank), id_(id) {}

  /// Returns what `end` takes. A rank on a GPU has a clock of its own.
  std::uint64_t begin(std::uint64_t number, const Signature& signature, std::uint64_t bytes,
                      std::int64_t time, bool is_replayed = false);
  void end(std::uint64_t call, std::int64_t time, bool has_failed,
           std::int64_t unawaited = 0) const {
    file_->end(call, time, has_failed ? TracedCall::failed : 0, unawaited);
  }
  void add_polling(const Signature& receive, std::int64_t since, std::int64_t until);
  [[nodiscard]] BurstWaits& burst_waits() { return burst_waits_; }
  /// For collectives that ran, but that cannot be recorded.
  void skip_to(std::uint64_t collective) { collectives_ = collective - 1; }

  /// Notes what the board says of the rank, again after each change.
  void note_identity() const;
  /// Only the first is noted.
  void note_failure(const Error& error) noexcept;
  /// It is noted once it is slow.
  void note_link(const WorstLink& link);

 private:
  const std::shared_ptr<TraceFile> file_;
  const std::uint32_t member_;
  const Board board_;
  const int rank_;
  const std::uint64_t id_;
  std::uint64_t collectives_ = 0;
  std::atomic<bool> has_failed_{false};
  std::set<int> slow_links_;
  BurstWaits burst_waits_;
};

/// A call on the CPU, which has failed unless it is told to `finish`.
class TracedScope {
 public:
  /// `tracer` may be null.
  TracedScope(Tracer* tracer, const Counters& counters, const Call& call)
      : tracer_(tracer),
        counters_(counters),
        call_(call),
        began_(now_nanoseconds()),
        record_(tracer != nullptr ? tracer->begin(call.number, call.signature, call.bytes, began_)
                                  : 0) {}
  TracedScope(const TracedScope&) = delete;
  TracedScope& operator=(const TracedScope&) = delete;
  ~TracedScope() { end(true); }

  void finish() { end(false); }

 private:
  void end(bool has_failed) {
    if (tracer_ == nullptr) return;
    const std::int64_t now = now_nanoseconds();
    // A call that has failed may be gone.
    const std::int64_t unawaited = has_failed ? 0 : unawaited_until(now);
    std::exchange(tracer_, nullptr)->end(record_, now, has_failed, unawaited);
  }

  std::int64_t unawaited_until(std::int64_t end) {
    return held_up_from(call_, began_, end) - began_ +
           tracer_->burst_waits().hidden(counters_.burst_place(call_), began_, end);
  }

  Tracer* tracer_;
  const Counters& counters_;
  const Call& call_;
  std::int64_t began_;
  std::uint64_t record_;
};

}  // namespace allfold::health
