// Messages between the coordinator's node, which is node 0, and each of the others.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "allfold/communicator.hpp"
#include "allfold/group.hpp"
#include "keyed/threads.hpp"
#include "keyed/wire.hpp"

namespace allfold::keyed {

/// Nothing here waits: a receive from each peer is always under way, and notifies the wake event
/// when it ends.
/// Every member throws if the communicator has failed.
class CoordinatorLink {
 public:
  /// `is_last` marks a peer's last message.
  using OnMessage = std::function<void(int node, std::span<const std::byte>, bool is_last)>;

  /// `nodes` has a rank for each node.
  CoordinatorLink(Communicator nodes, std::shared_ptr<WakeEvent> wake_event);
  CoordinatorLink(const CoordinatorLink&) = delete;
  CoordinatorLink& operator=(const CoordinatorLink&) = delete;
  ~CoordinatorLink();

  [[nodiscard]] int node() const { return node_; }

  /// Adds a record to the next message for `node`.
  template <class Record>
  void enqueue(int node, const Record& record) {
    LinkedNode& peer = peers_[node_ == 0 ? node - 1 : 0];
    write(peer.unsent, record);
    if (peer.unsent.size() > usual_message_limit) send(peer, false);
  }
  void flush();
  void receive(const OnMessage& on_message);

  /// Sends every peer a last message. An abort could overtake those before it.
  void send_last_message(const Fault& reason);
  /// Whether every peer's last message has come, and this node's have gone.
  [[nodiscard]] bool has_ended() const;

 private:
  /// A receive must know its length, so a message starts with this. Most end with it too.
  struct LinkFrame {
    std::uint32_t length;
    std::uint32_t is_last;
    std::array<std::byte, 1016> start;
  };

  struct LinkedNode {
    int node = 0;
    Bytes unsent;
    Request receiving;
    LinkFrame frame{};
    /// Not empty while the rest of a long message comes.
    Bytes whole;
    /// Whether the first receive has started.
    bool is_listening = false;
    bool has_left = false;
  };

  struct OutgoingFrame {
    LinkFrame frame{};
    Bytes whole;
    Request request;
  };

  void listen(LinkedNode& peer, std::span<std::byte> into);
  void send(LinkedNode& peer, bool is_last);
  void notify_after(const Request& request) const;

  Communicator nodes_;
  const int node_;
  std::shared_ptr<WakeEvent> wake_event_;
  std::vector<LinkedNode> peers_;
  std::deque<OutgoingFrame> sending_;
};

}  // namespace allfold::keyed
