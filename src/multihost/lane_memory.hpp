// A CPU rank's own memory for the chunks of its calls. A page costs nothing until it is touched or
// registered.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "plan/multihost_plan.hpp"

namespace allfold::multihost {

class LaneMemory {
 public:
  /// The `network` memory of one lane of a send or a receive.
  class MessageBuffer {
   public:
    explicit MessageBuffer(LaneMemory& memory);
    MessageBuffer(const MessageBuffer&) = delete;
    MessageBuffer& operator=(const MessageBuffer&) = delete;
    ~MessageBuffer();

    [[nodiscard]] std::byte* data() const { return data_; }

   private:
    LaneMemory& memory_;
    std::byte* data_;
    /// If all are taken. To wait for one could deadlock, since its message may need this one first.
    std::unique_ptr<std::byte[]> unregistered_;
  };

  explicit LaneMemory(const plan::MultihostTopology& topology);

  /// All that transfers use if they are staged.
  [[nodiscard]] std::span<std::byte> for_transfers() const { return for_transfers_; }

  // For collectives, which run one at a time.
  [[nodiscard]] std::byte* scratch(int lane) const {
    return scratch_ + lane * limits_.scratch_bytes;
  }
  [[nodiscard]] std::byte* network(int lane) const {
    return for_transfers_.data() + lane * limits_.network_bytes;
  }

 private:
  plan::LaneLimits limits_;
  std::unique_ptr<std::byte[]> memory_;
  std::span<std::byte> for_transfers_;
  std::byte* scratch_;
  std::vector<std::byte*> free_message_buffers_;
};

}  // namespace allfold::multihost
