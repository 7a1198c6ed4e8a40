#include "control/ledger.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

namespace allfold::control {

struct Ledger::Entry {
  std::atomic<State> state;
  Ticket ticket;
  /// By borrower.
  std::atomic<std::uintptr_t> answers[most_ranks];
};

struct Ledger::Page {
  std::atomic<std::uint32_t> bell;
  /// How many entries have ever been used, so that the rest cost no memory.
  std::atomic<int> used;
  Entry entries[most_loans];
};

std::size_t Ledger::bytes_for(int ranks) { return ranks * sizeof(Page); }

Ledger::Ledger(std::byte* memory, int rank, int ranks)
    : pages_(reinterpret_cast<Page*>(memory)), rank_(rank), ranks_(ranks) {}

std::optional<int> Ledger::post(const Ticket& ticket) {
  Page& page = pages_[rank_];
  int loan = 0;
  while (loan < page.used && !is_returned(loan)) ++loan;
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

void Ledger::end(int loan) { pages_[rank_].entries[loan].state = State::ended; }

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
      visit(entry, entry.answers[rank_]);
    }
  }
}

void Ledger::borrow(const std::function<std::uintptr_t(const Ticket&)>& map) {
  for_each_of_peers([&](const Entry& entry, std::atomic<std::uintptr_t>& answer) {
    if (answer == 0 && entry.state == State::posted) answer = map(entry.ticket);
  });
}

bool Ledger::has_ended_loans() const {
  bool found = false;
  for_each_of_peers([&](const Entry& entry, const std::atomic<std::uintptr_t>& answer) {
    found |= answer != 0 && entry.state == State::ended;
  });
  return found;
}

void Ledger::give_back(const std::function<void(const Ticket&, std::uintptr_t)>& unmap, bool all) {
  for_each_of_peers([&](const Entry& entry, std::atomic<std::uintptr_t>& answer) {
    if (answer == 0 || (!all && entry.state != State::ended)) return;
    if (answer != refusal) unmap(entry.ticket, answer);
    answer = entry.state == State::ended ? 0 : refusal;
  });
}

std::uint32_t Ledger::rings() const { return pages_[rank_].bell; }

void Ledger::ring(int rank) const {
  ++pages_[rank].bell;
  syscall(SYS_futex, &pages_[rank].bell, FUTEX_WAKE, 1, nullptr, nullptr, 0);
}

void Ledger::sleep(std::uint32_t heard) const {
  syscall(SYS_futex, &pages_[rank_].bell, FUTEX_WAIT, heard, nullptr, nullptr, 0);
}

}  // namespace allfold::control
