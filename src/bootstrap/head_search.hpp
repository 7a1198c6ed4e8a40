// For a job whose launcher does not say whether it spans hosts. Its ranks look for each other on
// their own host, and meanwhile this prepares the way to other hosts. Nothing here delays a job
// that turns out to be on one host, which may have no network, name server or home folder.
#pragma once

#include <future>
#include <optional>
#include <string>

#include "bootstrap/connection.hpp"
#include "bootstrap/rendezvous.hpp"

namespace allfold::bootstrap {

/// Ranks that start together on one host have found each other by then, without the network.
inline constexpr std::chrono::milliseconds time_to_meet_here{50};

class HeadSearch {
 public:
  HeadSearch(LaunchedJob job, Settings settings, Seconds timeout);

  /// How to join the job across hosts, once that is known. It does not wait, unless `is_needed`,
  /// which says that the job does span hosts; then it throws in place of returning nothing.
  std::optional<Rendezvous> advance(bool is_needed);
  /// What to add to a timeout if something has kept this rank from other hosts, or else nothing.
  [[nodiscard]] std::string obstacle() const;
  /// For every wait until all ranks have arrived. A job with a fixed address may have no timeout,
  /// so this throws once there is no sense in waiting for it.
  void throw_if_hopeless();
  /// Whether this rank knows the head by a loopback address, and so expects no other host.
  [[nodiscard]] bool is_at_loopback() const;

 private:
  std::optional<Rendezvous> search(bool is_needed);
  std::optional<std::vector<Address>> look_up(bool waits);
  bool has_heard_from_other_host();
  bool has_answered();

  LaunchedJob job_;
  Settings settings_;
  Seconds timeout_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point next_try_ = start_ + time_to_meet_here;
  std::future<std::vector<Address>> lookup_;
  std::optional<HeadNode> head_;
  /// The port of the check on secrets, while this rank has no secret and so cannot run that check.
  std::optional<ListeningSocket> socket_;
  bool has_heard_from_other_host_ = false;
  std::optional<Error> obstacle_;
  /// For a fixed address: whether rank 0 has found its port free,
  bool is_port_free_ = false;
  /// and whether a server has been seen there from another host.
  bool has_answered_ = false;
  bool has_tried_network_ = false;
  std::vector<Connection> probes_;
  Clock::time_point next_probe_;
};

}  // namespace allfold::bootstrap
