// The arenas of a team's other processes, as a rank reads them.
//
// A few ranks pass each other their arenas' descriptors at set-up, which needs no permission. For
// more, that would cost each a descriptor and a round for every other. So a rank opens a peer's
// file through /proc when it has to map it, and closes it again.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "cpu/arena.hpp"
#include "health/team.hpp"

namespace allfold::cpu {

class ArenaView;

class PeerArenas {
 public:
  /// Collective. It does nothing if the ranks are all in one process.
  PeerArenas(bootstrap::Bootstrap& bootstrap, const health::Team& team);

  /// Where the other ranks find these bytes in this process's arena, if they can.
  [[nodiscard]] std::optional<std::uint64_t> offset_of(const void* data, std::size_t bytes) const {
    return own_ ? own_->offset_of(data, bytes) : std::nullopt;
  }
  /// All of a rank's arena as it is now, or null if it exports none.
  std::shared_ptr<const Mapping> map(int rank);

 private:
  struct ArenaFile {
    std::int32_t pid;
    std::int32_t fd;
    std::uint64_t device;
    std::uint64_t inode;
  };

  /// Collective. Whether the ranks may open each other's files.
  bool find_files(bootstrap::Bootstrap& bootstrap);
  /// None if that fails, with the reason in `errno`.
  [[nodiscard]] Descriptor open_file_of(int rank) const;
  [[noreturn]] void fail_to_open(int rank) const;

  const health::Team& team_;
  /// Null unless the other processes can read it.
  std::shared_ptr<SharedArena> own_;
  /// By rank. Empty if descriptors were passed.
  std::vector<ArenaFile> files_;
  std::vector<std::shared_ptr<ArenaView>> views_;
};

}  // namespace allfold::cpu
