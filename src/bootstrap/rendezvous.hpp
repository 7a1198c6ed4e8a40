#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "bootstrap/identity.hpp"

namespace allfold::bootstrap {

/// A rank's place in a communicator that is about to be set up.
struct Rendezvous {
  UniqueId id;
  int size = 1;
  int rank = 0;
  /// For the bootstrap: throws if set-up can no longer succeed.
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
  std::function<const Rendezvous*(bool is_needed)> across_hosts{};
};

/// Sets this rank up at `place` and keeps the result, in place of any earlier one; or throws.
using SetUp = std::function<void(const Rendezvous& place)>;

}  // namespace allfold::bootstrap
