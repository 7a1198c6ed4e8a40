// The ranks of one communicator agree on the members of new ones.
#pragma once

#include <array>
#include <functional>
#include <string>
#include <vector>

#include "bootstrap/rendezvous.hpp"
#include "health/monitor.hpp"

namespace allfold::health {

class Gossip;

/// Other calls for which all ranks must bootstrap again are splits with one color.
struct SplitRequest {
  UniqueId parent_id;
  /// Its entry in the history.
  PostedCall call;
  int color;
  int key;
  bootstrap::Watch watch;
  /// Sets this rank's new communicator up, or throws. It runs once, unless `color` is negative.
  std::function<void(const bootstrap::Rendezvous&, const bootstrap::Watch&)> set_up;
};

using ColorAndKey = std::array<int, 2>;

/// On one host the colors and keys lie on the board, so no back end is involved. Across hosts the
/// back end passes its `gossip`, which brings them there unless it also passes a way to gather
/// them.
void split(Monitor& monitor, const SplitRequest& request, Gossip* gossip = nullptr,
           const std::function<std::vector<ColorAndKey>(ColorAndKey)>& all_gather = nullptr);

/// Where `members`, which are ranks of `monitor`, set up a new communicator for a `purpose`. If
/// they span hosts, the first of them runs the server. `gossip` is null on one host.
bootstrap::Rendezvous rendezvous_among(const Monitor& monitor, const Gossip* gossip,
                                       const UniqueId& parent_id, const std::vector<int>& members,
                                       std::string purpose);

}  // namespace allfold::health
