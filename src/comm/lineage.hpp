// Where a communicator stands in its job: its parent, and each rank's global rank.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "bootstrap/bootstrap.hpp"
#include "health/monitor.hpp"

namespace allfold::comm {

/// What one rank of a communicator hands down to the communicators that come from it.
struct Ancestor {
  static Ancestor of(health::Monitor& monitor);

  std::uint64_t id;
  int size;
  health::RankIdentity identity;
  std::shared_ptr<health::WaitClock> clock;
};

struct Lineage {
  /// For a communicator that has no name, nor one from its parent.
  std::string default_name;
  /// While this is held, a later communicator of the process that comes from a unique id may take
  /// this one as its parent. Null if the process has several of its ranks.
  std::shared_ptr<const Ancestor> offer;
};

/// Collective. Posts the ranks' identities on the board, and shares the rank's clock.
///
/// Without a `parent`, that is the largest communicator which all the ranks' processes are in. If
/// there is none, the global ranks are the launcher's, or else this communicator's own. `name` is
/// for the ranks that join in a `grow`.
Lineage find_lineage(bootstrap::Bootstrap& bootstrap, health::Monitor& monitor,
                     const std::optional<Ancestor>& parent, std::string_view name,
                     const Settings& settings);

}  // namespace allfold::comm
