#include "cpu/arena.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>

#include "allfold/error.hpp"
#include "util/math.hpp"
#include "util/process.hpp"
#include "util/text.hpp"

namespace allfold::cpu {
namespace {

using CurrentArena = Guarded<std::weak_ptr<SharedArena>>;

/// The first process of this line of forks to have allocated.
std::atomic<std::uint64_t> first_to_allocate{0};

/// The arena that this thread has locked for the `fork` that it is in.
thread_local std::shared_ptr<SharedArena> forking;

/// A memory file is not charged until it is touched, and then a shortage is fatal.
void check_that_machine_has(std::size_t bytes) {
  struct sysinfo facts {};
  if (sysinfo(&facts) != 0) return;
  const std::uint64_t all = (std::uint64_t{facts.totalram} + facts.totalswap) * facts.mem_unit;
  if (bytes <= all) return;
  throw ResourceError(concat("could not allocate ", format_bytes(bytes), ": this machine has ",
                             format_bytes(all), " of memory"));
}

}  // namespace

std::shared_ptr<SharedArena> SharedArena::of_this_process() {
  auto& current = per_process<CurrentArena>();
  const std::lock_guard lock(current.mutex);
  std::shared_ptr<SharedArena> arena = current.value.lock();
  if (!arena) current.value = arena = std::make_shared<SharedArena>();
  return arena;
}

std::shared_ptr<SharedArena> SharedArena::existing() {
  auto& current = per_process<CurrentArena>();
  const std::lock_guard lock(current.mutex);
  return current.value.lock();
}

void* SharedArena::allocate(std::size_t bytes) {
  check_that_machine_has(bytes);
  bytes = round_up(bytes, getpagesize());
  const std::lock_guard lock(mutex_);
  const std::uint64_t offset = find_room(bytes);
  // Peers map all of the file, so it must not grow for an allocation that is refused.
  Mapping mapping(fd(), offset, bytes, Mapping::Access::read_write);
  take_range(offset, bytes);
  try {
    std::byte* memory = mapping.data();
    blocks_.emplace(reinterpret_cast<std::uintptr_t>(memory),
                    ArenaBlock{offset, std::move(mapping), shared_from_this()});
    return memory;
  } catch (...) {
    return_range(offset, bytes);
    throw;
  }
}

bool SharedArena::deallocate(void* memory) {
  const std::lock_guard lock(mutex_);
  const auto found = blocks_.find(reinterpret_cast<std::uintptr_t>(memory));
  if (found == blocks_.end()) return false;
  const ArenaBlock& block = found->second;
  fallocate(fd(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(block.offset),
            static_cast<off_t>(block.mapping.size()));
  return_range(block.offset, block.mapping.size());
  blocks_.erase(found);
  return true;
}

void SharedArena::copy_on_fork(void* memory) {
  [[maybe_unused]] static const int handlers = pthread_atfork(
      before_fork, [] { after_fork(false); }, [] { after_fork(true); });
  const std::lock_guard lock(mutex_);
  blocks_.at(reinterpret_cast<std::uintptr_t>(memory)).is_copied_on_fork = true;
}

void SharedArena::before_fork() {
  forking = existing();
  if (forking) forking->mutex_.lock();
}

void SharedArena::after_fork(bool in_child) {
  const std::shared_ptr<SharedArena> arena = std::move(forking);
  if (!arena) return;
  const std::lock_guard lock(arena->mutex_, std::adopt_lock);
  if (!in_child) return;
  for (const auto& [start, block] : arena->blocks_) {
    if (!block.is_copied_on_fork) continue;
    void* const data = block.mapping.data();
    const std::size_t bytes = block.mapping.size();
    if (mmap(data, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE,
             arena->fd(), static_cast<off_t>(block.offset)) == MAP_FAILED)
      mprotect(data, bytes, PROT_READ);
  }
}

std::optional<std::uint64_t> SharedArena::offset_of(const void* data, std::size_t bytes) const {
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const std::lock_guard lock(mutex_);
  const auto after = blocks_.upper_bound(address);
  if (after == blocks_.begin()) return std::nullopt;
  const auto& [start, block] = *std::prev(after);
  if (address + bytes > start + block.mapping.size()) return std::nullopt;
  return block.offset + (address - start);
}

std::uint64_t SharedArena::find_room(std::uint64_t bytes) const {
  const auto found = std::ranges::find_if(free_, [&](const auto& range) {
    return range.second >= bytes || range.first + range.second == file_bytes_;
  });
  return found == free_.end() ? file_bytes_ : found->first;
}

void SharedArena::take_range(std::uint64_t offset, std::uint64_t bytes) {
  if (offset + bytes > file_bytes_) {
    // Peers map the file afresh when it grows, so it doubles while that costs them little.
    constexpr std::uint64_t most_to_spare = 64 << 20;
    const std::uint64_t grown =
        std::max(offset + bytes, file_bytes_ + std::min(file_bytes_, most_to_spare));
    grow_file(fd(), grown);
    reinterpret_cast<ArenaHeader*>(header_.data())->bytes = grown;
    const std::uint64_t end = std::exchange(file_bytes_, grown);
    return_range(end, grown - end);
  }
  auto range = free_.extract(offset);
  if (range.mapped() == bytes) return;
  range.key() += bytes;
  range.mapped() -= bytes;
  free_.insert(std::move(range));
}

void SharedArena::return_range(std::uint64_t offset, std::uint64_t bytes) {
  if (const auto next = free_.extract(offset + bytes)) bytes += next.mapped();
  const auto after = free_.upper_bound(offset);
  if (after != free_.begin()) {
    auto& [start, length] = *std::prev(after);
    if (start + length == offset) {
      length += bytes;
      return;
    }
  }
  free_[offset] = bytes;
}

void* allocate(std::size_t bytes) {
  std::uint64_t none = 0;
  first_to_allocate.compare_exchange_strong(none, process_token());
  return SharedArena::of_this_process()->allocate(bytes);
}

void copy_on_fork(void* memory) { SharedArena::of_this_process()->copy_on_fork(memory); }

bool deallocate(void* memory) {
  const std::shared_ptr<SharedArena> arena = SharedArena::existing();
  if (arena && arena->deallocate(memory)) return true;
  // In a forked child it may be the parent's, which the parent still needs.
  const std::uint64_t first = first_to_allocate.load();
  return first != 0 && first != process_token();
}

}  // namespace allfold::cpu
