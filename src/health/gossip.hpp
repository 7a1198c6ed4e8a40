// Keeps a rank's replica of the board up to date. Each rank has a TCP connection to those 1, 2, 4
// and so on places away, and updates spread from neighbour to neighbour.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <set>
#include <thread>
#include <variant>

#include "bootstrap/handshake.hpp"
#include "core/settings.hpp"
#include "health/gossip_messages.hpp"
#include "health/monitor.hpp"
#include "health/statistics_tree.hpp"

namespace allfold::health {

/// What the ranks of a communicator that spans hosts learn of each other at set-up.
struct PeerEntry {
  bootstrap::Address address;
  std::uint64_t host;
  std::int32_t pid;
  std::int32_t device;
  /// Where its process listens.
  std::uint64_t port;
};
using PeerTable = std::vector<PeerEntry>;

/// A connection to a neighbour that never fills the neighbour's socket. If that rank were stopped,
/// the kernel would take the full socket for a silent host.
class GossipLink {
 public:
  GossipLink(int rank, bootstrap::Connection connection)
      : rank(rank), connection(std::move(connection)) {}

  /// Whether the neighbour has read all that it was sent.
  [[nodiscard]] bool is_up_to_date() const { return unread_ == 0; }
  [[nodiscard]] bool has_room_to_spare() const { return unread_ < most_unread / 8; }
  [[nodiscard]] std::size_t held_back() const { return held_.size(); }

  void send(const GossipMessage& message) {
    held_.push_back(bootstrap::encode(message));
    release(most_unread);
  }
  /// Before this rank disconnects.
  void send_all() { release(SIZE_MAX); }

  std::optional<GossipMessage> receive() {
    while (auto message = connection.receive_as<GossipMessage>()) {
      has_spoken = true;
      const auto* acknowledgement = std::get_if<Acknowledgement>(&*message);
      if (acknowledgement == nullptr) {
        read_ += bootstrap::encode(*message).size();
        return message;
      }
      unread_ -= std::min<std::size_t>(unread_, acknowledgement->bytes);
      release(most_unread);
    }
    if (read_ > 0) {
      connection.send_frame(
          bootstrap::encode(GossipMessage{Acknowledgement{std::exchange(read_, 0)}}));
    }
    return std::nullopt;
  }

  int rank;
  bootstrap::Connection connection;
  /// The last of this rank's calls that the neighbour has been told of.
  std::uint64_t told = 0;
  Clock::time_point told_at = Clock::now();
  /// Whether the neighbour has sent anything. If so, it says that it leaves before it disconnects.
  bool has_spoken = false;

 private:
  static constexpr std::size_t most_unread = 16 << 10;

  void release(std::size_t limit) {
    for (; !held_.empty() && unread_ < limit; held_.pop_front()) {
      unread_ += held_.front().size();
      connection.send_frame(held_.front());
    }
  }

  std::deque<std::vector<std::byte>> held_;
  std::size_t unread_ = 0;
  /// Since the last acknowledgement.
  std::size_t read_ = 0;
};

/// Any thread may call it.
class Gossip {
 public:
  /// Collective. Listens for the neighbours, and exchanges the peer table.
  Gossip(Monitor& monitor, bootstrap::Bootstrap& bootstrap, const Settings& settings);
  Gossip(const Gossip&) = delete;
  Gossip& operator=(const Gossip&) = delete;
  ~Gossip() { leave(); }

  [[nodiscard]] const PeerTable& peers() const { return peers_; }

  /// Starts the thread, which connects to the neighbours. It calls `tick` each `inspection_period`,
  /// and `finished` once this rank has failed or is leaving, after which no call may finish. It
  /// holds no lock meanwhile. A rank on a GPU, whose history runs ahead of its kernels and lacks
  /// their replays, passes `begun`, which counts the collectives that have begun there.
  void start(std::function<void()> tick, std::function<FinishedCounts()> finished,
             std::function<std::uint64_t()> begun = nullptr);
  /// Whether all the neighbours have answered. Throws if one cannot be reached.
  [[nodiscard]] bool linked() const;
  /// Tells the others that this rank has left, and ends the thread.
  void leave();

