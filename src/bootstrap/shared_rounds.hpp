// Bootstrap's rounds on one host. Each rank writes its record into a file that all have mapped,
// and the last one wakes the others. So a round sends nothing, and needs no connection.
//
// One word says how many rounds are complete and whether set-up has failed, so all ranks agree on
// which came first. A rank shows that it lives by a lock on the file, as it later does on the
// status board.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "allfold/error.hpp"
#include "bootstrap/descriptor_passing.hpp"
#include "bootstrap/shared_memory.hpp"

namespace allfold::bootstrap {

/// What the ranks of a set-up share. A process holds it once, however many of them it has, since
/// closing a second descriptor of the memory would drop their locks.
struct RoundFiles {
  /// For the server.
  static std::shared_ptr<const RoundFiles> create(int size);
  /// For the other ranks, with what the server has sent them.
  static std::shared_ptr<const RoundFiles> open(int size, std::uint64_t key, const Descriptor& back,
                                                const Descriptor& front);

  /// Random.
  std::uint64_t key;
  /// It starts with the memory's file.
  FileQueue queue;
  SharedMemory memory;
};

class RoundsLayout;

/// One rank's part. No member waits but `sleep`.
class SharedRounds {
 public:
  SharedRounds(std::shared_ptr<const RoundFiles> files, int size, int rank);
  SharedRounds(const SharedRounds&) = delete;
  SharedRounds& operator=(const SharedRounds&) = delete;
  /// This rank is lost to any later round.
  ~SharedRounds() { report_lost(rank_); }

  [[nodiscard]] const RoundFiles& files() const { return *files_; }
  /// Whether that rank has made its object, so that its end would be noticed.
  [[nodiscard]] bool has_joined(int rank) const;

  /// Begins a round. The record has at most `max_data_bytes`.
  void post(std::span<const std::byte> record);
  /// Lets the round complete without more from this rank.
  void arrive();
  [[nodiscard]] bool is_complete() const;
  /// Of a complete round. They last until this rank posts again.
  [[nodiscard]] std::vector<std::span<const std::byte>> records() const;
  /// Until the round is complete or set-up has failed, and no longer than `limit`.
  void sleep(std::chrono::nanoseconds limit) const;
  /// Those that have yet to post in the first round that is not complete.
  [[nodiscard]] std::vector<int> missing_ranks() const;

  /// Every rank calls this once for each file in the queue, after it was pushed and before the next
  /// round. The last to do so removes the file.
  void pass_file() const;

  [[nodiscard]] bool has_failed() const;
  [[nodiscard]] std::optional<Error> failure() const;
  /// These two fail set-up on every rank, unless it has failed already.
  void fail(const Error& error);
  void report_lost(int rank) const noexcept;
  /// Makes `error` the cause of whatever failure comes later.
  void explain_failure_by(const Error& error);
  /// Reports a rank that has died. The ranks share this work, so it may be called often.
  void look_for_deaths() const;

  /// A count that changes while the server is admitting ranks, and is 0 afterwards.
  [[nodiscard]] std::atomic<std::uint64_t>& server_heartbeat() const;

 private:
  [[nodiscard]] RoundsLayout layout() const;
  /// Only its first error counts, since others may be reading that.
  void write_error(const Error& error);
  void fail_for(std::uint32_t cause) const noexcept;

  std::shared_ptr<const RoundFiles> files_;
  int size_;
  int rank_;
  /// How many rounds this rank has begun.
  std::uint32_t round_ = 0;
  bool has_written_error_ = false;
};

}  // namespace allfold::bootstrap
