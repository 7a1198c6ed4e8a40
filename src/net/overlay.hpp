// Keeps a rank's replica of the board up to date. Each rank has a TCP connection to those 1, 2, 4
// and so on places away, and news spreads from neighbour to neighbour.
#pragma once

#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "base/settings.hpp"
#include "control/session.hpp"
#include "net/dialer.hpp"
#include "net/link.hpp"
#include "net/roster.hpp"
#include "net/switchboard.hpp"

namespace allfold::net {

/// Any thread may call it.
class Overlay {
 public:
  /// Opens an office for the neighbours. `nonce` is this rank's in the roster.
  Overlay(control::Session& session, const UniqueId& id, std::uint64_t nonce,
          const Settings& settings);
  Overlay(const Overlay&) = delete;
  Overlay& operator=(const Overlay&) = delete;
  ~Overlay() { leave(); }

  [[nodiscard]] std::uint16_t port() const { return port_; }

  /// Starts the thread, which dials the neighbours, and calls `tick` each `inspection_period`.
  void start(const Roster& roster, std::function<void()> tick);
  /// Whether all that it has dialled have answered. Throws if one cannot be reached.
  [[nodiscard]] bool linked() const;
  /// Tells the others that this rank has left, and ends the thread.
  void leave();

  /// From then on this rank links up with the next live one, so that the survivors stay
  /// connected, and each death is found, however many there are.
  void start_mending();
  void cast(const control::Vote& vote);
  [[nodiscard]] std::vector<control::Vote> votes() const;

 private:
  class Inbox;

  void run();
  void advance();
  void dial(int rank);
  void advance_dialers();
  void mend();
  void dial_awaited();
  void add_link(int rank, Connection connection);
  void lose(int rank, bool fell_silent);

  void hear(const Message& message);
  /// Passes news on, and acts on it, unless it is known.
  void spread(const Message& news);
  void act_on(const Message& news);
  void enter(const control::Report& report);

  void tell_neighbours();
  void survey_if_due();
  [[nodiscard]] control::Report report_on(int rank, std::uint64_t survey) const;
  [[nodiscard]] bool is_present(int rank) const {
    return session_.presence(rank) == control::Presence::present;
  }

  control::Session& session_;
  const UniqueId id_;
  const UniqueId own_office_;
  const Seconds silence_;
  const std::shared_ptr<Inbox> inbox_;
  const std::uint16_t port_;
  Roster roster_;
  std::function<void()> tick_;
  std::thread thread_;

  mutable std::mutex mutex_;
  std::list<Link> links_;
  std::map<int, Dialer> dialers_;
  std::optional<Error> unreachable_;
  std::set<std::uint64_t> known_;
  /// What a new neighbour must be told.
  std::vector<Message> past_;
  std::vector<control::Vote> votes_;
  Clock::time_point next_report_;
  Clock::time_point next_survey_;
  bool failure_told_ = false;
  bool mending_ = false;
  bool left_ = false;
};

}  // namespace allfold::net
