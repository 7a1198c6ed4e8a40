// Messages between the arbiter's node, which is node 0, and each of the others.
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

/// Nothing here waits: a receive from each peer is always under way, and rings a bell when it ends.
/// Every member throws if the communicator has failed.
class Link {
 public:
  /// `farewell` marks a peer's last message.
  using OnMessage = std::function<void(int node, std::span<const std::byte>, bool farewell)>;

  /// `nodes` has a rank for each node.
  Link(Communicator nodes, std::shared_ptr<Doorbell> bell);
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  ~Link();

  [[nodiscard]] int node() const { return node_; }

  /// Adds a record to the next message for `node`.
  template <class Record>
  void post(int node, const Record& record) {
    Peer& peer = peers_[node_ == 0 ? node - 1 : 0];
    write(peer.unsent, record);
    if (peer.unsent.size() > usual_message_limit) send(peer, false);
  }
  void flush();
  void receive(const OnMessage& on_message);

  /// Sends every peer a last message. An abort could overtake those before it.
  void say_farewell(const Fault& reason);
  /// Whether every peer's last message has come, and this node's have gone.
  [[nodiscard]] bool has_ended() const;

 private:
  /// A receive must know its length, so a message starts with this. Most end with it too.
  struct Frame {
    std::uint32_t length;
    std::uint32_t farewell;
    std::array<std::byte, 1016> start;
  };

  struct Peer {
    int node = 0;
    Bytes unsent;
    Request receiving;
    Frame frame{};
    /// Not empty while the rest of a long message comes.
    Bytes whole;
    /// Whether the first receive has started.
    bool is_heard = false;
    bool has_left = false;
  };

  struct Sending {
    Frame frame{};
    Bytes whole;
    Request request;
  };

  void listen(Peer& peer, std::span<std::byte> into);
  void send(Peer& peer, bool farewell);
  void ring_after(const Request& request) const;

  Communicator nodes_;
  const int node_;
  std::shared_ptr<Doorbell> bell_;
  std::vector<Peer> peers_;
  std::deque<Sending> sending_;
};

}  // namespace allfold::keyed
