// Keeps a rank's replica of the board up to date. Each rank has a link to those 1, 2, 4 and so on
// places away, and updates spread from neighbour to neighbour.
#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <set>
#include <variant>

#include "core/settings.hpp"
#include "health/gossip_log.hpp"
#include "health/gossip_thread.hpp"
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
  std::uint64_t listener;
};
using PeerTable = std::vector<PeerEntry>;

/// What the gossip thread asks of a rank's back end. It holds no lock meanwhile. All communicators
/// share that thread, so none of these may wait for a peer.
struct GossipHooks {
  /// Called each `inspection_period`, once for the whole process.
  void (*process_tick)();
  /// Called that often while the rank is active. If it returns true, the rank stays so.
  std::function<bool()> tick;
  /// Called once this rank has failed or is leaving, after which no call may finish.
  std::function<FinishedCounts()> finished;
  /// For a rank on a GPU, whose history runs ahead of its kernels and lacks their replays: it
  /// counts the collectives that have begun there. It alone is called with the lock.
  std::function<std::uint64_t()> begun{};
};

/// Any thread may call it.
class Gossip final : private GossipClient {
 public:
  /// Collective. Listens for the neighbours, and exchanges the peer table.
  Gossip(Monitor& monitor, bootstrap::Bootstrap& bootstrap, const Settings& settings);
  Gossip(const Gossip&) = delete;
  Gossip& operator=(const Gossip&) = delete;
  ~Gossip() override { leave(); }

  [[nodiscard]] const PeerTable& peers() const { return peers_; }

  /// Connects to the neighbours.
  void start(GossipHooks hooks);
  /// Whether all the neighbours have answered. Throws if one cannot be reached.
  [[nodiscard]] bool linked() const;
  /// Tells the others that this rank has left. No hook is called afterwards.
  void leave();

  /// For each call that this rank makes, which the others should hear of.
  using GossipClient::note_activity;
  /// This rank's communicator has failed, which the others should hear soon.
  void wake() noexcept;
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
  Gossip(Monitor& monitor, const UniqueId& id, const Settings& settings);

  bool step(GossipLock& lock) noexcept override;
  void fail(const std::exception_ptr& thrown) noexcept override;
  void advance();
  [[nodiscard]] GossipDestination destination_of(int rank) const;
  void connect_to(int rank, Presence if_absent = Presence::ended);
  void connect_unless_linked(int rank);
  void advance_connectors();
  void close_ring();
  void connect_to_awaited();
  /// Moves the link out of `from`.
  void add_link(std::list<GossipLink>& from, std::list<GossipLink>::iterator link);
  void lose(const GossipLink& link);
  void find_ended(int rank, Presence presence);
  void find_silent(int rank);
  [[nodiscard]] bool needs_tombstone() const;
  void say_goodbye(const FinishedCounts& finished, GossipLock& lock);

  void receive_from(GossipLink& link);
  void handle(const GossipMessage& message);
  /// Applies an update and adds it to the log, unless it is known.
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
  /// Sends an update of this rank's own at once, after all that it has learnt before.
  void announce(const GossipMessage& update);
  void send_updates();
  void send_updates_if_due();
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
  const UniqueId communicator_id_;
  const bool loopback_only_;
  PeerTable peers_;

  // The gossip thread's lock guards the rest.
  /// Empty until `start`.
  GossipHooks hooks_{};
  std::list<GossipLink> links_;
  std::list<GossipLink> connecting_;
  std::optional<Error> unreachable_;
  std::set<std::uint64_t> known_;
  StatisticsTree statistics_{monitor_};
  /// The earliest scan in which a rank is known to have found a NaN or an infinity, or 0.
  std::uint64_t failed_scan_ = 0;
  bool has_told_scan_ = false;
  GossipLog log_;
  /// Until then, other ranks' updates collect in the log.
  Clock::time_point next_batch_;
  /// A vote that would drop this rank, and that it has yet to consider.
  std::optional<Vote> adverse_vote_;
  std::uint32_t vote_told_ = 0;
  Clock::time_point next_report_;
  Clock::time_point next_request_;
  std::atomic<bool> failure_told_{false};
  /// Whether the next step may have something to send, with nothing new on the board.
  bool has_more_to_tell_ = false;
  /// Set by `announce_vote`.
  bool keeps_ring_ = false;
  /// Whenever it has no hold on the thread, or is about to give that up.
  bool left_ = true;
};

}  // namespace allfold::health
