#include "bootstrap/descriptor_inbox.hpp"

#include "core/signature.hpp"
#include "util/process.hpp"
#include "util/text.hpp"

namespace allfold::bootstrap {
namespace {

SocketAddress inbox_address(std::uint64_t name) { return {concat("allfold-inbox-", name), true}; }

}  // namespace

DescriptorInbox::DescriptorInbox(Bootstrap& bootstrap)
    : name_(random_word()), socket_(inbox_address(name_)) {
  const std::vector<std::uint64_t> names = bootstrap.all_gather(name_);
  for (int rank = 0; rank < bootstrap.size(); ++rank) {
    if (bootstrap.processes()[rank] != process_token()) peers_.push_back(names[rank]);
  }
}

void DescriptorInbox::send_to_peers(std::uint64_t key, int fd) const noexcept {
  try {
    Data data;
    put(data.bytes, key);
    for (const std::uint64_t peer : peers_) Connection::open(inbox_address(peer)).send(data, fd);
  } catch (const std::exception&) {
    // This process is out of descriptors or memory, and a peer's `take` finds nothing.
  }
}

Descriptor DescriptorInbox::take(std::uint64_t key) noexcept {
  try {
    const StandardDescriptorGuard guard;
    // The socket queues no more than this, so a stream of connections cannot keep the thread here.
    for (int count = 0; socket_ && count <= max_ranks; ++count) {
      Connection connection = socket_.accept();
      if (!connection) break;
      unread_.push_back(std::move(connection));
    }
    for (Connection& connection : std::exchange(unread_, {})) {
      const std::optional<Message> message = connection.receive();
      if (!message) {
        if (connection) unread_.push_back(std::move(connection));
      } else if (const auto* data = std::get_if<Data>(&*message)) {
        received_[ByteReader(data->bytes).get<std::uint64_t>()] = connection.take_file();
      }
    }
  } catch (const std::exception&) {
    // This process is out of descriptors or memory.
  }
  auto entry = received_.extract(key);
  return entry.empty() ? Descriptor{} : std::move(entry.mapped());
}

}  // namespace allfold::bootstrap
