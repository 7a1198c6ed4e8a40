#include "gpu/memory/registration_table.hpp"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

namespace allfold::gpu {

struct RegistrationTable::TableEntry {
  std::atomic<EntryState> state;
  OpaqueHandle handle;
  /// By importer.
  std::atomic<std::uintptr_t> answers[most_ranks];
};

struct RegistrationTable::TablePage {
  /// Robust, so the kernel lets go of it for a process that ends.
  pthread_mutex_t liveness;
  std::atomic<std::uint32_t> notifications;
  /// How many entries have ever been used, so that the rest cost no memory.
  std::atomic<int> used;
  TableEntry entries[most_exports];
};

std::size_t RegistrationTable::bytes_for(int ranks) { return ranks * sizeof(TablePage); }

RegistrationTable::RegistrationTable(std::byte* memory, int rank, int ranks)
    : pages_(reinterpret_cast<TablePage*>(memory)), rank_(rank), ranks_(ranks) {}

void RegistrationTable::mark_alive() {
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  pthread_mutex_init(&pages_[rank_].liveness, &attributes);
  pthread_mutexattr_destroy(&attributes);
  pthread_mutex_lock(&pages_[rank_].liveness);
}

void RegistrationTable::mark_gone() { pthread_mutex_unlock(&pages_[rank_].liveness); }

/// A dead rank seems alive for the moment in which another rank holds its mutex to ask the same.
bool RegistrationTable::is_alive(int rank) const {
  pthread_mutex_t& liveness = pages_[rank].liveness;
  const int result = pthread_mutex_trylock(&liveness);
  if (result == EOWNERDEAD) pthread_mutex_consistent(&liveness);
  if (result == 0 || result == EOWNERDEAD) pthread_mutex_unlock(&liveness);
  return result == EBUSY;
}

void RegistrationTable::answer_for_dead_peers() {
  TablePage& page = pages_[rank_];
  for (int peer = 0; peer < ranks_; ++peer) {
    if (peer == rank_ || is_alive(peer)) continue;
    for (int index = 0; index < page.used; ++index) {
      TableEntry& entry = page.entries[index];
      entry.answers[peer] = entry.state == EntryState::ended ? 0 : refusal;
    }
  }
}

int RegistrationTable::first_free() const {
  int index = 0;
  while (index < pages_[rank_].used && !is_returned(index)) ++index;
  return index;
}

std::optional<int> RegistrationTable::post(const OpaqueHandle& handle) {
  TablePage& page = pages_[rank_];
  const int index = first_free();
  if (index == most_exports) return std::nullopt;
  page.entries[index].handle = handle;
  page.used = std::max<int>(page.used, index + 1);
  page.entries[index].state = EntryState::posted;
  for (int rank = 0; rank < ranks_; ++rank) notify(rank);
  return index;
}

std::uintptr_t RegistrationTable::answer(int index, int peer) const {
  return pages_[rank_].entries[index].answers[peer];
}

bool RegistrationTable::is_answered(int index) const {
  for (int peer = 0; peer < ranks_; ++peer) {
    if (peer != rank_ && answer(index, peer) == 0) return false;
  }
  return true;
}

void RegistrationTable::end(int index) {
  pages_[rank_].entries[index].state = EntryState::ended;
  for (int rank = 0; rank < ranks_; ++rank) notify(rank);
}

bool RegistrationTable::is_returned(int index) const {
  const TableEntry& entry = pages_[rank_].entries[index];
  return entry.state == EntryState::ended &&
         std::ranges::all_of(entry.answers, [](const auto& answer) { return answer == 0; });
}

template <class Visit>
void RegistrationTable::for_each_of_peers(const Visit& visit) const {
  for (int owner = 0; owner < ranks_; ++owner) {
    const int used = owner == rank_ ? 0 : std::min<int>(pages_[owner].used, most_exports);
    for (int index = 0; index < used; ++index) {
      TableEntry& entry = pages_[owner].entries[index];
      visit(owner, entry, entry.answers[rank_]);
    }
  }
}

void RegistrationTable::import_new(const std::function<std::uintptr_t(const OpaqueHandle&)>& map) {
  for_each_of_peers(
      [&](int /*owner*/, const TableEntry& entry, std::atomic<std::uintptr_t>& answer) {
        if (answer == 0 && entry.state == EntryState::posted) answer = map(entry.handle);
      });
}

bool RegistrationTable::unmap_ended(
    const std::function<bool(const OpaqueHandle&, std::uintptr_t)>& unmap, bool all) {
  bool none_is_left = true;
  for_each_of_peers([&](int owner, const TableEntry& entry, std::atomic<std::uintptr_t>& answer) {
    if (answer == 0 || (!all && entry.state != EntryState::ended)) return;
    if (answer != refusal && !unmap(entry.handle, answer)) {
      none_is_left = false;
      return;
    }
    const bool has_ended = entry.state == EntryState::ended;
    answer = has_ended ? 0 : refusal;
    if (has_ended) notify(owner);
  });
  return none_is_left;
}

std::uint32_t RegistrationTable::notifications() const { return pages_[rank_].notifications; }

void RegistrationTable::notify(int rank) const {
  ++pages_[rank].notifications;
  syscall(SYS_futex, &pages_[rank].notifications, FUTEX_WAKE, 1, nullptr, nullptr, 0);
}

void RegistrationTable::sleep(std::uint32_t seen,
                              std::optional<std::chrono::milliseconds> limit) const {
  const auto milliseconds = limit.value_or(std::chrono::milliseconds{}).count();
  const timespec time{milliseconds / 1000, milliseconds % 1000 * 1'000'000};
  syscall(SYS_futex, &pages_[rank_].notifications, FUTEX_WAIT, seen, limit ? &time : nullptr,
          nullptr, 0);
}

}  // namespace allfold::gpu
