// The layout of the memory in which ranks post their state. `allfold status` reads it too, and
// any rank may die in mid-write, so every reader checks what it finds.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "allfold/error.hpp"
#include "base/signature.hpp"

namespace allfold::control {

/// The most ranks that a communicator may have.
inline constexpr int max_ranks = 4096;

inline constexpr const char* board_file_name = "allfold-board";

constexpr bool is_error_kind(std::uint32_t number) {
  return number <= static_cast<std::uint32_t>(ErrorKind::cuda);
}

enum class Presence : std::uint8_t { present, left, dead };

class RankSet {
 public:
  void assign(const std::vector<int>& ranks);
  /// Those below `size`, ascending.
  [[nodiscard]] std::vector<int> list(int size) const;

 private:
  std::array<std::atomic<std::uint64_t>, max_ranks / 64> words_;
};

struct PostedCall {
  std::uint64_t number = 0;
  /// How many collectives the rank had made, this one included. Equal ones must match.
  std::uint64_t collective = 0;
  Signature signature{};
};

/// A call that one thread writes while others may read.
class CallCell {
 public:
  void store(const PostedCall& call) {
    number_.store(0, std::memory_order_relaxed);
    collective_.store(call.collective, std::memory_order_release);
    word_.store(call.signature.word, std::memory_order_release);
    count_.store(call.signature.count, std::memory_order_release);
    number_.store(call.number, std::memory_order_release);
  }
  /// Nothing if it is empty or being written.
  [[nodiscard]] std::optional<PostedCall> load() const;

 private:
  std::atomic<std::uint64_t> number_, collective_, word_, count_;
};

/// A rank's last calls.
class History {
 public:
  static constexpr std::size_t length = 32;

  std::uint64_t add(const Signature& signature) {
    ++calls_;
    collectives_ += is_point_to_point(signature.kind()) ? 0 : 1;
    ring_[calls_ % length].store({calls_, collectives_, signature});
    return calls_;
  }
  /// Undoes the latest `add`, of the same signature.
  void retract(const Signature& signature) {
    ring_[calls_ % length].store({});
    --calls_;
    collectives_ -= is_point_to_point(signature.kind()) ? 0 : 1;
  }
  /// Enters a call of a rank on another host.
  void mirror(const PostedCall& call) { ring_[call.number % length].store(call); }
  /// Oldest first.
  [[nodiscard]] std::vector<PostedCall> calls() const;

 private:
  std::uint64_t calls_, collectives_;  // The owner's alone.
  std::array<CallCell, length> ring_;
};

/// A failure, written in full by one rank before the header points to it.
struct FailureReport {
  static constexpr std::size_t max_message_bytes = 1536;

  void store(const Error& error);
  [[nodiscard]] Error load(int size) const;

  std::atomic<std::uint32_t> claimed;
  std::uint32_t kind;
  std::uint64_t call;
  RankSet ranks;
  std::array<char, max_message_bytes> message;
};

/// A rank can start and advance nothing until a rank that it awaits has moved.
struct Standstill {
  /// On the steady clock, in nanoseconds.
  std::int64_t since = 0;
  /// It takes every awaited rank, and not just one, to end it.
  bool needs_all = true;
};

/// The wait that a rank is in, once it has lasted an inspection period.
struct PostedWait {
  PostedCall call;
  /// On the steady clock, in nanoseconds: its last progress, and its latest inspection.
  std::int64_t since = 0;
  std::int64_t seen = 0;
  std::optional<Standstill> standstill;
  std::vector<int> awaited;
};

/// A wait that one thread at a time writes while others may read.
class WaitCell {
 public:
  void store(const PostedWait& wait);
  void clear() { seen_.store(0); }
  /// Nothing if it is empty or being written.
  [[nodiscard]] std::optional<PostedWait> load(int size) const;

 private:
  CallCell call_;
  std::atomic<std::int64_t> since_, seen_, still_since_, needs_all_;
  RankSet awaited_;
};

/// What a rank brings to each `split`; they are counted from 1.
struct SplitBallot {
  std::atomic<std::uint64_t> round;
  /// By the round's parity: a rank is never more than one round ahead of another.
  std::array<std::atomic<std::uint64_t>, 2> color_and_key;
  /// The latest round in which it could not set its new communicator up.
  std::atomic<std::uint64_t> withdrawn;
};

/// What a rank brings to each attempt at `shrink`; they are counted from 1.
struct ShrinkBallot {
  std::atomic<std::uint64_t> attempt_and_checksum;
  /// The latest attempt in which it set the new communicator up.
  std::atomic<std::uint64_t> ready;
};

struct alignas(128) RankSlot {
  std::int32_t pid;
  std::int32_t device;
  /// A `Presence`. Only a replica has `dead` here.
  std::atomic<std::uint32_t> left;
  SplitBallot split;
  ShrinkBallot shrink;
  WaitCell wait;
  alignas(128) History history;
  alignas(128) FailureReport report;
};

class FirstFailure {
 public:
  [[nodiscard]] bool is_set() const { return reporter_.load() != 0; }
  /// The rank whose slot holds the report, as a peer wrote it: check it before use.
  [[nodiscard]] std::uint32_t reporter() const { return reporter_.load() - 1; }
  void offer(int rank) {
    std::uint32_t none = 0;
    reporter_.compare_exchange_strong(none, rank + 1);
  }

 private:
  std::atomic<std::uint32_t> reporter_;
};

struct alignas(128) BoardHeader {
  /// Changes with the layout, so that `allfold status` skips the jobs of other releases.
  static constexpr std::uint64_t current_layout = 0x0001'646C'6F66'6C61;

  std::atomic<std::uint64_t> layout;
  std::uint64_t job;
  std::int32_t size;
  /// In a replica, 1 more than the rank that keeps it; otherwise 0.
  std::int32_t keeper;
  FirstFailure failure;
  /// The outcome of each attempt at `shrink`, by its parity.
  std::array<std::atomic<std::uint64_t>, 2> shrink_verdict;
};

/// A view of a board. All zeroes is a valid empty one.
class Board {
 public:
  static constexpr std::size_t bytes(int size) {
    return sizeof(BoardHeader) + size * sizeof(RankSlot);
  }

  Board(std::byte* memory, int size) : memory_(memory), size_(size) {}

  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] BoardHeader& header() const { return *reinterpret_cast<BoardHeader*>(memory_); }
  [[nodiscard]] RankSlot& slot(int rank) const {
    return reinterpret_cast<RankSlot*>(memory_ + sizeof(BoardHeader))[rank];
  }
  [[nodiscard]] std::optional<Error> failure() const;

 private:
  std::byte* memory_;
  int size_;
};

}  // namespace allfold::control
