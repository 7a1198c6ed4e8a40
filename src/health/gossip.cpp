// The links of gossip. gossip_updates.cpp has what is sent on them.
#include "health/gossip.hpp"

#include <algorithm>

#include "bootstrap/devices.hpp"
#include "core/failure.hpp"
#include "health/diagnosis.hpp"
#include "health/shrink.hpp"
#include "util/process.hpp"

namespace allfold::health {
namespace {

/// In place of a request's nonce: a report on a rank that is gone is for everyone.
constexpr std::uint64_t final_report = 2;

/// The limit of silence once something has gone wrong, so that each step does not take a heartbeat.
constexpr Seconds short_silence{3};
/// How long a leaving rank waits for its neighbours to read that. Their next message would
/// otherwise reset the connection, along with what a slow link has yet to carry.
constexpr Seconds time_for_goodbye{0.2};

/// Stands in for a rank that has carried on without ranks that may be alive. If they come back,
/// they must not take its absence for a death, and count a majority of their own.
class Tombstone final : public GossipClient {
 public:
  Tombstone(const GossipClient& of, std::vector<GossipMessage> updates)
      : GossipClient(of.id, of.own_rank, of.silence), updates_(std::move(updates)) {}

  bool step(GossipLock& /*lock*/) noexcept override try {
    for (; !admitted.empty(); links_.splice(links_.end(), admitted, admitted.begin())) {
      for (const GossipMessage& update : updates_) admitted.front().send(update);
    }
    for (GossipLink& link : links_) {
      while (link.receive()) {
      }
    }
    links_.remove_if([](const GossipLink& each) { return each.is_drained(); });
    return false;
  } catch (const std::exception&) {
    return true;
  }

