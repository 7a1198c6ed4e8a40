#pragma once

#include <deque>
#include <variant>

#include "bootstrap/connection.hpp"

namespace allfold::health {

/// A connection to a neighbour that never fills the neighbour's socket. If that rank were stopped,
/// the kernel would take the full socket for a silent host.
class Link {
 public:
  Link(int rank, bootstrap::Connection connection)
      : rank(rank), connection(std::move(connection)) {}

  /// Whether the neighbour has read all that it was sent.
  [[nodiscard]] bool is_up_to_date() const { return unread_ == 0; }
  [[nodiscard]] std::size_t held_back() const { return held_.size(); }

  void send(const bootstrap::Message& message) {
    held_.push_back(message);
    release(most_unread);
  }
  /// Before this rank hangs up.
  void send_all() { release(SIZE_MAX); }

  std::optional<bootstrap::Message> receive() {
    while (auto message = connection.receive()) {
      greeted = true;
      const auto* noted = std::get_if<bootstrap::Noted>(&*message);
      if (noted == nullptr) {
        read_ += bootstrap::encode(*message).size();
        return message;
      }
      unread_ -= std::min<std::size_t>(unread_, noted->bytes);
      release(most_unread);
    }
    if (read_ > 0) connection.send(bootstrap::Noted{std::exchange(read_, 0)});
    return std::nullopt;
  }

  int rank;
  bootstrap::Connection connection;
  /// The last of this rank's calls that it has been told of.
  std::uint64_t told = 0;
  Clock::time_point told_at = Clock::now();
  /// Whether the neighbour has spoken on it. If so, it says that it leaves before it hangs up.
  bool greeted = false;

 private:
  static constexpr std::size_t most_unread = 16 << 10;

  void release(std::size_t limit) {
    for (; !held_.empty() && unread_ < limit; held_.pop_front()) {
      unread_ += bootstrap::encode(held_.front()).size();
      connection.send(held_.front());
    }
  }

  std::deque<bootstrap::Message> held_;
  std::size_t unread_ = 0;
  /// Since the neighbour was last told.
  std::size_t read_ = 0;
};

}  // namespace allfold::health
