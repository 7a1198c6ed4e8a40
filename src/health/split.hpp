// The ranks of one communicator agree, on its board, on the members of new ones. No back end is
// involved, so this works after a failure and on any hardware.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "allfold/unique_id.hpp"
#include "bootstrap/rendezvous.hpp"
#include "health/monitor.hpp"

namespace allfold::health {

/// Where `members`, ranks of `monitor` on its one host, meet for a `purpose`.
bootstrap::Rendezvous place_on_host(const Monitor& monitor, const UniqueId& id,
                                    const std::vector<int>& members, std::string purpose);

/// Polls `done`. `inspect` runs each `inspection_period`, and may throw to give up.
void poll_until(const std::function<bool()>& done, const std::function<void()>& inspect);

/// Calls `set_up` at `place`, where the `members` of a split meet, and names a member
/// that is lost meanwhile by its rank in `monitor`. A member may be lost for `grace` before that
/// counts, since it may have finished the split. `watch` runs now and then, and may throw.
void set_up_split(Monitor& monitor, const PostedCall& call, const std::vector<int>& members,
                  bootstrap::Rendezvous place, Seconds grace, const std::function<void()>& watch,
                  const bootstrap::SetUp& set_up);

/// Other calls for which all ranks must meet again are splits with one color.
struct SplitRequest {
  UniqueId parent_id;
  /// Its entry in the history.
  PostedCall call;
  int color;
  int key;
  /// Runs now and then in every wait, and may throw to give up.
  std::function<void()> watch;
  /// Runs once, unless `color` is negative.
  bootstrap::SetUp set_up;
};

/// For ranks on one host.
void split(Monitor& monitor, const SplitRequest& request);

}  // namespace allfold::health
