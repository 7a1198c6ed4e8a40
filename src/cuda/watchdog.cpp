#include "cuda/watchdog.hpp"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <utility>

#include "base/failure.hpp"
#include "base/process.hpp"
#include "base/text.hpp"

namespace allfold::cuda {
namespace {

using namespace std::chrono_literals;
using protocol::Stall;

/// How long after the timeout a kernel gives up without being told to.
constexpr Seconds kernel_grace{10};

std::uint64_t read(std::uint64_t& word) { return std::atomic_ref{word}.load(); }
void write(std::uint64_t& word, std::uint64_t value) { std::atomic_ref{word}.store(value); }
Signature read(Signature& signature) { return {read(signature.word), read(signature.count)}; }

/// A kernel that has lost its turn on the GPU still shows a wait that the peer has since met.
/// Only one that keeps renewing it has looked again.
bool is_renewed(Stall& stall) {
  std::uint64_t seen = read(stall.waited_nanoseconds);
  int renewals = 0;
  for (int attempt = 0; attempt < 100 && seen != 0 && renewals < 2; ++attempt) {
    std::this_thread::sleep_for(1ms);
    const std::uint64_t before = std::exchange(seen, read(stall.waited_nanoseconds));
    renewals += seen != before ? 1 : 0;
  }
  return seen != 0 && renewals == 2;
}

void report_mismatch(control::Session& session, int peer, Stall& stall) {
  const std::uint64_t call = read(stall.call);
  const Signature ours = read(stall.signature);
  const Signature theirs = read(stall.theirs);
  const int rank = session.rank();
  if (ours.word != theirs.word || ours.kind() != CallKind::all_to_all_uneven) {
    return session.fail_mismatch(call, rank, ours, peer, theirs);
  }
  session.fail(MismatchError(
      concat("call ", call, ": in all_to_all, rank ", peer, " has ", theirs.count, " × ",
             theirs.type(), " for rank ", rank, ", which expects ", ours.count, " × ", ours.type()),
      {std::min(rank, peer), std::max(rank, peer)}, call));
}

}  // namespace

Watchdog::Watchdog(control::Session& session, protocol::Mailbox* mailboxes,
                   std::uint32_t first_epoch)
    : session_(session), mailboxes_(mailboxes) {
  post_limit();
  write(own().arrived, first_epoch);
  write(own().gate, 1);
  thread_ = start_thread("allfold-gpu", [this] { run(); });
}

Watchdog::~Watchdog() {
  {
    const std::lock_guard lock(mutex_);
    ending_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

std::uint64_t Watchdog::declined_call() const { return read(own().declined_call); }

void Watchdog::post_limit() {
  const auto limit = deadline_after(session_.timeout() + kernel_grace) - Clock::now();
  write(own().limit_nanoseconds, std::chrono::nanoseconds{limit}.count());
}

void Watchdog::run() {
  std::unique_lock lock(mutex_);
  while (!wake_.wait_for(lock, inspection_period, [this] { return ending_; })) {
    post_limit();
    try {
      if (!session_.failed()) inspect();
    } catch (...) {
      session_.fail(as_seen_by_peers(std::current_exception(), session_.rank()));
    }
    collect_reports();
  }
}

void Watchdog::collect_reports() noexcept {
  try {
    if (!session_.failed()) record_reports();
  } catch (...) {
    session_.fail(as_seen_by_peers(std::current_exception(), session_.rank()));
  }
  if (!session_.failed()) return;
  write(own().stop, 1);
  // Again and again, since a kernel that has not yet seen the failure may close it.
  write(own().gate, 1);
}

void Watchdog::record_reports() {
  const int rank = session_.rank();
  for (auto& stalls : own().stalls) {
    for (int peer = 0; peer < session_.size(); ++peer) {
      Stall& stall = stalls[peer];
      if (read(stall.disagrees) == 0) continue;
      report_mismatch(session_, peer, stall);
    }
  }
  if (const std::uint64_t call = read(own().expired_call)) {
    session_.fail(TimeoutError(concat("call ", call, ": a kernel of rank ", rank,
                                      " waited past the ", "timeout while its process was stopped"),
                               {rank}, call));
  }
  if (const std::uint64_t call = read(own().overlapping_call)) {
    session_.fail(
        UsageError(concat("call ", call, ": rank ", rank, " ran it while another call on ",
                          "the communicator was running; order each graph launch after ",
                          "the calls before it"),
                   {rank}, call));
  }
}

void Watchdog::inspect() {
  std::optional<control::Wait> wait = wait_at_gate();
  if (!wait) wait = longest_stall();
  if (wait) {
    wait->awaits = [this](int rank) { return awaits(rank); };
    session_.inspect(*wait);
  } else if (showing_) {
    session_.end_wait();
  }
  showing_ = wait.has_value();
}

std::optional<control::Wait> Watchdog::longest_stall() {
  std::optional<control::Wait> wait;
  std::uint64_t longest = 0;
  for (auto& stalls : own().stalls) {
    for (int peer = 0; peer < session_.size(); ++peer) {
      const std::uint64_t waited = read(stalls[peer].waited_nanoseconds);
      if (waited <= longest) continue;
      longest = waited;
      wait = {read(stalls[peer].call), read(stalls[peer].signature),
              Clock::now() - std::chrono::nanoseconds(waited), nullptr};
    }
  }
  return wait;
}

std::optional<control::Wait> Watchdog::wait_at_gate() {
  if (read(own().gate) != 0) return std::nullopt;
  const std::uint64_t hop = read(own().arrived);
  if (std::exchange(parked_at_, hop) != hop) {
    parked_since_ = Clock::now();
    return std::nullopt;
  }
  return control::Wait{read(own().parked.call), read(own().parked.signature), parked_since_,
                       nullptr};
}

bool Watchdog::is_behind(int rank) const {
  const std::uint64_t own_hop = read(own().arrived);
  return static_cast<std::int32_t>(own_hop - read(mailboxes_[rank].arrived)) > 0;
}

bool Watchdog::awaits(int rank) const {
  // A lane that waits for nobody in particular names its own rank.
  if (rank == session_.rank()) return false;
  if (is_behind(rank)) return true;
  const bool present = session_.presence(rank) == control::Presence::present;
  for (auto& stalls : own().stalls) {
    if (present ? read(stalls[rank].waited_nanoseconds) != 0 : is_renewed(stalls[rank]))
      return true;
  }
  return false;
}

}  // namespace allfold::cuda
