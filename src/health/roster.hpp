#pragma once

#include <cstdint>
#include <vector>

#include "allfold/unique_id.hpp"
#include "bootstrap/address.hpp"

namespace allfold::health {

/// What the ranks of a communicator that spans hosts learn of each other at set-up.
struct Roster {
  struct Entry {
    bootstrap::Address address;
    std::uint64_t host;
    std::uint64_t nonce;
    std::int32_t pid;
    std::int32_t device;
    /// Of its process's switchboard.
    std::uint64_t port;
  };

  [[nodiscard]] int size() const { return static_cast<int>(ranks.size()); }

  /// Unlike the caller's id, it is never used for a second communicator.
  UniqueId id;
  std::vector<Entry> ranks;
};

}  // namespace allfold::health
