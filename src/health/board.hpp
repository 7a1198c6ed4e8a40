// The layout of the memory in which ranks post their state. `allfold status` reads it too, and
// any rank may die in mid-write, so every reader checks what it finds.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "allfold/error.hpp"
#include "allfold/options.hpp"
#include "bootstrap/messages.hpp"
#include "bootstrap/polling.hpp"
#include "core/signature.hpp"
#include "health/lateness.hpp"
#include "health/vote.hpp"
#include "health/wait_log.hpp"
#include "util/shared_value.hpp"
#include "util/text.hpp"

namespace allfold::health {

inline constexpr const char* board_file_name = "allfold-board";

/// Any other error fails only the calls that need the rank which has it.
inline bool fails_every_rank(const Error& error) {
  return error.kind() == ErrorKind::mismatch || error.kind() == ErrorKind::timeout ||
         error.kind() == ErrorKind::non_finite;
}

/// Of two reports on one rank, the lower stands. Only a replica has the last two, for a rank that
/// has either left or died: `vanished` if that was found as the path to it came back.
enum class Presence : std::uint8_t { present, left, dead, vanished, ended };

class RankSet {
 public:
  void assign(const std::vector<int>& ranks);
  void add(int rank) {
    if (!contains(rank)) words_[rank / 64].fetch_or(std::uint64_t{1} << (rank % 64));
  }
  [[nodiscard]] bool contains(int rank) const {
    return (words_[rank / 64].load() >> (rank % 64) & 1U) != 0;
  }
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
    number_.store(0, std::memory_order_release);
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
  /// For a call that is not compared with the other ranks'. Its `collective` is 0.
  std::uint64_t add_unordered(const Signature& signature) {
    ++calls_;
    ring_[calls_ % length].store({calls_, 0, signature});
    return calls_;
  }
  /// Undoes the latest `add` or `add_unordered`, of the same signature.
  void retract(const Signature& signature, bool is_unordered) {
    ring_[calls_ % length].store({});
    --calls_;
    collectives_ -= is_unordered || is_point_to_point(signature.kind()) ? 0 : 1;
  }
  /// Enters a call of a rank on another host.
  void mirror(const PostedCall& call) {
    is_mirrored_.store(1);
    ring_[call.number % length].store(call);
  }
  /// A replica has the calls of few ranks, as a rule.
  [[nodiscard]] bool is_mirrored() const { return is_mirrored_.load() != 0; }
  /// Oldest first.
  [[nodiscard]] std::vector<PostedCall> calls() const;

 private:
  std::uint64_t calls_, collectives_;  // The owner's alone.
  std::array<CallCell, length> ring_;
  std::atomic<std::uint64_t> is_mirrored_;
};

/// Why a rank's communicator has failed.
struct FailureReport {
  void store(const Error& error);
  [[nodiscard]] Error load(int size) const;

  /// Set before it is written. Afterwards the rank is in the header's `failed`.
  std::atomic<std::uint32_t> claimed;
  std::uint32_t kind;
  std::uint64_t call;
  RankSet ranks;
  std::array<char, bootstrap::max_error_text_bytes> message;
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
  /// The latest round in which it has set its new communicator up.
  std::atomic<std::uint64_t> completed;
};

/// In a replica: how far a rank can have got, once it has failed or ended. Each is 1 more than the
/// count, or 0 if that is not known.
struct LastCounts {
  /// Its own count of the collectives that it finished, and of its sends to the replica's owner.
  /// The sends are counted modulo 2^16.
  std::atomic<std::uint64_t> collectives;
  std::atomic<std::uint64_t> sends;
  /// The fewest collectives that any rank had begun when it heard of the end.
  std::atomic<std::uint64_t> begun_by_all;
};

/// Who a rank is in its job.
struct RankIdentity {
  /// The communicators of a job share the first. The second is a communicator's id, or 0.
  std::uint64_t job;
  std::uint64_t parent;
  std::int32_t global_rank;
  std::int32_t host;
  /// In a subgroup, the global ranks below this may be those of ranks outside it.
  std::int64_t reserved_ranks;
  FixedText<64> host_name;
};

using GroupName = FixedText<Options::most_name_bytes>;

/// What a rank has counted of its own calls. Times are in nanoseconds.
struct RankCounts {
  [[nodiscard]] std::uint64_t all_calls() const { return calls + replayed_calls; }
  [[nodiscard]] std::uint64_t all_bytes() const { return bytes + replayed_bytes; }

