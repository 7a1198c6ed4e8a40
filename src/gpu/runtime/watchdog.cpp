#include "gpu/runtime/watchdog.hpp"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <utility>

#include "core/failure.hpp"
#include "gpu/runtime/mismatch.hpp"
#include "util/process.hpp"
#include "util/text.hpp"

namespace allfold::gpu {
namespace {

using namespace std::chrono_literals;
using protocol::StallReport;

/// How long after the timeout a kernel gives up without being told to.
constexpr Seconds kernel_grace{10};
/// A running kernel's data follows its header at once.
constexpr std::chrono::nanoseconds time_for_data = 300ms;

std::uint64_t read(std::uint64_t& word) { return std::atomic_ref{word}.load(); }
void write(std::uint64_t& word, std::uint64_t value) { std::atomic_ref{word}.store(value); }
Signature read(Signature& signature) { return {read(signature.word), read(signature.count)}; }

Signature signature_of(StallReport& stall) {
  return protocol::Serial{static_cast<std::uint32_t>(read(stall.serial))}.toggled(
      read(stall.signature));
}

/// A send travels with its peer's number in the team, and errors show that in the communicator.
Signature as_called(const health::Team& team, const Signature& sent) {
  if (sent.kind() != CallKind::send || std::cmp_greater_equal(sent.detail(), team.size()))
    return sent;
  return Signature::make(sent.kind(), sent.type(), sent.op(),
                         team.in_communicator(static_cast<int>(sent.detail())), sent.count);
}

/// A kernel that has lost its time slice still shows a wait that the peer has since met.
/// Only one that keeps renewing it has looked again.
bool is_renewed(StallReport& stall) {
  std::uint64_t seen = read(stall.waited_nanoseconds);
  int renewals = 0;
  for (int attempt = 0; attempt < 100 && seen != 0 && renewals < 2; ++attempt) {
    std::this_thread::sleep_for(1ms);
    const std::uint64_t before = std::exchange(seen, read(stall.waited_nanoseconds));
    renewals += seen != before ? 1 : 0;
  }
  return seen != 0 && renewals == 2;
}

void report_mismatch(const health::Team& team, int peer, StallReport& stall) {
  const protocol::Serial serial{static_cast<std::uint32_t>(read(stall.serial))};
  // A send carries its receiver's number on the host, in bits that no serial number reaches.
  Signature theirs = read(stall.theirs);
  const auto receiver = static_cast<std::uint16_t>(theirs.detail());
  if (theirs.kind() == CallKind::send && receiver < team.size())
    theirs.word ^= Signature::make({}, {}, {}, receiver ^ team.in_communicator(receiver), 0).word;
  team.monitor().fail(mismatch_between(read(stall.call), team.monitor().rank(),
                                       as_called(team, signature_of(stall)), serial,
                                       team.in_communicator(peer), theirs));
}

}  // namespace

StreamHold::Calling::Calling(StreamHold& hold) : hold_(hold.is_on_ ? &hold : nullptr) {
  if (hold_ != nullptr) hold_->is_calling_ = true;
}

StreamHold::Calling::~Calling() {
  if (hold_ != nullptr) hold_->is_calling_ = false;
}

void StreamHold::Calling::finish() {
  StreamHold* const hold = std::exchange(hold_, nullptr);
  if (hold == nullptr) return;
  hold->is_calling_ = false;
  hold->team_.throw_if_failed();
}

void StreamHold::set(HoldWatcher watcher) {
  const std::lock_guard lock(mutex_);
  is_on_ = watcher != nullptr;
  watcher_.swap(watcher);
  held_since_.reset();
  std::atomic_ref{mailbox_.holding}.store(0);
  std::atomic_ref{mailbox_.hold}.store(is_on_ ? 1 : 0);
}

void StreamHold::watch() {
  if (!team_.failed() || std::atomic_ref{mailbox_.holding}.load() == 0) return;
  std::unique_lock lock(mutex_);
  if (!watcher_) return;
  if (!held_since_) held_since_ = Clock::now();
  const Hold hold{*team_.monitor().failure(), Clock::now() - *held_since_, grace_};
  const HoldWatcher watcher = watcher_;
  lock.unlock();
  if (is_calling_ || !watcher(hold)) set(nullptr);
}

Watchdog::Watchdog(const health::Team& team, protocol::Mailbox* mailboxes,
                   std::uint32_t first_epoch, Seconds failure_grace, std::function<void()> tick)
    : team_(team),
      mailboxes_(mailboxes),
      hold_(team, own(), failure_grace),
      tick_(std::move(tick)) {
  write_limit();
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

void Watchdog::write_limit() {
  const auto limit = deadline_after(team_.monitor().timeout() + kernel_grace) - Clock::now();
  write(own().limit_nanoseconds, std::chrono::nanoseconds{limit}.count());
}

void Watchdog::run() {
  std::unique_lock lock(mutex_);
  while (!wake_.wait_for(lock, inspection_period, [this] { return ending_; })) {
    write_limit();
    try {
      tick_();
      team_.failed() ? hold_.watch() : inspect();
    } catch (...) {
      team_.monitor().fail(as_seen_by_peers(std::current_exception(), team_.monitor().rank()));
    }
    collect_reports();
    if (RemoteHosts* remote = remote_.load(); remote != nullptr && team_.failed())
      remote->notice_failure();
  }
}

void Watchdog::collect_reports() noexcept {
  try {
    if (!team_.failed()) record_reports();
  } catch (...) {
    team_.monitor().fail(as_seen_by_peers(std::current_exception(), team_.monitor().rank()));
  }
  if (!team_.failed()) return;
  write(own().stop, 1);
  // Again and again, since a kernel that has not yet seen the failure may close it.
  write(own().gate, 1);
}

void Watchdog::record_reports() {
  const int rank = team_.monitor().rank();
  for (auto& stalls : own().stalls) {
    for (int peer = 0; peer < team_.size(); ++peer) {
      if (read(stalls[peer].disagrees) != 0) report_mismatch(team_, peer, stalls[peer]);
    }
  }
  if (const std::uint64_t call = read(own().expired_call)) {
    team_.monitor().fail(
        TimeoutError(concat("call ", call, ": a kernel of rank ", rank, " waited past the ",
                            "timeout while its process was stopped"),
                     {rank}, call));
  }
  if (const std::uint64_t call = read(own().overlapping_call)) {
    team_.monitor().fail(
        UsageError(concat("call ", call, ": rank ", rank, " ran it while another call on ",
                          "the communicator was running; order each graph launch after ",
                          "the calls before it, or leave ALLFOLD_GPU_GRAPH_ORDER unset"),
                   {rank}, call));
  }
}

void Watchdog::inspect() {
  std::optional<health::Wait> wait = wait_at_gate();
  if (!wait) wait = longest_stall();
  if (wait) wait->awaits = [this](int rank) { return awaits(rank); };
  if (RemoteHosts* remote = remote_.load())
    return remote->inspect(wait ? std::optional{team_.in_communicator(*wait)} : std::nullopt);
  if (wait) {
    team_.inspect(*wait);
  } else if (showing_) {
    team_.monitor().end_wait();
  }
  showing_ = wait.has_value();
}

std::optional<health::Wait> Watchdog::longest_stall() {
  std::optional<health::Wait> wait;
  std::uint64_t longest = 0;
  for (auto& stalls : own().stalls) {
    for (int peer = 0; peer < team_.size(); ++peer) {
      const std::uint64_t waited = read(stalls[peer].waited_nanoseconds);
      if (waited <= longest) continue;
      longest = waited;
      wait = {read(stalls[peer].call), as_called(team_, signature_of(stalls[peer])),
              Clock::now() - std::chrono::nanoseconds(waited), nullptr};
    }
  }
  return wait;
}

std::optional<health::Wait> Watchdog::wait_at_gate() {
  if (read(own().gate) != 0) return std::nullopt;
  const std::uint64_t hop = read(own().arrived);
  if (std::exchange(parked_at_, hop) != hop) {
    parked_since_ = Clock::now();
    return std::nullopt;
  }
  return health::Wait{read(own().parked.call), signature_of(own().parked), parked_since_, nullptr};
}

/// Whether every header of a hop has come, and some peer's data has not. A thread that waits for
/// nobody in particular names its own rank.
bool Watchdog::lacks_only_data() const {
  auto& stalls = own().stalls[protocol::Mailbox::activity(CallKind::all_reduce)];
  for (int peer = 0; peer < team_.size(); ++peer) {
    if (peer != team_.rank() && read(stalls[peer].waited_nanoseconds) != 0) return false;
  }
  StallReport& stall = stalls[team_.rank()];
  return std::chrono::nanoseconds(read(stall.waited_nanoseconds)) > time_for_data &&
         is_renewed(stall);
}

bool Watchdog::awaits(int rank) const {
  if (rank == team_.rank()) return false;
  const std::uint64_t own_hop = read(own().arrived);
  if (static_cast<std::int32_t>(own_hop - read(mailboxes_[rank].arrived)) > 0) return true;
  const bool present = !team_.is_lost(rank);
  for (auto& stalls : own().stalls) {
    if (present ? read(stalls[rank].waited_nanoseconds) != 0 : is_renewed(stalls[rank]))
      return true;
  }
  // Only a kernel that was killed stops between the two.
  return !present && lacks_only_data();
}

}  // namespace allfold::gpu
