#pragma once

#include "core/backend.hpp"
#include "health/shrink.hpp"
#include "health/team.hpp"

namespace allfold::health {

/// A back end for ranks on one host, which agree on members through the board that they share.
/// Only a team of all the communicator's ranks can be split or shrunk.
class LocalBackend : public Backend {
 public:
  LocalBackend(BackendKind kind, Team team) : Backend(kind), team_(std::move(team)) {}

  [[nodiscard]] const Team& team() const { return team_; }

  void split(const SplitRequest& request) override { health::split(team_.monitor(), request); }
  void shrink(const ShrinkRequest& request) override { health::shrink(team_.monitor(), request); }

 private:
  Team team_;
};

}  // namespace allfold::health
