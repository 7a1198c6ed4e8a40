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

CoordinatorLink::CoordinatorLink(Communicator nodes, std::shared_ptr<WakeEvent> wake_event)
    : nodes_(std::move(nodes)),
      node_(nodes_.rank()),
      wake_event_(std::move(wake_event)),
      peers_(node_ == 0 ? nodes_.size() - 1 : 1) {
  for (std::size_t i = 0; node_ == 0 && i < peers_.size(); ++i)
    peers_[i].node = static_cast<int>(i) + 1;
}

CoordinatorLink::~CoordinatorLink() {
  try {
    if (!has_ended()) nodes_.abort();
  } catch (const std::bad_alloc&) {
    // The peers see this node leave instead.
  }
  // Before the buffers of its calls go.
  nodes_ = {};
}

void CoordinatorLink::notify_after(const Request& request) const {
  request.on_done([wake_event = wake_event_](const std::exception_ptr&) { wake_event->notify(); });
}

void CoordinatorLink::listen(LinkedNode& peer, std::span<std::byte> into) {
  peer.receiving = async([&] { nodes_.recv(into, peer.node); });
  peer.is_listening = true;
  notify_after(peer.receiving);
}

void CoordinatorLink::receive(const OnMessage& on_message) {
  for (LinkedNode& peer : peers_) {
    if (!peer.is_listening) listen(peer, bytes_of(peer.frame));
    while (!peer.has_left && peer.receiving.done()) {
      peer.receiving.wait();
      const LinkFrame& frame = peer.frame;
      if (frame.length > message_limit) refuse_message("a message is too long");
      if (frame.length > frame.start.size() && peer.whole.empty()) {
        peer.whole.assign(frame.start.begin(), frame.start.end());
        peer.whole.resize(frame.length);
        listen(peer, std::span{peer.whole}.subspan(frame.start.size()));
        continue;
      }
      peer.has_left = frame.is_last != 0;
      on_message(peer.node,
                 {peer.whole.empty() ? frame.start.data() : peer.whole.data(), frame.length},
                 peer.has_left);
      peer.whole.clear();
      if (!peer.has_left) listen(peer, bytes_of(peer.frame));
    }
  }
}

void CoordinatorLink::send(LinkedNode& peer, bool is_last) {
  OutgoingFrame& message = sending_.emplace_back();
  message.whole = std::exchange(peer.unsent, {});
  LinkFrame& frame = message.frame;
  frame.length = message.whole.size();
  frame.is_last = is_last ? 1 : 0;
  const std::size_t start = std::min(message.whole.size(), frame.start.size());
  std::copy_n(message.whole.begin(), start, frame.start.begin());
  message.request = async([&] {
    nodes_.send(bytes_of(frame), peer.node);
    if (start < frame.length) nodes_.send(std::span{message.whole}.subspan(start), peer.node);
  });
  if (is_last) notify_after(message.request);
}

void CoordinatorLink::flush() {
  while (!sending_.empty() && sending_.front().request.done()) sending_.pop_front();
  for (LinkedNode& peer : peers_) {
    if (!peer.unsent.empty()) send(peer, false);
  }
}

void CoordinatorLink::send_last_message(const Fault& reason) {
  flush();
  for (LinkedNode& peer : peers_) {
    write(peer.unsent, reason);
    send(peer, true);
  }
}

bool CoordinatorLink::has_ended() const {
  return std::ranges::all_of(peers_, &LinkedNode::has_left) &&
         std::ranges::all_of(sending_,
                             [](const OutgoingFrame& each) { return each.request.done(); });
}

}  // namespace allfold::keyed
