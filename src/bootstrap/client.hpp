// One rank at a meeting (meeting.hpp).
#pragma once

#include <cstring>
#include <functional>
#include <span>

#include "bootstrap/handshake.hpp"
#include "bootstrap/rendezvous.hpp"
#include "bootstrap/star.hpp"
#include "core/settings.hpp"

namespace allfold::bootstrap {

/// Ranks that start together on one host have met by then, and have not touched the network.
inline constexpr std::chrono::milliseconds time_to_meet_here{50};

/// Lives only during set-up. Afterwards this process no longer serves the id.
class Client {
 public:
  struct Record {
    /// Where the other ranks can reach its sender.
    Address address;
    std::vector<std::byte> bytes;
  };

  /// `watch` runs now and then in every wait, and may throw to give up.
  Client(const Rendezvous& place, const Settings& settings, Seconds timeout,
         std::function<void()> watch, std::shared_ptr<LateWarning> warning);
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;
  ~Client();

  [[nodiscard]] int size() const { return seat_.size; }
  [[nodiscard]] int rank() const { return seat_.rank; }
  [[nodiscard]] const UniqueId& id() const { return seat_.id; }
  /// Equal for ranks that count as one host.
  [[nodiscard]] std::uint64_t host() const { return host_; }

  /// Whether ranks on other hosts are known to be there. It does not wait, and leaves the network
  /// alone while the ranks may simply be slow to find each other here.
  bool sees_other_hosts();
  /// The same, if need be after a short wait for the answer.
  bool ask_for_other_hosts();
  /// For an id that a process on another host generated, and so was listening for from the start:
  /// throws once it is clear that no connection to that process will be made.
  void throw_if_maker_is_out_of_reach() const;
  /// The same, but only if that process's host says that it no longer listens.
  void throw_if_maker_has_gone() const;
  /// Without a timeout: throws if a rank has left the meeting and has not come back.
  void throw_if_rank_is_lost() const;
  /// All ranks have found each other on this host, so this one's leaving is no loss.
  void note_meeting_on_host();
  /// What to add to a timeout if the meeting was never reached, or else nothing.
  [[nodiscard]] std::string unreached() const;

  // Every rank makes the same of these calls. Each throws if any rank fails, dies or is too late.

  /// `mine` is not empty.
  std::vector<Record> exchange(std::span<const std::byte> mine);

  template <class Body>
  std::vector<Body> all_gather(const Body& mine) {
    std::vector<Body> all;
    for (const Record& record : exchange(std::as_bytes(std::span{&mine, 1})))
      all.push_back(read<Body>(record, all.size()));
    return all;
  }

  /// The start of rank `rank`'s record.
  template <class Body>
  static Body read(const Record& record, std::size_t rank) {
    if (record.bytes.size() < sizeof(Body)) throw lost_in_set_up(static_cast<int>(rank));
    Body body;
    std::memcpy(&body, record.bytes.data(), sizeof body);
    return body;
  }

  /// The last call, which waits for all.
  void leave();

  /// For other waits during set-up: throws as those calls do, once this rank has to give up.
  void check();
  /// Tells the other ranks why this one gives up.
  void fail(const Error& error) noexcept;

 private:
  void try_to_open();
  void advance();
  void throw_if_failed() const;
  void warn_if_due();
  void check_time();
  void wait_until(const std::function<bool()>& done);

  Seat seat_;
  std::uint64_t host_;
  bool expects_other_hosts_;
  Clock::time_point first_call_;
  Connector connector_;
  std::optional<Connection> connection_;
  std::optional<Spread> spread_;
  std::vector<std::vector<std::byte>> received_;
  std::optional<Error> failure_;
  /// The rank that the meeting has lost, or -1, and when this one heard so.
  int lost_rank_ = -1;
  Clock::time_point lost_at_;
  bool has_met_on_host_ = false;
  /// Set while this rank has yet to open the meeting, and then why it could not.
  std::function<void()> open_;
  std::string refusal_;
  ShortageWatch shortage_;
  bool said_overdue_ = false;
  /// When it asked which ranks its warning should name.
  std::optional<Clock::time_point> asked_at_;
};

}  // namespace allfold::bootstrap
