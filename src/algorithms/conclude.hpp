// What a team does after its share of a call: it counts the call, and if that has failed, it sees
// to it that the output cannot pass for a result.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "algorithms/task.hpp"
#include "protocol/wait.hpp"

namespace allfold::algorithms {

/// One team's place among those that run a call.
struct Share {
  int index;
  int teams;
  /// Whether the same kernel goes on to a call that must not start before this one is over.
  bool is_followed = false;
};

/// Visits the parts of the output that a call writes. In place, a rank's own piece is only read.
template <class Visit>
ALLFOLD_HOST_DEVICE void for_each_written(CallKind kind, const Route& route, const std::byte* input,
                                          std::byte* output, int rank, int ranks,
                                          const Visit& visit) {
  const bool reduces = is_reduction(kind);
  for (int from = 0; from < ranks; ++from) {
    const Range piece = route.received_from(from);
    const bool stays = from == rank && route.input.only != Side::nobody &&
                       input + route.sent_to(rank).offset == output + piece.offset;
    if (piece.bytes != 0 && (reduces ? from == rank : !stays))
      visit(output + piece.offset, piece.bytes);
  }
}

template <protocol::Team T>
class Conclusion {
 public:
  ALLFOLD_HOST_DEVICE Conclusion(T& team, const Task& task, Share share)
      : team_(team), task_(task), share_(share) {}

  ALLFOLD_HOST_DEVICE void finish() {
    if (task_.pause) return;
    if (!share_.is_followed) {
      if (leads()) count();
      return;
    }
    team_.sync();
    if (leads()) {
      team_.fence(task_.at.far);
      const std::uint64_t before = ended();
      count();
      while (ended() == before && !follows_failure(before) && !is_impatient()) {
      }
      team_.fence(task_.at.far);
    }
    team_.sync();
  }

  /// A call that pauses leaves the rest to its last kernel, which is refused too.
  ALLFOLD_HOST_DEVICE void give_up() {
    team_.sync();
    if (leads()) {
      team_.write(task_.at.progress().failed, 1);
      team_.fence(task_.at.far);
    }
    if (task_.pause) return;
    // Other teams may have finished their shares of the first call that fails, and so fill nothing.
    const bool all_fail = team_.sync_all(!leads() || record_failure());
    all_fail ? fill(share_.index, std::min(share_.teams, task_.channels)) : fill(0, 1);
    if (leads()) hold();
    team_.sync();
  }

 private:
  /// `abort` promises to drain the streams within a second. Only a team that has no place on the
  /// GPU yet takes this long, and it will send nothing.
  static constexpr std::uint64_t most_patience = 40 * T::grace_nanoseconds;

  [[nodiscard]] ALLFOLD_HOST_DEVICE bool leads() const { return team_.lane() == team_.lanes() - 1; }

  [[nodiscard]] ALLFOLD_HOST_DEVICE protocol::Tally& tally() const {
    protocol::Progress& progress = task_.at.progress();
    if (!is_point_to_point(task_.kind())) return progress.collectives;
    return (task_.kind() == CallKind::send ? progress.sends : progress.receives)[task_.peer];
  }

  ALLFOLD_HOST_DEVICE void count() {
    team_.add(tally().ended, share_.index == 0 ? protocol::Tally::unit - (share_.teams - 1) : 1);
  }
  /// How many calls all of their teams have counted.
  ALLFOLD_HOST_DEVICE std::uint64_t ended() {
    return team_.read(tally().ended) / protocol::Tally::unit;
  }
  ALLFOLD_HOST_DEVICE bool follows_failure(std::uint64_t calls_before) {
    const std::uint64_t first = team_.read(tally().first_failed);
    return first != 0 && first <= calls_before;
  }
  ALLFOLD_HOST_DEVICE bool is_impatient() { return team_.read(task_.at.progress().impatient) != 0; }

  /// Returns whether every team is known to fail. If not, it waits until none uses the buffers.
  ALLFOLD_HOST_DEVICE bool record_failure() {
    protocol::Tally& own = tally();
    const std::uint64_t before = ended();
    if (team_.read(own.first_failed) == 0) {
      team_.write(own.call, task_.at.call);
      protocol::write_signature(team_, own.signature, task_.at.serial.toggled(task_.at.signature));
      team_.write(own.first_failed, before + 1);
      team_.fence(task_.at.far);
    }
    count();
    if (is_impatient()) return false;
    if (follows_failure(before)) return true;
    std::uint64_t start = team_.nanoseconds();
    while (ended() == before) {
      if (team_.nanoseconds() - start < most_patience) continue;
      team_.write(task_.at.progress().impatient, 1);
      break;
    }
    // A team that finishes counts the call while its last stores are still under way.
    for (start = team_.nanoseconds(); team_.nanoseconds() - start < T::grace_nanoseconds;) ended();
    return false;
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
  Share share_;
};

/// Every lane of every team of a call comes here, with the same `finished` as the rest of its team.
template <protocol::Team T>
ALLFOLD_HOST_DEVICE void conclude(T& team, const Task& task, Share share, bool finished) {
  Conclusion<T> conclusion(team, task, share);
  if (finished) [[likely]] {
    conclusion.finish();
  } else {
    conclusion.give_up();
  }
}

}  // namespace allfold::algorithms
