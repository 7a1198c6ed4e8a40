// Keeps a rank's replica of the board up to date. Each rank has a TCP connection to those 1, 2, 4
// and so on places away, and news spreads from neighbour to neighbour.
#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "bootstrap/handshake.hpp"
#include "bootstrap/listener.hpp"
#include "core/settings.hpp"
#include "health/gossip_link.hpp"
#include "health/monitor.hpp"
#include "health/roster.hpp"

namespace allfold::health {

/// Any thread may call it.
class Gossip {
 public:
  /// What it asks of the rank's engine. It holds no lock meanwhile.
  struct Hooks {
    /// Runs each `inspection_period`.
    std::function<void()> tick;
    /// Once this rank has failed or is leaving. No call finishes afterwards.
    std::function<bootstrap::Finished()> finished;
  };

  /// Opens an office for the neighbours. `nonce` is this rank's in the roster.
  Gossip(Monitor& monitor, const UniqueId& id, std::uint64_t nonce, const Settings& settings);
  Gossip(const Gossip&) = delete;
  Gossip& operator=(const Gossip&) = delete;
  ~Gossip() { leave(); }

  [[nodiscard]] std::uint16_t port() const { return port_; }

  /// Starts the thread, which dials the neighbours.
  void start(const Roster& roster, Hooks hooks);
  /// Whether all that it has dialled have answered. Throws if one cannot be reached.
  [[nodiscard]] bool linked() const;
  /// Tells the others that this rank has left, and ends the thread.
  void leave();

  /// This rank's communicator has failed, which the others should hear soon.
  void wake() const;
  /// Sends this rank's vote. From then on it links up with the next live rank, so that the
  /// survivors stay connected, and each death is found, however many there are.
  void announce_vote();
  /// Dials those that it has no link to.
  void probe(const std::vector<int>& ranks);
  /// Whether packets to any rank are going unanswered.
  bool is_stalled();

 private:
  class Inbox;

  /// A connector, and what it means if nobody is there.
  struct Attempt {
    bootstrap::Connector connector;
    Presence if_absent;
  };

  void run();
  void advance();
  void connect_to(int rank, Presence if_absent = Presence::ended);
  void connect_unless_linked(int rank);
  void advance_connectors();
  void mend();
  void connect_to_awaited();
  void add_link(int rank, bootstrap::Connection connection);
  void lose(const Link& link);
  void find_ended(int rank, Presence presence);
  void find_silent(int rank);
  void leave_verdict();
  void say_goodbye(const bootstrap::Finished& finished);

  void hear(const bootstrap::Message& message);
  /// Acts on news and passes it on, unless it is known.
  void spread(const bootstrap::Message& news);
  /// The same for news that only matters for a moment, and that a slow neighbour may miss.
  void spread_briefly(const bootstrap::Message& news);
  /// Each of these enters news on the board. False if it is known, or is nonsense.
  bool take_in(const bootstrap::Gone& gone);
  bool take_in(const bootstrap::RankFailed& failed);
  bool take_in(const bootstrap::Finished& finished);
  bool take_in(const bootstrap::Begun& begun);
  bool take_in(const bootstrap::Cut& cut);
  bool take_in(const Vote& vote);
  void pass_on(const bootstrap::Message& news);
  void enter(const bootstrap::Report& report);

  [[nodiscard]] bool must_tell_failure() const;
  void tell_failure(const bootstrap::Finished& finished);
  void tell_vote();
  void tell_neighbours();
  void survey_if_due();
  [[nodiscard]] bootstrap::Report report_on(int rank, std::uint64_t survey) const;
  [[nodiscard]] bool is_peer(std::int64_t rank) const {
    return rank >= 0 && rank < roster_.size() && rank != monitor_.rank();
  }
  [[nodiscard]] bool shares_host(int rank_a, int rank_b) const {
    return roster_.ranks[rank_a].host == roster_.ranks[rank_b].host;
  }
  [[nodiscard]] bool is_present(int rank) const {
    return monitor_.presence(rank) == Presence::present;
  }

  Monitor& monitor_;
  const UniqueId id_;
  const UniqueId handler_id_;
  const Seconds silence_;
  const bool loopback_only_;
  const std::shared_ptr<Inbox> inbox_;
  const std::uint16_t port_;
  Roster roster_;
  Hooks hooks_;
  std::thread thread_;

  mutable std::mutex mutex_;
  std::list<Link> links_;
  std::map<int, Attempt> connectors_;
  std::optional<Error> unreachable_;
  std::set<std::uint64_t> known_;
  /// What a new neighbour must be told.
  std::vector<bootstrap::Message> past_;
  /// A vote that would drop this rank, and that it has yet to consider.
  std::optional<Vote> adverse_vote_;
  std::uint32_t vote_told_ = 0;
  Clock::time_point next_report_;
  Clock::time_point next_survey_;
  std::atomic<bool> failure_told_{false};
  bool mending_ = false;
  bool left_ = false;
};

}  // namespace allfold::health
