#include "transport/ucx_inbox.hpp"

#include <algorithm>
#include <utility>

namespace allfold::transport {
namespace {

/// One read from a socket may bring several messages. UCX copies those that find no receive.
constexpr int unmatched_receives = 8;
constexpr std::size_t most_spare_buffers = 16;
constexpr std::size_t longest_spare_buffer = 1 << 20;

}  // namespace

void UcxInbox::post_receives(UcxWorker& worker) {
  // A receive that has matched the last message of a closed connection never ends, so their number
  // can grow.
  int unmatched = 0;
  for (std::size_t index = 0; index < receives_.size() || unmatched < unmatched_receives; ++index) {
    EnvelopeReceive& receive =
        index < receives_.size() ? receives_[index] : receives_.emplace_back(*this);
    while (worker.has_ended(receive.operation) || receive.operation.failed) {
      receive.is_matched = false;
      receive.message = nullptr;
      receive.operation = worker.receive(tag_, receive);
      if (receive.operation.failed) return;
    }
    unmatched += receive.is_matched ? 0 : 1;
  }
}

void UcxInbox::forget(const UcxClient& client) {
  for (EnvelopeReceive& receive : receives_) {
    if (receive.message != nullptr && receive.message->client == &client) receive.message = nullptr;
  }
}

void UcxInbox::deliver_to(ArrivedMessage& message, std::byte* data) {
  if (message.data == data) return;
  std::copy_n(std::exchange(message.data, data), message.extent, data);
  std::vector<std::byte> buffer = std::move(message.buffer);
  if (!buffer.empty() && buffer.size() <= longest_spare_buffer &&
      spare_buffers_.size() < most_spare_buffers)
    spare_buffers_.push_back(std::move(buffer));
}

ArrivedMessage* UcxInbox::open(std::span<const std::byte> fragment) noexcept {
  const std::optional<UcxEnvelope> envelope = read_envelope(fragment, max_ranks);
  ArrivedMessage* message = envelope ? handler_(*envelope) : nullptr;
  if (message == nullptr || message->enclosed == 0) return nullptr;
  if (message->data != nullptr) return message;
  if (!spare_buffers_.empty()) {
    message->buffer = std::move(spare_buffers_.back());
    spare_buffers_.pop_back();
  }
  try {
    if (message->buffer.size() < message->enclosed)
      message->buffer = std::vector<std::byte>(message->enclosed);
  } catch (const std::bad_alloc&) {
    message->client->failure = std::current_exception();
    return nullptr;
  }
  message->data = message->buffer.data();
  return message;
}

void UcxInbox::EnvelopeReceive::read(std::size_t offset,
                                     std::span<const std::byte> fragment) noexcept {
  if (offset == 0) {
    is_matched = true;
    message = inbox.open(fragment);
    if (message != nullptr) fragment = fragment.subspan(sizeof(UcxEnvelope));
  } else {
    offset -= sizeof(UcxEnvelope);
  }
  if (message == nullptr || offset >= message->enclosed) return;
  // Padding may follow the data.
  const std::size_t bytes = std::min(fragment.size(), message->enclosed - offset);
  std::memcpy(message->data + offset, fragment.data(), bytes);
  message->extent = std::max(message->extent, offset + bytes);
  message->received += bytes;
  message->client->note_bytes();
  if (message->received >= message->enclosed) message = nullptr;
}

}  // namespace allfold::transport
