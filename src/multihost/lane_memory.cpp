#include "multihost/lane_memory.hpp"

namespace allfold::multihost {

LaneMemory::LaneMemory(const plan::MultihostTopology& topology) : limits_(topology.limits) {
  constexpr std::size_t page_bytes = 4096;
  const std::size_t message_buffers = topology.stages_transfers ? 16 : 0;
  const std::size_t messages_at = limits_.lanes * limits_.network_bytes;
  const std::size_t scratch_at = messages_at + message_buffers * limits_.message_bytes;
  const std::size_t bytes = scratch_at + limits_.lanes * limits_.scratch_bytes;

  std::size_t room = bytes + page_bytes;
  memory_ = std::make_unique_for_overwrite<std::byte[]>(room);
  void* start = memory_.get();
  for_transfers_ = {static_cast<std::byte*>(std::align(page_bytes, bytes, start, room)),
                    scratch_at};
  scratch_ = for_transfers_.data() + scratch_at;
  for (std::size_t at = messages_at; at < scratch_at; at += limits_.message_bytes)
    free_message_buffers_.push_back(&for_transfers_[at]);
}

LaneMemory::MessageBuffer::MessageBuffer(LaneMemory& memory) : memory_(memory) {
  if (memory.free_message_buffers_.empty()) {
    unregistered_ = std::make_unique_for_overwrite<std::byte[]>(memory.limits_.message_bytes);
    data_ = unregistered_.get();
  } else {
    data_ = memory.free_message_buffers_.back();
    memory.free_message_buffers_.pop_back();
  }
}

LaneMemory::MessageBuffer::~MessageBuffer() {
  if (!unregistered_) memory_.free_message_buffers_.push_back(data_);
}

}  // namespace allfold::multihost
