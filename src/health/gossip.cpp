// The connections of gossip. gossip_updates.cpp has what is sent on them.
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
class Tombstone final : public bootstrap::ConnectionHandler {
 public:
  explicit Tombstone(std::vector<GossipMessage> updates) : updates_(std::move(updates)) {}

  void admit(bootstrap::Connection connection, const bootstrap::Hello& /*hello*/) override {
    for (const GossipMessage& update : updates_) connection.send_frame(bootstrap::encode(update));
    connections_.push_back(std::move(connection));
  }

  void serve() override {
    for (bootstrap::Connection& connection : connections_) {
      while (connection.receive_as<GossipMessage>()) {
      }
    }
    connections_.remove_if([](const bootstrap::Connection& each) { return !each; });
  }

  void add_events(std::vector<pollfd>& events) const override {
    for (const bootstrap::Connection& each : connections_) events.push_back(each.event());
  }

 private:
  std::vector<GossipMessage> updates_;
  std::list<bootstrap::Connection> connections_;
};

UniqueId handler_id(const UniqueId& id, int rank) {
  return bootstrap::derive_id(id, concat("gossip ", rank));
}

}  // namespace

/// Takes connections on the listener thread, for the gossip thread.
class Gossip::LinkInbox final : public bootstrap::ConnectionHandler {
 public:
  void admit(bootstrap::Connection connection, const bootstrap::Hello& hello) override {
    const std::lock_guard lock(mutex_);
    links_.emplace_back(hello.rank, std::move(connection));
    event_fd.signal();
  }

  std::list<GossipLink> take() {
    const std::lock_guard lock(mutex_);
    event_fd.reset();
    return std::exchange(links_, {});
  }

  bootstrap::EventFd event_fd;

 private:
  std::mutex mutex_;
  std::list<GossipLink> links_;
};

Gossip::Gossip(Monitor& monitor, const UniqueId& id, const Settings& settings)
    : monitor_(monitor),
      id_(id),
      handler_id_(handler_id(id, monitor.rank())),
      silence_(settings.heartbeat),
      loopback_only_(bootstrap::is_loopback_only(settings)),
      inbox_(std::make_shared<LinkInbox>()) {}

// It delegates, so that the destructor removes the handler if a step here throws.
Gossip::Gossip(Monitor& monitor, bootstrap::Bootstrap& bootstrap, const Settings& settings)
    : Gossip(monitor, bootstrap.id(), settings) {
  const std::uint16_t port = bootstrap::add_handler(handler_id_, inbox_, 0, loopback_only_);
  const bootstrap::Address address = bootstrap::choose_address(bootstrap, port, settings);
  const RankSlot& own = monitor.board().slot(monitor.rank());
  peers_ = bootstrap.all_gather(
      PeerEntry{address, bootstrap.hosts()[monitor.rank()], own.pid, own.device, port});
}

void Gossip::start(std::function<void()> tick, std::function<FinishedCounts()> finished,
                   std::function<std::uint64_t()> begun) {
  begun_ = std::move(begun);
  tick_ = std::move(tick);
  finished_ = std::move(finished);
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
  for (int distance = 1; distance < size; distance *= 2)
    connect_to((monitor_.rank() + distance) % size);
  thread_ = start_thread("allfold-peers", [this] { run(); });
}

bool Gossip::linked() const {
  const std::lock_guard lock(mutex_);
  if (unreachable_) unreachable_->raise();
  return connectors_.empty();
}

void Gossip::leave() {
  std::unique_lock lock(mutex_);
  if (std::exchange(left_, true)) return;
  lock.unlock();
  inbox_->event_fd.signal();
  if (thread_.joinable()) thread_.join();
  try {
    leave_tombstone();
    if (finished_) say_goodbye(finished_());
  } catch (const std::exception&) {
    // The others will take this rank for dead.
    bootstrap::remove_handler(handler_id_);
  }
  lock.lock();
  connectors_.clear();
  links_.clear();
}

