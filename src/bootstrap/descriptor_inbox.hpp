// Passing descriptors between the ranks of one host after set-up, with one socket for each rank.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "bootstrap/bootstrap.hpp"
#include "bootstrap/connection.hpp"

namespace allfold::bootstrap {

/// Descriptors travel only between processes of one user. No member waits.
class DescriptorInbox {
 public:
  /// Collective.
  explicit DescriptorInbox(Bootstrap& bootstrap);

  /// Sends `fd` under a random `key` to each rank of another process that can take it. Any thread.
  void send_to_peers(std::uint64_t key, int fd) const noexcept;
  /// What was sent under `key` before this call, or nothing. For one thread.
  Descriptor take(std::uint64_t key) noexcept;

 private:
  std::uint64_t name_;
  ListeningSocket socket_;
  /// The names of the inboxes in other processes.
  std::vector<std::uint64_t> peers_;
  /// Accepted before their sender had written.
  std::vector<Connection> unread_;
  std::map<std::uint64_t, Descriptor> received_;
};

}  // namespace allfold::bootstrap
