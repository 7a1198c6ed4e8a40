// The one memory file of a process from which `allocate` serves. Peers can map it
// (peer_arenas.hpp), so a buffer from it is registered with them, and an offset is enough to find
// it.
#pragma once

#include <unistd.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "util/posix.hpp"

namespace allfold::cpu {

/// The first page of the file.
struct ArenaHeader {
  /// The file's length, for peers that have no descriptor to ask.
  std::atomic<std::uint64_t> bytes;
};

class SharedArena : public std::enable_shared_from_this<SharedArena> {
 public:
  /// It lasts as long as a communicator or an allocation needs it.
  static std::shared_ptr<SharedArena> of_this_process();
  /// Null if there is none now.
  static std::shared_ptr<SharedArena> existing();

  [[nodiscard]] int fd() const { return file_.get(); }

  void* allocate(std::size_t bytes);
  /// False if `memory` is not the start of an allocation.
  bool deallocate(void* memory);
  /// A forked child will get a private mapping of the allocation at `memory`.
  void copy_on_fork(void* memory);
  /// Where the bytes lie in the file, if they are all within one allocation.
  [[nodiscard]] std::optional<std::uint64_t> offset_of(const void* data, std::size_t bytes) const;

 private:
  struct ArenaBlock {
    std::uint64_t offset;
    Mapping mapping;
    std::shared_ptr<SharedArena> arena;
    bool is_copied_on_fork = false;
  };

  static void before_fork();
  static void after_fork(bool in_child);

  /// Where `bytes` can go: in a free range, or else at the file's end.
  [[nodiscard]] std::uint64_t find_room(std::uint64_t bytes) const;
  void take_range(std::uint64_t offset, std::uint64_t bytes);
  void return_range(std::uint64_t offset, std::uint64_t bytes);

  std::uint64_t file_bytes_ = getpagesize();
  Descriptor file_ = make_memory_file("allfold-memory", file_bytes_);
  Mapping header_{fd(), 0, sizeof(ArenaHeader), Mapping::Access::read_write};
  mutable std::mutex mutex_;
  std::map<std::uintptr_t, ArenaBlock> blocks_;
  /// Lengths by offset. No two touch.
  std::map<std::uint64_t, std::uint64_t> free_;
};

/// Memory that the ranks of other processes can read in place.
void* allocate(std::size_t bytes);
/// What a forked child writes to that allocation will stay in the child.
void copy_on_fork(void* memory);
/// False if `memory` is not from `allocate`.
bool deallocate(void* memory);

}  // namespace allfold::cpu