  /// This rank's communicator has failed, which the others should hear soon.
  void wake() const;
  /// Sends this rank's vote. From then on it links up with the next live rank, so that the
  /// survivors stay connected, and each death is found, however many there are.
  void announce_vote();
  /// Sends this rank's ballot for a `split`.
  void announce_split();
  /// Connects to those that it has no link to.
  void probe(const std::vector<int>& ranks);
  /// Whether packets to any rank are going unanswered.
  bool is_stalled();

 private:
  class LinkInbox;

  /// A connector, and what it means if nobody is there.
  struct PendingLink {
    bootstrap::Connector connector;
    Presence if_absent;
  };

  Gossip(Monitor& monitor, const UniqueId& id, const Settings& settings);

  void run();
  void advance();
  void connect_to(int rank, Presence if_absent = Presence::ended);
  void connect_unless_linked(int rank);
  void advance_connectors();
  void close_ring();
  void connect_to_awaited();
  void add_link(int rank, bootstrap::Connection connection);
  void lose(const GossipLink& link);
  void find_ended(int rank, Presence presence);
  void find_silent(int rank);
  void leave_tombstone();
  void say_goodbye(const FinishedCounts& finished);

  void handle(const GossipMessage& message);
  /// Applies an update and passes it on, unless it is known.
  void spread(const GossipMessage& update);
  /// The same for an update that only matters for a moment, and that a slow neighbour may miss.
  void spread_briefly(const GossipMessage& update);
  /// Each of these enters an update on the board. False if it is known, or is invalid.
  bool apply(const RankEnded& ended);
  bool apply(const RankFailed& failed);
  bool apply(const FinishedCounts& finished);
  bool apply(const BegunCount& begun);
  bool apply(const HostCut& cut);
  bool apply(const Vote& vote);
  bool apply(const SplitChoice& choice);
  bool apply(const ScanReport& report);
  void pass_on(const GossipMessage& update);
  void enter(const CallReport& report);

  [[nodiscard]] bool must_tell_failure() const;
  void tell_failure(const FinishedCounts& finished);
  void tell_vote();
  void tell_scan();
  void tell_statistics();
  void tell_neighbours();
  void request_reports_if_due();
  [[nodiscard]] CallReport report_on(int rank, std::uint64_t request) const;
  [[nodiscard]] bool is_peer(std::int64_t rank) const {
    return rank >= 0 && rank < monitor_.size() && rank != monitor_.rank();
  }
  [[nodiscard]] bool shares_host(int rank_a, int rank_b) const {
    return peers_[rank_a].host == peers_[rank_b].host;
  }
  [[nodiscard]] bool is_present(int rank) const {
    return monitor_.presence(rank) == Presence::present;
  }

  Monitor& monitor_;
  const UniqueId id_;
  const UniqueId handler_id_;
  const Seconds silence_;
  const bool loopback_only_;
  const std::shared_ptr<LinkInbox> inbox_;
  PeerTable peers_;
  std::function<void()> tick_;
  std::function<FinishedCounts()> finished_;
  std::function<std::uint64_t()> begun_;
  std::thread thread_;

  mutable std::mutex mutex_;
  std::list<GossipLink> links_;
  std::map<int, PendingLink> connectors_;
  std::optional<Error> unreachable_;
  std::set<std::uint64_t> known_;
  StatisticsTree statistics_{monitor_};
  /// The earliest scan in which a rank is known to have found a NaN or an infinity, or 0.
  std::uint64_t failed_scan_ = 0;
  bool has_told_scan_ = false;
  /// What a new neighbour must be told.
  std::vector<GossipMessage> updates_;
  /// A vote that would drop this rank, and that it has yet to consider.
  std::optional<Vote> adverse_vote_;
  std::uint32_t vote_told_ = 0;
  Clock::time_point next_report_;
  Clock::time_point next_request_;
  std::atomic<bool> failure_told_{false};
  /// Set by `announce_vote`.
  bool keeps_ring_ = false;
  bool left_ = false;
};

}  // namespace allfold::health
