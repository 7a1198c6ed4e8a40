#include "keyed/link.hpp"

#include <algorithm>
#include <utility>

namespace allfold::keyed {
namespace {

template <class Plain>
std::span<std::byte> bytes_of(Plain& plain) {
  return std::as_writable_bytes(std::span{&plain, 1});
}

}  // namespace

Link::Link(Communicator nodes, std::shared_ptr<Doorbell> bell)
    : nodes_(std::move(nodes)),
      node_(nodes_.rank()),
      bell_(std::move(bell)),
      peers_(node_ == 0 ? nodes_.size() - 1 : 1) {
  for (std::size_t i = 0; node_ == 0 && i < peers_.size(); ++i)
    peers_[i].node = static_cast<int>(i) + 1;
}

Link::~Link() {
  try {
    if (!has_ended()) nodes_.abort();
  } catch (const std::bad_alloc&) {
    // The peers see this node leave instead.
  }
  // Before the buffers of its calls go.
  nodes_ = {};
}

void Link::ring_after(const Request& request) const {
  request.on_done([bell = bell_](const std::exception_ptr&) { bell->ring(); });
}

void Link::listen(Peer& peer, std::span<std::byte> into) {
  peer.receiving = async([&] { nodes_.recv(into, peer.node); });
  peer.is_heard = true;
  ring_after(peer.receiving);
}

void Link::receive(const OnMessage& on_message) {
  for (Peer& peer : peers_) {
    if (!peer.is_heard) listen(peer, bytes_of(peer.frame));
    while (!peer.has_left && peer.receiving.done()) {
      peer.receiving.wait();
      const Frame& frame = peer.frame;
      if (frame.length > message_limit) refuse_message("a message is too long");
      if (frame.length > frame.start.size() && peer.whole.empty()) {
        peer.whole.assign(frame.start.begin(), frame.start.end());
        peer.whole.resize(frame.length);
        listen(peer, std::span{peer.whole}.subspan(frame.start.size()));
        continue;
      }
      peer.has_left = frame.farewell != 0;
      on_message(peer.node,
                 {peer.whole.empty() ? frame.start.data() : peer.whole.data(), frame.length},
                 peer.has_left);
      peer.whole.clear();
      if (!peer.has_left) listen(peer, bytes_of(peer.frame));
    }
  }
}

void Link::send(Peer& peer, bool farewell) {
  Sending& message = sending_.emplace_back();
  message.whole = std::exchange(peer.unsent, {});
  Frame& frame = message.frame;
  frame.length = message.whole.size();
  frame.farewell = farewell ? 1 : 0;
  const std::size_t start = std::min(message.whole.size(), frame.start.size());
  std::copy_n(message.whole.begin(), start, frame.start.begin());
  message.request = async([&] {
    nodes_.send(bytes_of(frame), peer.node);
    if (start < frame.length) nodes_.send(std::span{message.whole}.subspan(start), peer.node);
  });
  if (farewell) ring_after(message.request);
}

void Link::flush() {
  while (!sending_.empty() && sending_.front().request.done()) sending_.pop_front();
  for (Peer& peer : peers_) {
    if (!peer.unsent.empty()) send(peer, false);
  }
}

void Link::say_farewell(const Fault& reason) {
  flush();
  for (Peer& peer : peers_) {
    write(peer.unsent, reason);
    send(peer, true);
  }
}

bool Link::has_ended() const {
  return std::ranges::all_of(peers_, &Peer::has_left) &&
         std::ranges::all_of(sending_, [](const Sending& each) { return each.request.done(); });
}

}  // namespace allfold::keyed