void Gossip::leave_tombstone() {
  const Vote vote = monitor_.board().slot(monitor_.rank()).vote.load();
  // With no successors this was only an attempt at `shrink`, whose ranks have all moved on.
  bool is_needed = false;
  for (int rank = 0; rank < std::ssize(peers_) && vote.superseded != 0; ++rank) {
    is_needed |= vote.successors.any() ? !vote.successors[rank] && is_present(rank) &&
                                             !shares_host(rank, monitor_.rank())
                                       : monitor_.cuts().count() > 0;
  }
  if (!is_needed) return bootstrap::remove_handler(handler_id_);
  const RankEnded ended{monitor_.rank(), static_cast<std::uint32_t>(Presence::left)};
  bootstrap::add_handler(handler_id_,
                         std::make_shared<Tombstone>(std::vector<GossipMessage>{vote, ended}), 0,
                         loopback_only_);
}

void Gossip::say_goodbye(const FinishedCounts& finished) {
  const std::lock_guard lock(mutex_);
  advance();
  if (must_tell_failure()) tell_failure(finished);
  spread_briefly(report_on(monitor_.rank(), final_report));
  pass_on(finished);
  pass_on(RankEnded{monitor_.rank(), static_cast<std::uint32_t>(Presence::left)});
  for (GossipLink& link : links_) link.send_all();
  for (const auto deadline = deadline_after(time_for_goodbye); Clock::now() < deadline;) {
    std::vector<pollfd> events;
    for (GossipLink& link : links_) {
      while (link.receive()) {
      }
      if (link.connection && !link.is_up_to_date()) events.push_back(link.connection.event());
    }
    if (events.empty()) return;
    bootstrap::wait_for_any(events, inspection_period);
  }
}

void Gossip::wake() const { inbox_->event_fd.signal(); }

void Gossip::announce_vote() {
  const std::lock_guard lock(mutex_);
  if (left_) return;
  tell_vote();
  if (!std::exchange(keeps_ring_, true)) wake();
}

void Gossip::announce_split() {
  const std::lock_guard lock(mutex_);
  const SplitBallot& ballot = monitor_.board().slot(monitor_.rank()).split;
  const std::uint64_t round = ballot.round.load();
  pass_on(SplitChoice{monitor_.rank(), round, ballot.color_and_key[round % 2].load()});
}

void Gossip::probe(const std::vector<int>& ranks) {
  const std::lock_guard lock(mutex_);
  const std::size_t before = connectors_.size();
  for (const int rank : ranks) connect_unless_linked(rank);
  if (connectors_.size() != before) wake();
}

bool Gossip::is_stalled() {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(links_,
                             [](GossipLink& link) { return link.connection.look_for_silence(); }) ||
         std::ranges::any_of(connectors_,
                             [](auto& entry) { return entry.second.connector.is_stalled(); });
}

void Gossip::run() {
  for (std::unique_lock lock(mutex_); !left_; lock.lock()) {
    std::vector<pollfd> events{inbox_->event_fd.event()};
    try {
      lock.unlock();
      tick_();
      std::optional<FinishedCounts> finished;
      if (must_tell_failure()) finished = finished_();
      lock.lock();
      if (finished) tell_failure(*finished);
      advance();
      if (left_) return;
      for (const GossipLink& link : links_) events.push_back(link.connection.event());
      for (const auto& [rank, attempt] : connectors_) attempt.connector.add_events(events);
    } catch (...) {
      monitor_.fail(as_seen_by_peers(std::current_exception(), monitor_.rank()));
    }
    if (lock) lock.unlock();
    // `advance` may have reset the eventfd that was signalled for a failure.
    bootstrap::wait_for_any(events,
                            must_tell_failure() ? inspection_period / 20 : inspection_period);
  }
}

