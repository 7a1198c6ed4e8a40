#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <span>

namespace allfold {

/// Maps the pages of shared memory ahead of their use, and leaves what they hold. It is only a
/// hint, which Linux ignores before 5.14.
inline void populate(std::span<std::byte> memory) {
  // Older C libraries lack its name, MADV_POPULATE_WRITE.
  constexpr int populate_write = 23;
  const std::size_t before = reinterpret_cast<std::uintptr_t>(memory.data()) % getpagesize();
  madvise(memory.data() - before, before + memory.size(), populate_write);
}

}  // namespace allfold
