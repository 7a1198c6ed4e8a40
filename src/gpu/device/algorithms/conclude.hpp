// What a team does around its share of a call. It counts the call at the start, where that costs
// no time, and if the call fails, it sees to it that the output cannot pass for a result.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "gpu/device/algorithms/task.hpp"
#include "gpu/device/protocol/epoch.hpp"

namespace allfold::algorithms {

/// Visits the parts of the output that a call writes. In place, a rank's own piece is only read.
template <class Visit>
ALLFOLD_HOST_DEVICE void for_each_written(CallKind kind, const KernelRoute& route,
                                          const std::byte* input, std::byte* output, int rank,
                                          int ranks, const Visit& visit) {
  const bool reduces = is_reduction(kind);
  for (int from = 0; from < ranks; ++from) {
    const ByteRange piece = route.received_from(from);
    const bool stays = from == rank && route.input.only != Side::nobody &&
                       input + route.sent_to(rank).offset == output + piece.offset;
    if (piece.bytes != 0 && (reduces ? from == rank : !stays))
      visit(output + piece.offset, piece.bytes);
  }
}

ALLFOLD_HOST_DEVICE protocol::Tally& tally_of(const Task& task) {
  protocol::Progress& progress = task.at.progress();
  if (!is_point_to_point(task.kind())) return progress.collectives;
  return (task.kind() == CallKind::send ? progress.sends : progress.receives)[task.peer];
}

/// For team `index`, once the earlier kernels have ended. The last lanes have an epoch to take.
template <protocol::Team T>
ALLFOLD_HOST_DEVICE void count_call(T& team, protocol::Tally& tally, int index) {
  if (index == 0 && team.lane() == 0) team.add(tally.begun, 1);
}

template <protocol::Team T>
class Conclusion {
 public:
  ALLFOLD_HOST_DEVICE Conclusion(T& team, const Task& task, int index, int teams)
      : team_(team), task_(task), index_(index), teams_(teams) {}

  /// For a team that has finished its share of a task that `is_followed`.
  ALLFOLD_HOST_DEVICE void await_other_teams() {
    team_.sync();
    if (leads()) {
      using protocol::Tally;
      Tally& tally = tally_of(task_);
      team_.fence(task_.at.far);
      const std::uint64_t before = team_.read(tally.arrivals) / Tally::unit;
      team_.add(tally.arrivals, index_ == 0 ? Tally::unit - (teams_ - 1) : 1);
      while (team_.read(tally.arrivals) / Tally::unit == before &&
             team_.read(tally.first_failed) == 0) {
      }
      team_.fence(task_.at.far);
    }
    team_.sync();
  }

  /// A call that pauses leaves the rest to its last kernel, which is refused too.
  ALLFOLD_HOST_DEVICE void give_up() {
    protocol::close_epochs(team_, task_.at);
    if (task_.pause) return;
    // Other teams may have finished their shares of the first call that fails, and so fill nothing.
    const bool is_first = !team_.sync_all(!leads() || !record_if_first());
    is_first ? fill(0, 1) : fill(index_, std::min(teams_, task_.channels));
    if (leads()) hold();
    team_.sync();
  }

 private:
  /// `abort` promises to drain the streams within a second. An epoch stays taken for this long only
  /// by the next kernel, which has started early and will send nothing.
  static constexpr std::uint64_t most_patience = 40 * T::grace_nanoseconds;

  [[nodiscard]] ALLFOLD_HOST_DEVICE bool leads() const { return team_.lane() == team_.lanes() - 1; }

  [[nodiscard]] ALLFOLD_HOST_DEVICE std::uint64_t& cell(int channel) const {
    const protocol::Endpoint& at = task_.at;
    if (!is_point_to_point(task_.kind())) return at.scratch.epoch_cell(at.rank, channel).word;
    protocol::QueueControl& control = at.scratch.queue_control(at.rank, task_.peer, channel);
    return task_.kind() == CallKind::send ? control.sent.word : control.received.word;
  }

  /// Whether no failure was on record. By the time that one is, no team uses that call's buffers.
  ALLFOLD_HOST_DEVICE bool record_if_first() {
    protocol::Tally& tally = tally_of(task_);
    team_.fence(task_.at.far);
    if (team_.read(tally.first_failed) != 0) return false;
    let_other_teams_stop();
    const std::uint64_t begun = team_.read(tally.begun);
    team_.fence(task_.at.far);
    // Once another team has recorded it, the next call may have begun.
    if (team_.read(tally.first_failed) != 0) return true;
    team_.write(tally.call, task_.at.call);
    protocol::write_signature(team_, tally.signature, task_.at.serial.toggled(task_.at.signature));
    team_.write(tally.first_failed, begun);
    team_.fence(task_.at.far);
    return true;
  }

  ALLFOLD_HOST_DEVICE void let_other_teams_stop() {
    using protocol::EpochCell;
    for (int channel = index_; channel < task_.channels; channel += teams_)
      team_.fetch_or(cell(channel), EpochCell::abandoned);
    const bool is_alone = teams_ == 1 || task_.channels == 1;
    if (is_alone && task_.choice.protocol != Protocol::direct) return;
    std::uint64_t start = team_.nanoseconds();
    for (int channel = 0; channel < task_.channels; ++channel) {
      while ((team_.read(cell(channel)) & (EpochCell::taken | EpochCell::abandoned)) ==
                 EpochCell::taken &&
             team_.nanoseconds() - start < most_patience) {
      }
    }
    // A team that finishes returns its epoch while its last stores are still under way.
    for (start = team_.nanoseconds(); team_.nanoseconds() - start < T::grace_nanoseconds;)
      team_.read(cell(0));
  }

  /// With all bits set, which in every floating-point type is a NaN.
  ALLFOLD_HOST_DEVICE void fill(std::size_t part, std::size_t parts) {
    constexpr std::size_t width = sizeof(protocol::Vector);
    const auto fill_piece = [&](std::byte* data, std::size_t bytes) {
      const protocol::Vector ones{~0U, ~0U, ~0U, ~0U};
      const std::size_t head = std::min(-reinterpret_cast<std::uintptr_t>(data) % width, bytes);
      if (leads() && head != 0) team_.store(data, head, ones);
      for (std::size_t at = head + (part * team_.lanes() + team_.lane()) * width; at < bytes;
           at += parts * team_.lanes() * width) {
        team_.store(data + at, bytes - at, ones);
      }
    };
    for_each_written(task_.kind(), task_.route, task_.input, task_.output, task_.at.rank,
                     task_.at.ranks(), fill_piece);
  }

  ALLFOLD_HOST_DEVICE void hold() {
    protocol::Mailbox& mailbox = task_.at.mailbox();
    if (team_.read(mailbox.hold) == 0) return;
    team_.write(mailbox.holding, 1);
    while (team_.read(mailbox.hold) != 0) {
    }
  }

  T& team_;
  const Task& task_;
  int index_;
  int teams_;
};

/// For a kernel that runs one collective, with a team for each channel. Every lane comes here, with
/// the same `finished` as the rest of its team.
template <protocol::Team T>
ALLFOLD_HOST_DEVICE void conclude(T& team, const Task& task, int channel, bool finished) {
  if (!finished) [[unlikely]]
    Conclusion(team, task, channel, task.channels).give_up();
}

}  // namespace allfold::algorithms
