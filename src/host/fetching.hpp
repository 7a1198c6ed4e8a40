// Has the kernel copy from another process's ordinary memory. That is one copy where staging takes
// two, but a slow one, and many systems forbid it.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#include "control/session.hpp"

namespace allfold::host {

class Fetching {
 public:
  /// Collective. Unless it is `wanted` by all ranks, none even tries.
  Fetching(control::Rendezvous& rendezvous, control::Session& session, bool wanted);

  /// Whether every rank can fetch these bytes of this one's. A device's memory may not allow it.
  [[nodiscard]] bool can_offer(const void* data, std::size_t bytes) const;
  void fetch(int rank, std::uint64_t address, std::byte* to, std::size_t bytes) const;

 private:
  /// After a death the pid may be some other process's, so each read takes the token too.
  struct Source {
    std::uint64_t pid_namespace;
    std::int64_t pid;
    std::uint64_t token_address;
  };

  /// 0, or the reason as an `errno`.
  [[nodiscard]] int read(int rank, std::uint64_t address, std::byte* to, std::size_t bytes) const;

  control::Session& session_;
  /// Empty unless all ranks can read each other.
  std::vector<Source> sources_;
};

}  // namespace allfold::host
