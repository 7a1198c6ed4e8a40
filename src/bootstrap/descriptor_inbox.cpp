#include "bootstrap/descriptor_inbox.hpp"

#include <cstring>

#include "util/process.hpp"
#include "util/text.hpp"

namespace allfold::bootstrap {
namespace {

std::string inbox_address(std::uint64_t name) { return concat("allfold-inbox-", name); }

}  // namespace

DescriptorInbox::DescriptorInbox(Bootstrap& bootstrap)
    : name_(random_word()), listener_(Listener::open(inbox_address(name_))) {
  const std::vector<std::uint64_t> names = bootstrap.all_gather(name_);
  for (int rank = 0; rank < bootstrap.size(); ++rank) {
    if (bootstrap.processes()[rank] != process_token()) peers_.push_back(names[rank]);
  }
}

void DescriptorInbox::send_to_peers(std::uint64_t key, int fd) const noexcept {
  try {
    const auto bytes = std::as_bytes(std::span{&key, 1});
    for (const std::uint64_t peer : peers_) {
      const Link link = Link::connect(inbox_address(peer));
      if (link && link.peer_is_own_user()) link.send(Data{{bytes.begin(), bytes.end()}}, fd);
    }
  } catch (const std::exception&) {
    // This process is out of descriptors or memory, and a peer's `take` finds nothing.
  }
}

void DescriptorInbox::receive_all() {
  // The listener queues no more than this, so a stream of connections cannot keep the thread here.
  for (int count = 0; listener_ && count <= max_ranks; ++count) {
    Link link = listener_->accept();
    if (!link) break;
    if (link.peer_is_own_user()) unread_.push_back(std::move(link));
  }
  for (Link& link : std::exchange(unread_, {})) {
    std::optional<Delivery> delivery = link.receive();
    if (!delivery) {
      unread_.push_back(std::move(link));
      continue;
    }
    const auto* data = delivery->as<Data>();
    std::uint64_t key = 0;
    if (data == nullptr || data->bytes.size() != sizeof key) continue;
    std::memcpy(&key, data->bytes.data(), sizeof key);
    received_[key] = std::move(delivery->file);
  }
}

Descriptor DescriptorInbox::take(std::uint64_t key) noexcept {
  try {
    receive_all();
  } catch (const std::exception&) {
    // This process is out of descriptors or memory.
  }
  auto entry = received_.extract(key);
  return entry.empty() ? Descriptor{} : std::move(entry.mapped());
}

}  // namespace allfold::bootstrap
