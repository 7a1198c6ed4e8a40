// The arenas of a team's other processes, as a rank reads them. It maps the first page of each and
// keeps no descriptor, since a mapping can be extended without one, whatever its user is by then.
//
// A few ranks pass each other the descriptors at set-up, which needs no permission but takes a
// round for each. Among more, a rank that has a buffer to export asks the others to open its file
// through /proc, and stages its buffers until all have done so.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "cpu/arena.hpp"
#include "cpu/scratch.hpp"
#include "health/team.hpp"

namespace allfold::cpu {

class ArenaView;

class PeerArenas {
 public:
  /// Collective. It does nothing if the ranks are all in one process.
  PeerArenas(bootstrap::Bootstrap& bootstrap, const health::Team& team, const CpuScratch& scratch);

  /// Where the other ranks find these bytes in this process's arena, if they can.
  [[nodiscard]] std::optional<std::uint64_t> offset_of(const void* data, std::size_t bytes);
  /// All of a rank's arena as it is now, or null if it exports none.
  [[nodiscard]] std::shared_ptr<const Mapping> map(int rank) const;

  /// For any call that may be zero-copy.
  void answer_requests() {
    if (scratch_.arena_requests().load() != seen_requests_) open_requested();
  }

 private:
  struct ArenaFile {
    std::int32_t pid;
    std::int32_t fd;
    std::uint64_t device;
    std::uint64_t inode;
  };

  void open_requested();
  /// None if that fails.
  [[nodiscard]] Descriptor open_file_of(int rank) const;

  const health::Team& team_;
  const CpuScratch& scratch_;
  /// Null if the ranks are all in one process.
  std::shared_ptr<SharedArena> own_;
  /// By rank. Empty if descriptors were passed.
  std::vector<ArenaFile> files_;
  std::vector<std::shared_ptr<ArenaView>> views_;
  std::uint32_t seen_requests_ = 0;
};

}  // namespace allfold::cpu
