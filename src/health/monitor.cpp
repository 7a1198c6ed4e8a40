#include "health/monitor.hpp"

#include <unistd.h>

#include <algorithm>
#include <thread>

#include "bootstrap/late_warning.hpp"
#include "core/failure.hpp"
#include "health/board_file.hpp"
#include "health/diagnosis.hpp"
#include "health/finite_check.hpp"
#include "health/naming.hpp"
#include "numeric/inspection.hpp"

namespace allfold::health {

Monitor::Monitor(bootstrap::Bootstrap& bootstrap, Device device, Seconds timeout)
    : size_(bootstrap.size()),
      rank_(bootstrap.rank()),
      timeout_(timeout),
      processes_(bootstrap.processes()),
      memory_(share_board_memory(bootstrap, Board::bytes(size_, false))),
      board_(memory_->data(), size_, false),
      id_(bootstrap.hash()) {
  register_rank(device);
  bootstrap.barrier();
  if (rank_ == 0) publish();
}

Monitor::Monitor(int size, int rank, std::uint64_t job, Device device, Seconds timeout)
    : size_(size),
      rank_(rank),
      timeout_(timeout),
      memory_(make_replica_memory(Board::bytes(size, true))),
      board_(memory_->data(), size, true),
      id_(job) {
  board_.header().owner = rank + 1;
  register_rank(device);
  publish();
}

void Monitor::note_failure() const noexcept try {
  if (tracer_ && failed()) static_cast<void>(failure());
} catch (const std::bad_alloc&) {
  // The trace does without it.
}

void Monitor::observe(std::shared_ptr<TraceFile> file, bool checks_finite) {
  if (file) tracer_ = std::make_unique<Tracer>(std::move(file), board_, rank_, id_);
  checks_finite_ = checks_finite;
}

bool Monitor::passes_finite_check(const Call& call) const {
  if (!checks_finite_ || !reduces_floats(call)) return true;
  const NonFiniteElement found = numeric::find_non_finite(runs_of_input(call, rank_, size_));
  post_scan(own().finite, own().finite.scans + 1, call.number, call.signature, found);
  return found.bits == 0;
}

void Monitor::set_name(std::string_view name) const {
  own().group_name.store(GroupName::of(name));
  if (tracer_) tracer_->note_identity();
}

Error Monitor::named(const Error& error) const { return with_names(board_, rank_, error); }

void Monitor::register_rank(Device device) {
  own().pid = getpid();
  own().device = device.index();
  liveness_lock_.take(*memory_, rank_, own().left);
}

void Monitor::publish() const {
  board_.header().job = id_;
  board_.header().size = size_;
  board_.header().layout.store(BoardHeader::current_layout);
}

std::optional<Error> Monitor::failure() const {
  std::optional<Error> error = failed_.load() ? board_.failure_of(rank_) : board_.failure();
  if (error) error = named(*error);
  if (error && tracer_) tracer_->note_failure(*error);
  return error;
}

void Monitor::fail(const Error& error) noexcept {
  if (failed()) return;
  try {
    // A death that ends a group's call on one communicator is named on the others that it hit.
    const auto* in_group = dynamic_cast<const GroupError*>(&error);
    if (in_group != nullptr && in_group->cause() == ErrorKind::peer_lost) {
      std::vector<int> dead = lost_ranks();
      std::erase_if(dead, [&](int rank) { return presence(rank) != Presence::dead; });
      if (!dead.empty()) return report(loss_error(dead, latest_call()));
    }
  } catch (const std::exception&) {
    // `error` needs no memory.
  }
  report(error);
}

void Monitor::report(const Error& error) noexcept {
  // One that every rank shares is read from the header, so that all tell of the same.
  if (board_.post_failure(rank_, error) && !fails_every_rank(error)) failed_.store(true);
  // Another thread of this rank may be writing the report.
  while (!failed()) std::this_thread::yield();
}

Seconds Monitor::report_delay() const {
  const Seconds limit = timeout();
  return bootstrap::is_unlimited(limit) && !has_warned_.load() ? warning_delay_ : limit;
}

// The time for which this process did not run is left out. Otherwise a job that was suspended as a
// whole would time out as it wakes.
Seconds Monitor::time_waited(Clock::time_point since) {
  constexpr std::chrono::seconds longest_usual_gap{1};
  const Clock::time_point now = Clock::now();
  if (since >= resumed_) paused_for_ = {};
  const Clock::duration gap = now - std::max(since, std::exchange(inspected_, now));
  if (gap > longest_usual_gap) {
    paused_for_ += gap - inspection_period;
    resumed_ = now;
  }
  return now - since - paused_for_;
}

void Monitor::inspect(const Wait& wait) {
  if (failed()) return;
  PostedWait posted{{wait.call, 0, wait.signature},
                    to_nanoseconds(wait.since),
                    to_nanoseconds(Clock::now()),
                    std::nullopt,
                    {}};
  // One reading of the clock and the limit decides both whether the call fails and whom it names.
  std::unique_lock lock(wait_mutex_);
  const Seconds waited = time_waited(wait.since);
  const Seconds limit = timeout();
  lock.unlock();

  if (waited < warning_delay_) has_warned_.store(false);
  const bool warns =
      bootstrap::is_unlimited(limit) && waited >= warning_delay_ && !has_warned_.load();
  const auto& awaits = (warns || waited >= limit) && wait.is_late ? wait.is_late : wait.awaits;
  for (int rank = 0; rank < size_; ++rank) {
    if (awaits(rank)) posted.awaited.push_back(rank);
  }
  if (wait.standstill) posted.standstill = wait.standstill();
  lock.lock();
  own().wait.store(posted);
  lock.unlock();
  if (const auto error = diagnose(wait, posted, waited, limit)) return fail(*error);
  if (warns && !posted.awaited.empty() && !has_warned_.exchange(true))
    warn_of_late_ranks(board_, rank_, posted, warning_delay_);
}

std::optional<Error> Monitor::diagnose(const Wait& wait, const PostedWait& posted, Seconds waited,
                                       Seconds limit) const {
  const Survey::Suspicions suspected = survey_.take_turn();
  const bool is_overdue = waited >= limit;
  if (suspected.mismatch || is_overdue) {
    if (auto mismatch = find_mismatch(board_, rank_, wait.call)) return mismatch;
  }
  if (own().finite.found.load().scan != 0) {
    constexpr Seconds time_to_scan{10};
    const bool is_patient = waited < std::min(time_to_scan, limit / 2);
    return non_finite_error(board_, [&](int rank) { return is_patient && !is_lost(rank); });
  }

  // A rank may have done its part just before it went, so this is asked once it is known to be
  // lost.
  std::vector<int> needed = is_overdue ? lost_ranks() : known_lost_ranks();
  std::erase_if(needed, [&](int rank) {
    return !(wait.needs ? wait.needs(rank) || (is_overdue && wait.awaits(rank))
                        : wait.awaits(rank));
  });
  if (!needed.empty()) return loss_error(needed, posted.call);
  if (suspected.deadlock) {
    if (auto deadlock = find_deadlock(board_, rank_, posted.seen)) return deadlock;
  }
  if (is_overdue && !posted.awaited.empty()) return timeout_error(board_, posted, limit);
  return std::nullopt;
}

void Monitor::end_wait() {
  const std::lock_guard lock(wait_mutex_);
  own().wait.clear();
  has_warned_.store(false);
}

std::vector<int> Monitor::lost_ranks() const {
  if (!is_replica()) survey_.find_ended_ranks();
  return known_lost_ranks();
}

std::vector<int> Monitor::known_lost_ranks() const {
  std::vector<int> ranks;
  if (is_replica()) {
    for (int rank = 0; rank < size_; ++rank) {
      if (is_lost(rank)) ranks.push_back(rank);
    }
  } else {
    std::ranges::set_union(board_.header().failed.list(size_), board_.header().ended.list(size_),
                           std::back_inserter(ranks));
  }
  std::erase(ranks, rank_);
  return ranks;
}

Error Monitor::loss_error(const std::vector<int>& ranks, const PostedCall& call) const {
  std::vector<int> dead;
  std::vector<int> left;
  std::vector<int> failed;
  bool is_cut = false;
  for (const int rank : ranks) {
    // A rank fails before it ends, so its failure is read afterwards.
    const Presence state = board_.has_failed(rank) ? Presence::present : presence(rank);
    if (board_.has_failed(rank)) {
      failed.push_back(rank);
    } else if (state == Presence::present) {
      is_cut = true;
    } else {
      (state == Presence::left ? left : dead).push_back(rank);
    }
  }
  if (!dead.empty()) return death_error(board_, dead, call);

  std::optional<Error> cause;
  if (!failed.empty()) {
    const auto found = std::ranges::find_if(failed, [&](int rank) {
      return board_.slot(rank).report.kind == static_cast<std::uint32_t>(ErrorKind::peer_lost);
    });
    const int witness = found != failed.end() ? *found : failed.front();
    cause = board_.slot(witness).report.load(size_);
    // That rank could not reach this one, which is here all the same.
    if (cause->kind() == ErrorKind::peer_lost && std::ranges::count(cause->ranks(), rank_) > 0) {
      is_cut |= cuts_.count() > 0;
      cause = PeerLostError(cause->what(), {witness});
    }
  }
  if (is_cut) return cuts_.error(rank_, call);
  return cause ? inherited_error(*cause, call) : departure_error(board_, left, call);
}

void Monitor::fail_for(const std::vector<int>& ranks, const Call& call) {
  if (!failed()) fail(loss_error(ranks, {call.number, 0, call.signature}));
  failure()->raise();
}

void Monitor::check_receiver(int peer, const Call& send) {
  if (!is_replica() && !any_failed() && board_.slot(peer).left.load() == 0) {
    const std::int64_t now = coarse_nanoseconds();
    if (now < next_look_[peer].load(std::memory_order_relaxed)) return;
    next_look_[peer].store(now + std::chrono::nanoseconds{board_.inspection_period()}.count(),
                           std::memory_order_relaxed);
  }
  if (is_lost(peer)) fail_for({peer}, send);
}

void Monitor::vote(const std::function<void(Vote&)>& change) {
  const std::lock_guard lock(vote_mutex_);
  Vote vote = own().vote.load();
  change(vote);
  vote.rank = rank_;
  ++vote.version;
  own().vote.store(vote);
}

PostedCall Monitor::latest_call() const {
  const std::vector<PostedCall> calls = own().history.calls();
  return calls.empty() ? PostedCall{} : calls.back();
}

Presence Monitor::presence(int rank) const {
  if (is_replica()) return static_cast<Presence>(board_.slot(rank).left.load());
  return survey_.presence(rank);
}

}  // namespace allfold::health
