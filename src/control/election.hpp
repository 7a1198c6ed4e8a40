// The ranks of one communicator agree, on its board, on the members of new ones. No back end is
// involved, so this works after a failure and on any hardware.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "allfold/unique_id.hpp"
#include "control/session.hpp"

namespace allfold::control {

inline constexpr Signature split_signature =
    Signature::make(CallKind::split, DataType::uint8, Op::sum, 0, 0);

/// A rank's place in a communicator that is about to be set up.
struct Place {
  UniqueId id;
  int size = 1;
  int rank = 0;
  /// For the rendezvous: throws if set-up can no longer succeed.
  std::function<void()> watch{};
  /// Its ranks are known to be on several hosts. Otherwise set-up finds out.
  bool spans_hosts = false;
  /// Then: this rank brings them together, at the id's venue.
  bool serves = false;
  /// And the venue's port is the one that this process has open already.
  bool port_is_open = false;
  /// The key of this rank's host, if it has one from an earlier communicator.
  std::optional<std::uint64_t> host{};
};

/// The ranks that `shrink` keeps if they are present. Throws if the caller is not among them.
std::vector<int> shrink_candidates(const Session& session, std::span<const int> exclude);
TimeoutError late_for_shrink(const std::vector<int>& late, Seconds timeout);

class Election {
 public:
  /// Sets this rank up at `place` and keeps the result, in place of any earlier one; or throws.
  using SetUp = std::function<void(const Place& place)>;

  /// `watch` runs now and then in every wait, and may throw to give up.
  Election(Session& session, const UniqueId& id, std::function<void()> watch)
      : session_(session), id_(id), watch_(std::move(watch)) {}

  /// Calls `set_up` once, unless `color` is negative. `call` is the split's number in the history.
  void split(std::uint64_t call, int color, int key, const SetUp& set_up);

  /// Calls `set_up` until it has worked on every rank that is left. `exclude` is ascending.
  void shrink(std::span<const int> exclude, Seconds timeout, const SetUp& set_up);

 private:
  [[nodiscard]] Place place_among(const std::vector<int>& members, std::string purpose) const;
  [[nodiscard]] RankSlot& slot(int rank) const { return session_.board().slot(rank); }
  void wait_until(const std::function<bool()>& done, const std::function<void()>& inspect) const;

  std::vector<int> vote_on_split(std::uint64_t call, std::uint64_t round, int color, int key);

  std::uint64_t vote_on_shrink(const std::vector<int>& voters, std::uint64_t checksum,
                               Seconds timeout);
  bool try_shrink(std::uint64_t attempt, const std::vector<int>& members, Seconds timeout,
                  const SetUp& set_up);
  [[nodiscard]] std::optional<bool> verdict(std::uint64_t attempt) const;
  bool decide(std::uint64_t attempt, bool worked);

  Session& session_;
  UniqueId id_;
  std::function<void()> watch_;
};

}  // namespace allfold::control
