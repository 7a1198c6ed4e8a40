#include "simulator/proxy.hpp"

#include <algorithm>

namespace allfold::simulator {

using protocol::TransferRequest;

void ModelProxy::read(void* value, const void* address, std::size_t bytes) {
  for (std::size_t at = 0; at < bytes; at += plan::vector_bytes) {
    machine_.yield();
    machine_.load(static_cast<std::byte*>(value) + at, static_cast<const std::byte*>(address) + at,
                  std::min(bytes - at, plan::vector_bytes));
  }
}

void ModelProxy::write(void* address, const void* value, std::size_t bytes) {
  for (std::size_t at = 0; at < bytes; at += plan::vector_bytes) {
    machine_.yield();
    machine_.store(static_cast<std::byte*>(address) + at, static_cast<const std::byte*>(value) + at,
                   std::min(bytes - at, plan::vector_bytes));
  }
}

void ModelProxy::publish(std::uint64_t& word, std::uint64_t value) {
  if (defect_ != Defect::weakened_proxy_release) machine_.fence();
  word = value;
}

void ModelProxy::count_unfinished(int change) {
  unfinished_ += change;
  publish(endpoint_.mailbox->gate.value, unfinished_ == 0 ? 1 : 0);
}

bool ModelProxy::makes_sense(const TransferRequest& asked) const {
  if (asked.slot >= protocol::proxy_slots || asked.peer >= endpoint_.ranks ||
      asked.peer == endpoint_.rank || (asked.on_gpu && endpoint_.network_on_gpu == nullptr))
    return false;
  const std::size_t start = endpoint_.network_at(asked.slot);
  const std::size_t room =
      asked.slot < plan::most_gpu_lanes ? endpoint_.network_bytes : endpoint_.message_bytes;
  return asked.offset >= start && std::size_t{asked.offset} + asked.bytes <= start + room;
}

bool ModelProxy::take(int connection, std::uint64_t position, std::list<OpenTransfer>& transfers) {
  protocol::PostedRequest& entry =
      endpoint_.mailbox->queues[connection][position % endpoint_.queue_entries];
  std::uint64_t ticket = 0;
  read(&ticket, &entry.ticket, sizeof ticket);
  if (ticket != position + 1) return false;
  TransferRequest asked{};
  read(&asked, &entry.request, sizeof asked);
  if (makes_sense(asked) && asked.lane % endpoint_.connections == connection) {
    transfers.push_back({asked});
  } else {
    network_.has_seen_bad_request = true;
  }
  const std::uint64_t reserved = endpoint_.cursors->queues[connection].reserved;
  network_.full_queues += reserved - position > endpoint_.queue_entries ? 1 : 0;
  network_.wraps += (position + 1) % endpoint_.queue_entries == 0 ? 1 : 0;
  network_.transfers_on_gpu += asked.on_gpu ? 1 : 0;
  publish(endpoint_.mailbox->taken[connection].value, position + 1);
  count_unfinished(1);
  return true;
}

bool ModelProxy::advance(OpenTransfer& transfer) {
  const TransferRequest& asked = transfer.asked;
  const bool is_collective = !is_point_to_point(asked.signature.kind());
  const int rank = endpoint_.rank;
  ModelNetwork::OrderedChannel& channel =
      network_.channels[{asked.sends ? rank : asked.peer, asked.sends ? asked.peer : rank,
                         +asked.lane, is_collective}];
  std::byte* data = (asked.on_gpu ? endpoint_.network_on_gpu : endpoint_.network) + asked.offset;
  if (asked.sends) {
    if (transfer.number == 0) {
      testing::Bytes bytes(asked.bytes);
      read(bytes.data(), data, bytes.size());
      channel.messages.push_back({asked, std::move(bytes)});
      transfer.number = ++channel.sent;
    }
    return !network_.waits_for_receiver || channel.received >= transfer.number;
  }
  if (transfer.number == 0) transfer.number = ++channel.awaited;
  if (channel.messages.empty() || transfer.number != channel.received + 1) return false;
  const ModelNetwork::SentMessage& message = channel.messages.front();
  if (message.asked.bytes != asked.bytes || message.asked.serial.bits != asked.serial.bits ||
      (is_collective && message.asked.signature != asked.signature)) {
    network_.has_seen_bad_request = true;
    return false;
  }
  write(data, message.data.data(), asked.bytes);
  channel.messages.pop_front();
  ++channel.received;
  return true;
}

void ModelProxy::serve(int connection, const std::function<bool()>& has_ended) {
  std::list<OpenTransfer> transfers;
  for (std::uint64_t taken = 0; !has_ended();) {
    while (take(connection, taken, transfers)) ++taken;
    for (auto next = transfers.begin(); next != transfers.end();) {
      const auto transfer = next++;
      if (!advance(*transfer)) continue;
      std::uint64_t& done = endpoint_.mailbox->done[transfer->asked.slot].value;
      publish(done, done + 1);
      transfers.erase(transfer);
      count_unfinished(-1);
    }
  }
}

}  // namespace allfold::simulator
