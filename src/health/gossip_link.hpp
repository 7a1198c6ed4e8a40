#pragma once

#include <deque>
#include <variant>

#include "bootstrap/connection.hpp"
#include "health/gossip_messages.hpp"

namespace allfold::health {

/// A connection to a neighbour that never fills the neighbour's socket. If that rank were stopped,
/// the kernel would take the full socket for a silent host.
class GossipLink {
 public:
  GossipLink(int rank, bootstrap::Connection connection)
      : rank(rank), connection(std::move(connection)) {}

  /// Whether the neighbour has read all that it was sent.
  [[nodiscard]] bool is_up_to_date() const { return unread_ == 0; }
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

}  // namespace allfold::health
