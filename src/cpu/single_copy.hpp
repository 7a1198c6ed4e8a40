// Single copy, or cross-memory attach (CMA): the kernel copies from another process's ordinary
// memory. That is one copy where staging takes two, but a slow one, and many systems forbid it.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#include "health/team.hpp"

namespace allfold::cpu {

class SingleCopy {
 public:
  /// Collective. No rank even tries unless it `is_allowed` on all. A seccomp filter may kill the
  /// process for trying, and there is no way to ask it, so a filter forbids it too. With
  /// `is_forced`, the user vouches for a filter that is there at set-up.
  SingleCopy(bootstrap::Bootstrap& bootstrap, const health::Team& team, bool is_allowed,
             bool is_forced);

  /// Whether the other ranks are likely to be able to read from this one.
  [[nodiscard]] bool can_offer() const { return offers_; }
  void stop_offering() { offers_ = false; }
  /// False if the system refuses, or the rank has died. `to` may then hold anything.
  [[nodiscard]] bool read_from(int rank, std::uint64_t address, std::byte* to,
                               std::size_t bytes) const;

 private:
  /// After a death the pid may be some other process's, so each read takes the token too.
  struct PeerProcess {
    std::uint64_t pid_namespace;
    std::int64_t pid;
    std::uint64_t token_address;
  };

  const health::Team& team_;
  std::vector<PeerProcess> processes_;
  bool trusts_filter_ = false;
  bool offers_ = false;
};

}  // namespace allfold::cpu
