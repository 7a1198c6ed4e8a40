// Membership agreement: the ranks that are left agree on who carries on. The votes lie on the
// board, so one algorithm serves one host and, with a replica, several.
//
// Each rank proposes the members that follow from what it knows. Once they all propose the same,
// they set the new communicator up, and say that they are ready. A rank returns when it sees all
// ready, or that another has returned. It keeps what it has set up until the next proposal is
// unanimous, which a member that has returned prevents. So no decision rests on a timer.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "health/split.hpp"

namespace allfold::health {

struct ShrinkRequest {
  UniqueId parent_id;
  /// Ascending.
  std::span<const int> exclude;
  bool require_majority = true;
  Seconds timeout{};
  bootstrap::Watch watch;
  /// Sets this rank up among `members`, which are ranks of the parent, and keeps the result in
  /// place of any earlier one; or throws.
  std::function<void(const std::vector<int>& members, const bootstrap::Rendezvous&,
                     const bootstrap::Watch&)>
      set_up;
};

/// Calls `set_up` until it has worked on every rank that is left. `gossip` is null on one host.
void shrink(Monitor& monitor, const ShrinkRequest& request, Gossip* gossip = nullptr);

/// For a rank on a replica that hears `vote`: agrees to be dropped, unless it would rather go on.
void consider_consent(Monitor& monitor, const Vote& vote);

}  // namespace allfold::health
