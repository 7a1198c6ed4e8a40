// The ranks of one communicator agree, on its board, on the members of new ones. No back end is
// involved, so this works after a failure and on any hardware.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "allfold/unique_id.hpp"
#include "base/host_calls.hpp"
#include "control/identity.hpp"
#include "control/session.hpp"

namespace allfold::control {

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
  /// For a `shrink`: its ranks, by their old numbers.
  std::vector<int> members{};
  /// Runs once all ranks have arrived.
  std::function<void()> on_meeting{};
  /// Stands for ALLFOLD_SECRET where the id does not. The ranks that have one must agree on it.
  Digest secret{};
  /// Likewise for the job of Slurm, PBS or LSF.
  Digest scheduler_job{};
  /// For a launcher's job that may or may not span hosts: its place if it does, or null while that
  /// is not known. It waits only if `is_needed`, and the result lasts as long as set-up.
  std::function<const Place*(bool is_needed)> across_hosts{};
};

/// Sets this rank up at `place` and keeps the result, in place of any earlier one; or throws.
using SetUp = std::function<void(const Place& place)>;

/// Where `members`, ranks of `session` on its one host, meet for a `purpose`.
Place place_on_host(const Session& session, const UniqueId& id, const std::vector<int>& members,
                    std::string purpose);

/// Polls `done`. `inspect` runs each `inspection_period`, and may throw to give up.
void poll_until(const std::function<bool()>& done, const std::function<void()>& inspect);

/// Calls `set_up` at `place`, where the `members` of a split meet, and names a member
/// that is lost meanwhile by its rank in `session`. A member may be lost for `grace` before that
/// counts, since it may have finished the split. `watch` runs now and then, and may throw.
void set_up_split(Session& session, const PostedCall& call, const std::vector<int>& members,
                  Place place, Seconds grace, const std::function<void()>& watch,
                  const SetUp& set_up);

/// For ranks on one host. Calls `set_up` once, unless `color` is negative. `call` is the split's
/// entry in the history. Other calls for which all ranks must meet again pass one color.
void split(Session& session, const UniqueId& id, const PostedCall& call, int color, int key,
           const std::function<void()>& watch, const SetUp& set_up);

}  // namespace allfold::control
