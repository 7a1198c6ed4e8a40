#include "gpu/memory/ledger.hpp"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

namespace allfold::gpu {

struct Ledger::Entry {
  std::atomic<State> state;
  Ticket ticket;
  /// By borrower.
  std::atomic<std::uintptr_t> answers[most_ranks];
};

struct Ledger::Page {
  /// Robust, so the kernel lets go of it for a process that ends.
  pthread_mutex_t attendance;
  std::atomic<std::uint32_t> bell;
  /// How many entries have ever been used, so that the rest cost no memory.
  std::atomic<int> used;
  Entry entries[most_loans];
};

std::size_t Ledger::bytes_for(int ranks) { return ranks * sizeof(Page); }

Ledger::Ledger(std::byte* memory, int rank, int ranks)
    : pages_(reinterpret_cast<Page*>(memory)), rank_(rank), ranks_(ranks) {}

void Ledger::attend() {
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  pthread_mutex_init(&pages_[rank_].attendance, &attributes);
  pthread_mutexattr_destroy(&attributes);
  pthread_mutex_lock(&pages_[rank_].attendance);
}

void Ledger::leave() { pthread_mutex_unlock(&pages_[rank_].attendance); }

/// It may also say so while another rank is asking.
bool Ledger::attends(int rank) const {
  pthread_mutex_t& attendance = pages_[rank].attendance;
  const int result = pthread_mutex_trylock(&attendance);
  if (result == EOWNERDEAD) pthread_mutex_consistent(&attendance);
  if (result == 0 || result == EOWNERDEAD) pthread_mutex_unlock(&attendance);
  return result == EBUSY;
}

void Ledger::write_off_absent() {
  Page& page = pages_[rank_];
  for (int peer = 0; peer < ranks_; ++peer) {
    if (peer == rank_ || attends(peer)) continue;
    for (int loan = 0; loan < page.used; ++loan) {
      Entry& entry = page.entries[loan];
      entry.answers[peer] = entry.state == State::ended ? 0 : refusal;
    }
  }
}

int Ledger::first_free() const {
  int loan = 0;
  while (loan < pages_[rank_].used && !is_returned(loan)) ++loan;
  return loan;
}

std::optional<int> Ledger::post(const Ticket& ticket) {
  Page& page = pages_[rank_];
  const int loan = first_free();
  if (loan == most_loans) return std::nullopt;
  page.entries[loan].ticket = ticket;
  page.used = std::max<int>(page.used, loan + 1);
  page.entries[loan].state = State::posted;
  for (int rank = 0; rank < ranks_; ++rank) ring(rank);
  return loan;
}

std::uintptr_t Ledger::answer(int loan, int peer) const {
  return pages_[rank_].entries[loan].answers[peer];
}

bool Ledger::is_answered(int loan) const {
  for (int peer = 0; peer < ranks_; ++peer) {
    if (peer != rank_ && answer(loan, peer) == 0) return false;
  }
  return true;
}

void Ledger::end(int loan) {
  pages_[rank_].entries[loan].state = State::ended;
  for (int rank = 0; rank < ranks_; ++rank) ring(rank);
}

bool Ledger::is_returned(int loan) const {
  const Entry& entry = pages_[rank_].entries[loan];
  return entry.state == State::ended &&
         std::ranges::all_of(entry.answers, [](const auto& answer) { return answer == 0; });
}

template <class Visit>
void Ledger::for_each_of_peers(const Visit& visit) const {
  for (int owner = 0; owner < ranks_; ++owner) {
    const int used = owner == rank_ ? 0 : std::min<int>(pages_[owner].used, most_loans);
    for (int loan = 0; loan < used; ++loan) {
      Entry& entry = pages_[owner].entries[loan];
      visit(owner, entry, entry.answers[rank_]);
    }
  }
}

void Ledger::borrow(const std::function<std::uintptr_t(const Ticket&)>& map) {
  for_each_of_peers([&](int /*owner*/, const Entry& entry, std::atomic<std::uintptr_t>& answer) {
    if (answer == 0 && entry.state == State::posted) answer = map(entry.ticket);
  });
}

bool Ledger::give_back(const std::function<bool(const Ticket&, std::uintptr_t)>& unmap, bool all) {
  bool none_is_left = true;
  for_each_of_peers([&](int owner, const Entry& entry, std::atomic<std::uintptr_t>& answer) {
    if (answer == 0 || (!all && entry.state != State::ended)) return;
    if (answer != refusal && !unmap(entry.ticket, answer)) {
      none_is_left = false;
      return;
    }
    const bool has_ended = entry.state == State::ended;
    answer = has_ended ? 0 : refusal;
    if (has_ended) ring(owner);
  });
  return none_is_left;
}

std::uint32_t Ledger::rings() const { return pages_[rank_].bell; }

void Ledger::ring(int rank) const {
  ++pages_[rank].bell;
  syscall(SYS_futex, &pages_[rank].bell, FUTEX_WAKE, 1, nullptr, nullptr, 0);
}

void Ledger::sleep(std::uint32_t heard, std::optional<std::chrono::milliseconds> limit) const {
  const auto milliseconds = limit.value_or(std::chrono::milliseconds{}).count();
  const timespec time{milliseconds / 1000, milliseconds % 1000 * 1'000'000};
  syscall(SYS_futex, &pages_[rank_].bell, FUTEX_WAIT, heard, limit ? &time : nullptr, nullptr, 0);
}

}  // namespace allfold::gpu