 private:
  std::vector<GossipMessage> updates_;
  std::list<GossipLink> links_;
};

UniqueId client_id(const UniqueId& id, int rank) {
  return bootstrap::derive_id(id, concat("gossip ", rank));
}

}  // namespace

Gossip::Gossip(Monitor& monitor, const UniqueId& id, const Settings& settings)
    : GossipClient(client_id(id, monitor.rank()), monitor.rank(), settings.heartbeat),
      monitor_(monitor),
      communicator_id_(id),
      loopback_only_(bootstrap::is_loopback_only(settings)) {}

// It delegates, so that the destructor cleans up if a step here throws.
Gossip::Gossip(Monitor& monitor, bootstrap::Bootstrap& bootstrap, const Settings& settings)
    : Gossip(monitor, bootstrap.id(), settings) {
  const std::uint16_t port = thread_.hold(loopback_only_);
  GossipLock lock = thread_.lock();
  left_ = false;
  thread_.add(*this);
  lock.unlock();
  const bootstrap::Address address = bootstrap::choose_address(bootstrap, port, settings);
  const RankSlot& own = monitor.board().slot(monitor.rank());
  peers_ =
      bootstrap.all_gather(PeerEntry{address, bootstrap.hosts()[monitor.rank()], own.pid,
                                     own.device, port, GossipThread::listener(loopback_only_)});
}

void Gossip::start(GossipHooks hooks) {
  const int size = monitor_.size();
  std::map<std::uint64_t, int> hosts;
  std::vector<int> host_of;
  std::vector<std::string> addresses;
  for (int rank = 0; rank < size; ++rank) {
    const PeerEntry& entry = peers_[rank];
    const auto [host, is_new] = hosts.try_emplace(entry.host, hosts.size());
    host_of.push_back(host->second);
    if (is_new) addresses.push_back(bootstrap::format_address(entry.address));
    if (rank == monitor_.rank()) continue;
    monitor_.board().slot(rank).pid = entry.pid;
    monitor_.board().slot(rank).device = entry.device;
  }
  monitor_.links().set_hosts(host_of);
  monitor_.cuts().set_hosts(std::move(host_of), std::move(addresses));
  const GossipLock lock = thread_.lock();
  hooks_ = std::move(hooks);
  thread_.set_tick(hooks_.process_tick);
  for (int distance = 1; distance < size; distance *= 2)
    connect_to((monitor_.rank() + distance) % size);
  schedule();
  thread_.wake();
}

bool Gossip::linked() const {
  const GossipLock lock = thread_.lock();
  if (unreachable_) unreachable_->raise();
  return connecting_.empty();
}

void Gossip::leave() {
  GossipLock lock = thread_.lock();
  if (std::exchange(left_, true)) return;
  thread_.remove(*this, lock);
  bool has_tombstone = false;
  try {
    if (needs_tombstone()) {
      const Vote vote = monitor_.board().slot(monitor_.rank()).vote.load();
      const RankEnded ended{monitor_.rank(), static_cast<std::uint32_t>(Presence::left)};
      const GossipClient& self = *this;
      thread_.keep(std::make_unique<Tombstone>(self, std::vector<GossipMessage>{vote, ended}));
      has_tombstone = true;
    }
    if (hooks_.finished) {
      lock.unlock();
      const FinishedCounts finished = hooks_.finished();
      lock.lock();
      say_goodbye(finished, lock);
    }
  } catch (const std::exception&) {
    // The others will take this rank for dead.
  }
  if (!lock) lock.lock();
  admitted.clear();
  connecting_.clear();
  links_.clear();
  thread_.wake();
  lock.unlock();
  if (!has_tombstone) thread_.release(loopback_only_);
}

bool Gossip::needs_tombstone() const {
  const Vote vote = monitor_.board().slot(monitor_.rank()).vote.load();
  // With no successors this was only an attempt at `shrink`, whose ranks have all moved on.
  bool is_needed = false;
  for (int rank = 0; rank < std::ssize(peers_) && vote.superseded != 0; ++rank) {
    is_needed |= vote.successors.any() ? !vote.successors[rank] && is_present(rank) &&
                                             !shares_host(rank, monitor_.rank())
                                       : monitor_.cuts().count() > 0;
  }
  return is_needed;
}

void Gossip::say_goodbye(const FinishedCounts& finished, GossipLock& lock) {
  advance();
  if (must_tell_failure()) tell_failure(finished);
  spread_briefly(report_on(monitor_.rank(), final_report));
  log_.add(finished);
  announce(RankEnded{monitor_.rank(), static_cast<std::uint32_t>(Presence::left)});
  // A process that has stopped reading is waited for once, and not by each communicator in turn.
  const auto is_reading = [](const GossipLink& link) {
    return !link.is_up_to_date() && link.unread_for() < time_for_goodbye;
  };
  const Clock::time_point deadline = deadline_after(time_for_goodbye);
  while (std::ranges::any_of(links_, is_reading) && Clock::now() < deadline) thread_.wait(lock);
}

void Gossip::wake() noexcept {
  const GossipLock lock = thread_.lock();
  if (left_) return;
  schedule();
  thread_.wake();
}

void Gossip::announce_vote() {
  const GossipLock lock = thread_.lock();
  if (left_) return;
  tell_vote();
  schedule();
  if (!std::exchange(keeps_ring_, true)) thread_.wake();
}

void Gossip::announce_split() {
  const GossipLock lock = thread_.lock();
  const SplitBallot& ballot = monitor_.board().slot(monitor_.rank()).split;
  const std::uint64_t round = ballot.round.load();
  announce(SplitChoice{monitor_.rank(), round, ballot.color_and_key[round % 2].load()});
}

void Gossip::probe(const std::vector<int>& ranks) {
  const GossipLock lock = thread_.lock();
  if (left_) return;
  for (const int rank : ranks) connect_unless_linked(rank);
  schedule();
}

bool Gossip::is_stalled() {
  const GossipLock lock = thread_.lock();
  return std::ranges::any_of(links_, &GossipLink::is_stalled) ||
         std::ranges::any_of(connecting_, &GossipLink::is_stalled);
}

bool Gossip::step(GossipLock& lock) noexcept {
  if (left_ || !hooks_.tick) return false;
  bool is_busy = true;
  try {
    lock.unlock();
    is_busy = hooks_.tick();
    std::optional<FinishedCounts> finished;
    if (must_tell_failure()) finished = hooks_.finished();
    lock.lock();
    if (finished) tell_failure(*finished);
    advance();
    // `advance` may have found the failure.
    if (must_tell_failure()) schedule();
  } catch (...) {
    if (!lock) lock.lock();
    fail(std::current_exception());
  }
  return std::exchange(has_more_to_tell_, false) || is_busy || !connecting_.empty() ||
         must_tell_failure() || log_.has_unsent();
}

void Gossip::fail(const std::exception_ptr& thrown) noexcept {
  monitor_.fail(as_seen_by_peers(thrown, monitor_.rank()));
}

void Gossip::advance() {
  admitted.remove_if([&](const GossipLink& link) { return !is_peer(link.rank); });
  while (!admitted.empty()) add_link(admitted, admitted.begin());
  if (keeps_ring_ && !left_) close_ring();
  if (!left_) connect_to_awaited();
  advance_connectors();
  for (GossipLink& link : links_) receive_from(link);
  std::list<GossipLink> ended;
  for (auto link = links_.begin(); link != links_.end();) {
    const auto each = link++;
    if (each->is_drained()) ended.splice(ended.end(), links_, each);
  }
  for (const GossipLink& link : ended) lose(link);
  if (adverse_vote_) consider_consent(monitor_, *std::exchange(adverse_vote_, {}));
  tell_vote();
  tell_scan();
  tell_statistics();
  tell_neighbours();
  request_reports_if_due();
  send_updates_if_due();
}

GossipDestination Gossip::destination_of(int rank) const {
  const PeerEntry& peer = peers_[rank];
  const bool is_here = shares_host(rank, monitor_.rank());
  // Whatever becomes of the network, the ranks of one host reach each other.
  return {is_here ? bootstrap::loopback : peer.address, static_cast<std::uint16_t>(peer.port),
          peer.listener, silence, is_here};
}

void Gossip::connect_to(int rank, Presence if_absent) {
  const auto known = std::ranges::find(connecting_, rank, &GossipLink::rank);
  if (known != connecting_.end()) {
    known->if_absent = std::min(known->if_absent, if_absent);
    return;
  }
  const bool in_doubt = if_absent != Presence::ended || monitor_.cuts().count() > 0;
  GossipConnection& connection = thread_.connection_to(
      destination_of(rank), in_doubt ? std::min(silence, short_silence) : silence);
  GossipClient& self = *this;
  connecting_.emplace_back(self, rank, connection, client_id(communicator_id_, rank)).if_absent =
      if_absent;
}

void Gossip::connect_unless_linked(int rank) {
  if (is_peer(rank) && is_present(rank) && !monitor_.cuts().separate(monitor_.rank(), rank) &&
      std::ranges::count(links_, rank, &GossipLink::rank) == 0)
    connect_to(rank);
}

void Gossip::advance_connectors() {
  using enum LinkState;
  connecting_.remove_if([&](const GossipLink& link) { return !is_present(link.rank); });
  std::list<GossipLink> failed;
  for (auto next = connecting_.begin(); next != connecting_.end();) {
    const auto link = next++;
    // After set-up the other links may do, until there is a descriptor for this one.
    if (auto shortage = link->shortage()) unreachable_ = std::move(shortage);
    if (link->state() == open || link->state() == ended) {
      add_link(connecting_, link);
    } else if (link->state() != connecting) {
      failed.splice(failed.end(), connecting_, link);
    }
  }
  for (const GossipLink& link : failed) {
    if (link.state() == interrupted) {
      connect_to(link.rank, link.if_absent);
      continue;
    }
    const GossipDestination tried = destination_of(link.rank);
    unreachable_ = PeerLostError(
        concat("set-up: rank ", monitor_.rank(), " cannot reach rank ", link.rank, " at ",
               bootstrap::format_address(tried.address), ", port ", tried.port),
        {link.rank});
    link.state() == found_nobody ? find_ended(link.rank, link.if_absent) : find_silent(link.rank);
  }
}

/// Links up with the next rank that is still there.
void Gossip::close_ring() {
  const int self = monitor_.rank();
  int next = (self + 1) % monitor_.size();
  while (next != self && (!is_present(next) || monitor_.cuts().separate(self, next)))
    next = (next + 1) % monitor_.size();
  connect_unless_linked(next);
}

// Once ranks have ended, there may be none to bring updates on those that this one waits for. And
// only a link to a host shows that the path to it is cut.
void Gossip::connect_to_awaited() {
  constexpr std::int64_t delay = std::chrono::nanoseconds{10 * inspection_period}.count();
  constexpr std::size_t most_at_once = 8;
  const std::int64_t now = to_nanoseconds(Clock::now());
  const auto wait = monitor_.board().slot(monitor_.rank()).wait.load(monitor_.size());
  if (!wait || !is_current(*wait, now) || now - wait->since < delay) return;
  for (const int rank :
       std::span{wait->awaited}.first(std::min(wait->awaited.size(), most_at_once))) {
    const auto is_beside = [&](int other) { return shares_host(rank, other); };
    const bool reaches_host =
        is_beside(monitor_.rank()) || std::ranges::any_of(links_, is_beside, &GossipLink::rank);
    if (monitor_.has_heard_of_loss() || keeps_ring_ || !reaches_host) connect_unless_linked(rank);
  }
}

void Gossip::add_link(std::list<GossipLink>& from, std::list<GossipLink>::iterator link) {
  links_.splice(links_.end(), from, link);
  link->add(bootstrap::encode(GossipMessage{report_on(monitor_.rank(), 0)}));
  log_.catch_up(*link);
}

// Only a rank that ends closes a link that it has spoken on. A reset may also come from a host
// that gave the link up while the network was down, so this rank connects again.
void Gossip::lose(const GossipLink& link) {
  if (!is_present(link.rank)) return;
  const bootstrap::Connection::Ending ending = link.ending();
  if (ending == bootstrap::Connection::Ending::silence) return find_silent(link.rank);
  if (ending == bootstrap::Connection::Ending::closed && link.has_spoken)
    return find_ended(link.rank, Presence::dead);
  // Its side may have carried on meanwhile, and even finished.
  if (ending == bootstrap::Connection::Ending::reset_after_silence &&
      !shares_host(link.rank, monitor_.rank()))
    return connect_to(link.rank, Presence::vanished);
  connect_to(link.rank, link.has_spoken ? Presence::dead : Presence::ended);
}

void Gossip::find_ended(int rank, Presence presence) {
  spread_briefly(report_on(rank, final_report));
  spread(RankEnded{rank, static_cast<std::uint32_t>(presence)});
  send_updates();
}

void Gossip::find_silent(int rank) {
  const Cuts& cuts = monitor_.cuts();
  spread(HostCut{cuts.host_of(monitor_.rank()), cuts.host_of(rank)});
  send_updates();
}

}  // namespace allfold::health