void Gossip::advance() {
  for (GossipLink& link : inbox_->take()) {
    if (is_peer(link.rank)) add_link(link.rank, std::move(link.connection));
  }
  if (keeps_ring_ && !left_) close_ring();
  if (!left_) connect_to_awaited();
  advance_connectors();
  for (GossipLink& link : links_) {
    while (const auto message = link.receive()) handle(*message);
  }
  std::list<GossipLink> ended;
  for (auto link = links_.begin(); link != links_.end();) {
    const auto each = link++;
    if (!each->connection) ended.splice(ended.end(), links_, each);
  }
  for (const GossipLink& link : ended) lose(link);
  if (adverse_vote_) consider_consent(monitor_, *std::exchange(adverse_vote_, {}));
  tell_vote();
  tell_scan();
  tell_statistics();
  tell_neighbours();
  request_reports_if_due();
}

void Gossip::connect_to(int rank, Presence if_absent) {
  const PeerEntry& peer = peers_[rank];
  // Whatever becomes of the network, the ranks of one host reach each other.
  const bootstrap::Address address =
      shares_host(rank, monitor_.rank()) ? bootstrap::loopback : peer.address;
  const bool in_doubt = if_absent != Presence::ended || monitor_.cuts().count() > 0;
  const UniqueId id = handler_id(id_, rank);
  bootstrap::Connector connector(id, bootstrap::hello_of(id, monitor_.size(), monitor_.rank()),
                                 {address}, peer.port,
                                 in_doubt ? std::min(silence_, short_silence) : silence_);
  const auto [attempt, is_new] =
      connectors_.try_emplace(rank, PendingLink{std::move(connector), if_absent});
  attempt->second.if_absent = std::min(attempt->second.if_absent, if_absent);
}

void Gossip::connect_unless_linked(int rank) {
  if (is_peer(rank) && is_present(rank) && !monitor_.cuts().separate(monitor_.rank(), rank) &&
      !connectors_.contains(rank) && std::ranges::count(links_, rank, &GossipLink::rank) == 0)
    connect_to(rank);
}

void Gossip::advance_connectors() {
  std::erase_if(connectors_, [&](const auto& entry) { return !is_present(entry.first); });
  for (auto entry = connectors_.begin(); entry != connectors_.end();) {
    const int rank = entry->first;
    auto& [connector, if_absent] = entry->second;
    std::optional<bootstrap::Connection> connection;
    try {
      connection = connector.advance();
    } catch (const ResourceError& error) {
      // After set-up the other links may do, until there is a descriptor for this one.
      unreachable_ = error;
    }
    if (!connection && (connector.found_nobody() || connector.found_silence())) {
      unreachable_ = PeerLostError(concat("set-up: rank ", monitor_.rank(), " cannot reach rank ",
                                          rank, " at ", connector.destination()),
                                   {rank});
    }
    if (connection) {
      add_link(rank, std::move(*connection));
    } else if (connector.found_nobody()) {
      find_ended(rank, if_absent);
    } else if (connector.found_silence()) {
      find_silent(rank);
    } else {
      ++entry;
      continue;
    }
    entry = connectors_.erase(entry);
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

void Gossip::add_link(int rank, bootstrap::Connection connection) {
  connection.end_after_silence(silence_);
  GossipLink& link = links_.emplace_back(rank, std::move(connection));
  link.send(report_on(monitor_.rank(), 0));
  for (const GossipMessage& update : updates_) link.send(update);
}

// Only a process that ends closes a link that it has spoken on. A reset may also come from a host
// that gave the link up while the network was down, so this rank connects again.
void Gossip::lose(const GossipLink& link) {
  if (!is_present(link.rank)) return;
  const bootstrap::Connection::Ending ending = link.connection.ending();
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
}

void Gossip::find_silent(int rank) {
  const Cuts& cuts = monitor_.cuts();
  spread(HostCut{cuts.host_of(monitor_.rank()), cuts.host_of(rank)});
}

}  // namespace allfold::health
