// The ranks that are left agree on who carries on. The votes lie on the board, so one algorithm
// serves one host and, with a replica, several.
//
// Each rank proposes the members that follow from what it knows. Once they all propose the same,
// they set the new communicator up, and say that they are ready. A rank returns when it sees all
// ready, or that another has returned. It keeps what it has set up until the next proposal is
// unanimous, which a member that has returned prevents. So no verdict rests on a timer.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "health/split.hpp"

namespace allfold::health {

struct ShrinkRequest {
  UniqueId parent_id;
  /// Ascending.
  std::span<const int> exclude;
  bool require_majority = true;
  Seconds timeout{};
  /// Runs now and then in every wait, and may throw to give up.
  std::function<void()> watch;
  bootstrap::SetUp set_up;
};

/// What differs between one host and several.
struct ShrinkLinks {
  std::function<bootstrap::Rendezvous(const std::vector<int>& members, std::string purpose)>
      place_among;
  /// Sends this rank's vote.
  std::function<void()> announce = [] {};
  /// Connects to ranks, which shows whether they are there, have ended or are cut off.
  std::function<void(const std::vector<int>& ranks)> probe = [](const std::vector<int>&) {};
  /// Whether a host may be about to turn out silent, which the timeout then waits for.
  std::function<bool()> is_stalled = [] { return false; };
  /// How long a minority waits for the ranks that it excludes to agree, or to turn out ended.
  Seconds time_to_consent{};
};

/// Calls `set_up` until it has worked on every rank that is left.
void shrink(Monitor& monitor, const ShrinkRequest& request, const ShrinkLinks& links);

/// For a rank on a replica that hears `vote`: agrees to be dropped, unless it would rather go on.
void consider_consent(Monitor& monitor, const Vote& vote);

}  // namespace allfold::health
