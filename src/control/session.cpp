#include "control/session.hpp"

#include <unistd.h>

#include <algorithm>
#include <thread>

#include "base/process.hpp"
#include "control/diagnosis.hpp"

namespace allfold::control {
namespace {

/// A rank that has done its part may end abruptly while others finish the same call. Its death
/// fails a wait for somebody else only once that has lasted this long.
constexpr std::chrono::milliseconds time_to_finish{400};

}  // namespace

Session::Session(Rendezvous& rendezvous, Device device, Seconds timeout)
    : size_(rendezvous.size()),
      rank_(rendezvous.rank()),
      timeout_(timeout),
      processes_(rendezvous.processes()),
      memory_(rendezvous.share_memory(board_file_name, Board::bytes(size_))),
      board_(memory_->data(), size_),
      // After this step no thread of this process has a second descriptor of the board to close.
      job_(rendezvous.all_gather(random_word()).front()) {
  take_seat(device);
  rendezvous.barrier();
  if (rank_ == 0) publish();
}

Session::Session(int size, int rank, std::uint64_t job, Device device, Seconds timeout)
    : size_(size),
      rank_(rank),
      timeout_(timeout),
      memory_(SharedMemory::attach(make_memory_file(board_file_name, Board::bytes(size)),
                                   Board::bytes(size))),
      board_(memory_->data(), size),
      job_(job),
      is_replica_(true) {
  board_.header().keeper = rank + 1;
  take_seat(device);
  publish();
}

void Session::take_seat(Device device) {
  own().pid = getpid();
  own().device = device.index();
  life_sign_.show(memory_->fd(), rank_, own().left);
}

void Session::publish() const {
  board_.header().job = job_;
  board_.header().size = size_;
  board_.header().layout.store(BoardHeader::current_layout);
}

std::optional<Error> Session::failure() const { return board_.failure(); }

void Session::fail(const Error& error) noexcept {
  try {
    if (error.kind() == ErrorKind::aborted && !failed()) report_deaths();
  } catch (const std::exception&) {
    // `error` needs no memory.
  }
  report(error);
}

void Session::report_deaths() {
  const std::vector<int> dead = peers_that_are(Presence::dead);
  if (!dead.empty()) report(death_error(board_, dead, latest_call()));
}

void Session::report(const Error& error) noexcept {
  FailureReport& report = own().report;
  if (failed()) return;
  if (report.claimed.exchange(1) == 0) {
    report.store(error);
    board_.header().failure.offer(rank_);
  }
  // Another thread of this rank may be writing the report.
  while (!failed()) std::this_thread::yield();
}

void Session::fail_mismatch(std::uint64_t call, int rank_a, const Signature& a, int rank_b,
                            const Signature& b) {
  fail(mismatch_error(call, rank_a, a, rank_b, b));
}

void Session::inspect(const Wait& wait) {
  if (failed()) return;
  PostedWait posted{{wait.call, 0, wait.signature},
                    to_nanoseconds(wait.since),
                    to_nanoseconds(Clock::now()),
                    std::nullopt,
                    {}};
  // One reading of the clock and the limit decides both whether the call fails and whom it names.
  std::unique_lock lock(wait_mutex_);
  const Seconds waited = wait_clock_.waited(wait.since, Clock::now());
  const Seconds limit = timeout();
  lock.unlock();

  const auto& awaits = waited >= limit && wait.is_late ? wait.is_late : wait.awaits;
  for (int rank = 0; rank < size_; ++rank) {
    if (awaits(rank)) posted.awaited.push_back(rank);
  }
  if (wait.standstill) posted.standstill = wait.standstill();
  lock.lock();
  own().wait.store(posted);
  lock.unlock();
  if (const auto error = diagnose(wait, posted, waited, limit)) fail(*error);
}

std::optional<Error> Session::diagnose(const Wait& wait, const PostedWait& posted, Seconds waited,
                                       Seconds limit) const {
  if (auto mismatch = find_mismatch(board_, rank_, wait.call)) return mismatch;

  // A rank may have done its part just before it went, so `awaits` is asked afresh.
  const std::vector<int> dead = peers_that_are(Presence::dead);
  if (!dead.empty() && (waited >= time_to_finish || std::ranges::any_of(dead, wait.awaits))) {
    return death_error(board_, dead, posted.call);
  }
  std::vector<int> gone;
  for (const int rank : posted.awaited) {
    if (board_.slot(rank).left.load() != 0 && wait.awaits(rank)) gone.push_back(rank);
  }
  if (!gone.empty()) {
    return dead.empty() ? departure_error(board_, gone, posted.call)
                        : death_error(board_, dead, posted.call);
  }
  if (auto deadlock = find_deadlock(board_, rank_, posted.seen)) return deadlock;
  if (waited >= limit && !posted.awaited.empty()) return timeout_error(board_, posted, limit);
  return std::nullopt;
}

void Session::end_wait() {
  const std::lock_guard lock(wait_mutex_);
  own().wait.clear();
}

void Session::look_for_deaths() {
  const std::int64_t now = coarse_nanoseconds();
  if (now < next_look_.load(std::memory_order_relaxed)) return;
  next_look_.store(now + std::chrono::nanoseconds{inspection_period}.count(),
                   std::memory_order_relaxed);
  report_deaths();
}

void Session::fail_departure(int rank) {
  report_deaths();
  fail(departure_error(board_, {rank}, latest_call()));
  throw_if_failed();
}

PostedCall Session::latest_call() const {
  const std::vector<PostedCall> calls = own().history.calls();
  return calls.empty() ? PostedCall{} : calls.back();
}

Presence Session::presence(int rank) const {
  if (is_replica_) return static_cast<Presence>(board_.slot(rank).left.load());
  // A rank that leaves says so before its lock goes.
  const bool alive = same_process(rank) || find_life_sign(memory_->fd(), rank);
  if (board_.slot(rank).left.load() != 0) return Presence::left;
  return alive ? Presence::present : Presence::dead;
}

std::vector<int> Session::peers_that_are(Presence wanted) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < size_; ++rank) {
    if (presence(rank) == wanted) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace allfold::control
