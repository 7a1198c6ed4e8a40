// The file in which a process records its calls. docs/debugging.md has its format.
//
// It is mapped, so the kernel writes it out however the process ends.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>

#include "util/json.hpp"
#include "util/posix.hpp"

namespace allfold::health {

struct TracedCall {
  /// A `polled` record is no call, but a time for which an adapter has polled for a message.
  enum CallFlag : std::uint8_t { failed = 1, replayed = 2, polled = 4 };

  /// Counts the process's calls from 1, and is 0 while the rest is being written.
  std::uint64_t sequence;
  /// As in errors.
  std::uint64_t number;
  /// Counts the rank's collectives from 1, and is 0 for a message.
  std::uint64_t collective;
  /// In nanoseconds. `end` is 0 until the call is over.
  std::int64_t begin;
  std::int64_t end;
  std::uint64_t bytes;
  /// Which of the file's ranks made it.
  std::uint32_t member;
  /// The other end of a message, or the root. Otherwise -1.
  std::int32_t peer;
  std::uint8_t kind;
  std::uint8_t type;
  std::uint8_t op;
  std::uint8_t flags;
  /// How long it ran in the background before the program waited for it, up to 71 minutes. For a
  /// collective, that is what `BurstWaits` hides.
  std::uint32_t unawaited_microseconds;
};
static_assert(sizeof(TracedCall) == 64);

/// Any thread may call it.
class TraceFile {
 public:
  /// This process's file in `folder`, which keeps its latest `calls`. Throws ResourceError.
  static std::shared_ptr<TraceFile> open(const std::string& folder, int calls);

  TraceFile(const std::string& folder, int calls);

  std::uint32_t add_member() { return members_++; }
  /// Returns the call's `sequence`.
  std::uint64_t add(TracedCall call);
  /// Does nothing if later calls have taken that one's place.
  void end(std::uint64_t sequence, std::int64_t time, std::uint8_t flags, std::int64_t unawaited);
  /// Appends a line after the calls. If the disk refuses, the trace lacks it.
  void note(const JsonObject& fields) noexcept;

 private:
  [[nodiscard]] TracedCall& place_of(std::uint64_t sequence) const;

  std::size_t capacity_;
  Descriptor file_;
  Mapping mapping_;
  std::atomic<std::uint32_t> members_{0};
  std::mutex mutex_;
  std::uint64_t calls_ = 0;
};

}  // namespace allfold::health
