// Runs a schedule (plan/schedule.hpp) on the CPU, for one chunk after another.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "multihost/context.hpp"

namespace allfold::multihost {

/// What the lanes of one call share.
struct ChunkedCall {
  const Call& call;
  /// Counts the rank's collectives, and is 0 for a send or a receive.
  std::uint64_t collective;
  std::shared_ptr<const PlannedCall> planned;
  /// In an uneven all-to-all, the first hop may raise it.
  std::size_t chunks;
  /// The input, if this rank works zero-copy.
  cpu::BufferHandle exported;
  cpu::Copier copier;
};

class CpuLane {
 public:
  CpuLane(MultihostContext& context, ChunkedCall& shared, int number);

  /// As far as it can go without waiting, but through at most one chunk. True if it has moved.
  bool advance();
  [[nodiscard]] bool finished() const { return chunk_ >= shared_.chunks; }
  [[nodiscard]] bool has_transfers() const { return unfinished_ != 0; }
  /// Null unless it is in a hop.
  [[nodiscard]] const cpu::Condition* hop() const { return hop_ ? &*hop_ : nullptr; }
  /// Adds the ranks that it waits for, and whether it is sending to each.
  void add_awaited(std::map<int, bool>& ranks) const;
  /// Throws if a rank has come to this lane's hop in another call.
  void check_arrivals() const;

 private:
  /// False if it must wait.
  bool run(const plan::ScheduleOperation& operation);
  void copy(const plan::ScheduleOperation& operation);
  void fold(const plan::ScheduleOperation& operation);
  void start_transfer(const plan::ScheduleOperation& operation);
  bool advance_transfer(transport::TransportRequest& request);
  void begin_hop();
  void end_hop();
  [[nodiscard]] bool compares_pieces() const;

  [[nodiscard]] std::span<const plan::BufferRef> refs_of(
      const plan::ScheduleOperation& operation) const;
  /// The handle of the input that `place` is read from, if that is another rank's. Otherwise 0.
  [[nodiscard]] cpu::BufferHandle import_of(const plan::BufferRef& place) const;
  [[nodiscard]] std::size_t bytes_of(const plan::BufferRef& place, plan::Length length) const;
  [[nodiscard]] std::byte* address(const plan::BufferRef& place, plan::Length length) const;
  /// Runs `read`, which uses the addresses of `sources`.
  template <class Read>
  void read_guarded(std::span<const plan::BufferRef> sources, const Read& read) const;

  [[noreturn]] void throw_mismatch(int peer, const transport::MessageHeader& theirs,
                                   const transport::MessageHeader& expected) const;

  MultihostContext& context_;
  ChunkedCall& shared_;
  const Call& call_;
  cpu::CpuEngine& engine_;
  cpu::Hops& hops_;
  int number_;
  std::size_t chunk_;
  /// The next operation.
  std::size_t next_ = 0;
  /// The hops of this call that the lane has ended.
  std::size_t hops_ended_ = 0;
  std::optional<cpu::Condition> hop_;
  /// The transfers that have begun since the last wait. The vector never moves them.
  std::pmr::vector<transport::TransportRequest> requests_;
  std::size_t unfinished_ = 0;
  std::optional<LaneMemory::MessageBuffer> message_buffer_;
};

}  // namespace allfold::multihost