  /// Those that its host has seen, and those that graphs have replayed.
  std::atomic<std::uint64_t> calls, bytes, replayed_calls, replayed_bytes;
  /// Its waits here, and those in all communicators as of its latest call here.
  std::atomic<std::int64_t> waited, waited_anywhere;
  /// 1 once it has captured a call.
  std::atomic<std::uint64_t> has_captured;
};

/// The link to its host on which a rank has waited longest.
struct WorstLink {
  std::int32_t from_host;
  std::int32_t is_slow;
  std::uint64_t bytes;
  std::int64_t waited;
};

/// The first NaN or infinity that a rank has found in the input of a reduction.
struct NonFiniteValue {
  /// Counts the reductions that the rank has scanned, this one included. 0 if there is none.
  std::uint64_t scan;
  std::uint64_t call;
  Signature signature;
  /// A `NonFiniteElement`'s bits.
  std::uint64_t element;
};

struct FiniteCheckCell {
  /// Written after `found`.
  std::atomic<std::uint64_t> scans;
  SharedValue<NonFiniteValue> found;
};

/// A wait that is no call's: an adapter polls for a message of `peer`, or of any rank if that is
/// negative, or a `shrink` waits for that rank.
struct PolledWait {
  std::int64_t peer;
  /// On the steady clock, or 0 while it does not.
  std::int64_t since;
  std::int64_t is_shrink;
};

struct alignas(128) RankSlot {
  std::int32_t pid;
  std::int32_t device;
  /// A `Presence`. On one host it is never more than `left`.
  std::atomic<std::uint32_t> left;
  SplitBallot split;
  LastCounts last;
  /// In a replica, for a rank on a GPU: the latest collective that has begun there. Its
  /// `collective` counts replays too. It has a signature only while it is stalled, with the serial
  /// number mixed in.
  CallCell running;
  WaitCell wait;
  SharedValue<PolledWait> polling;
  SharedValue<RankIdentity> identity;
  SharedValue<GroupName> group_name;
  SharedValue<Lateness> lateness;
  SharedValue<WorstLink> link;
  FiniteCheckCell finite;
  alignas(128) RankCounts counts;
  History history;
  alignas(128) FailureReport report;
  VoteCell vote;
};

/// What the ranks of a host have found out for each other (survey.hpp).
struct SurveyCell {
  bootstrap::SharedScan lock_tests;
  /// For the next two.
  bootstrap::SharedTimer turn;
  std::atomic<std::uint32_t> found_mismatch, found_deadlock;
  /// The latest split at which all histories were seen to agree.
  std::atomic<std::uint64_t> agreed_split;
};

struct alignas(128) BoardHeader {
  /// Changes with the layout, so that `allfold status` skips the jobs of other releases.
  static constexpr std::uint64_t current_layout = 0x0005'646C'6F66'6C61;

  std::atomic<std::uint64_t> layout;
  std::uint64_t job;
  std::int32_t size;
  /// In a replica, 1 more than the rank that owns it; otherwise 0.
  std::int32_t owner;
  /// 1 more than the rank whose slot holds the first mismatch or timeout, which fails the
  /// communicator on every rank; or 0.
  std::atomic<std::uint32_t> shared_failure;
  /// How many ranks have posted a failure of any kind.
  std::atomic<std::uint32_t> failed_ranks;
  /// In a replica: how many have ended.
  std::atomic<std::uint32_t> ended_ranks;
  /// Odd while a rank is adding to `span` and the slots' `lateness`.
  alignas(128) std::atomic<std::uint64_t> tallies;
  SharedValue<RecentSpan> span;
  /// In nanoseconds. Shorter delays are no rank's fault.
  std::atomic<std::int64_t> scheduling_delay;
  /// The ranks that have posted a failure, and on one host those that were found dead or gone.
  alignas(128) RankSet failed;
  RankSet ended;
  SurveyCell survey;
};

/// A view of a board. All zeroes is a valid empty one. Except in a replica, a log for each rank
/// follows the slots.
class Board {
 public:
  static constexpr std::size_t bytes(int size, bool is_replica) {
    return sizeof(BoardHeader) + size * (sizeof(RankSlot) + (is_replica ? 0 : sizeof(WaitLog)));
  }

  Board(std::byte* memory, int size, bool is_replica)
      : memory_(memory), size_(size), is_replica_(is_replica) {}

  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] bool is_replica() const { return is_replica_; }
  /// The longest that a waiting rank goes without an inspection.
  [[nodiscard]] std::chrono::milliseconds inspection_period() const {
    return bootstrap::inspection_period_for(is_replica_ ? 1 : size_);
  }
  [[nodiscard]] std::span<WaitLog> logs() const {
    return {reinterpret_cast<WaitLog*>(memory_ + bytes(size_, true)),
            static_cast<std::size_t>(is_replica_ ? 0 : size_)};
  }
  [[nodiscard]] BoardHeader& header() const { return *reinterpret_cast<BoardHeader*>(memory_); }
  [[nodiscard]] RankSlot& slot(int rank) const {
    return reinterpret_cast<RankSlot*>(memory_ + sizeof(BoardHeader))[rank];
  }
  /// The one that every rank shares.
  [[nodiscard]] std::optional<Error> failure() const;
  [[nodiscard]] bool has_failed(int rank) const { return header().failed.contains(rank); }
  [[nodiscard]] std::optional<Error> failure_of(int rank) const;
  /// False if the rank has one already, or another thread is posting one.
  bool post_failure(int rank, const Error& error) const;

 private:
  std::byte* memory_;
  int size_;
  bool is_replica_;
};

}  // namespace allfold::health
