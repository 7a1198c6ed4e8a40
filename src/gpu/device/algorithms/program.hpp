// A call's schedule (plan/schedule.hpp) as a kernel takes it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/device/protocol/proxy.hpp"
#include "plan/schedule.hpp"

namespace allfold::algorithms {

/// The operations follow it, and then the other lists. Its task has the call's route and peer as
/// the communicator numbers them, and a channel for each lane.
struct alignas(8) Program {
  [[nodiscard]] ALLFOLD_HOST_DEVICE const plan::ScheduleOperation& operation(
      std::uint32_t index) const {
    return list<plan::ScheduleOperation>(sizeof(Program))[index];
  }
  [[nodiscard]] ALLFOLD_HOST_DEVICE const plan::BufferRef& ref(
      const plan::ScheduleOperation& operation, int index) const {
    return list<plan::BufferRef>(refs_at)[operation.first_ref + index];
  }
  /// In an uneven all-to-all: the communicator's number for a rank of this host.
  [[nodiscard]] ALLFOLD_HOST_DEVICE int member(int index) const {
    return static_cast<int>(list<std::uint64_t>(members_at)[index]);
  }
  /// Where a rank of this host has this rank's input, or null if that is staged.
  [[nodiscard]] ALLFOLD_HOST_DEVICE const std::byte* input_for(int index) const {
    return inputs_at != 0 ? list<const std::byte*>(inputs_at)[index] : nullptr;
  }

  protocol::ProxyEndpoint proxy;
  std::uint32_t chunks;
  /// A chunk's share of the longest piece.
  std::uint32_t step_bytes;
  std::uint32_t operations;
  /// How many of them block.
  std::uint32_t waits;
  /// If not 0, a block that comes to this operation will wait for nobody again in this kernel.
  std::uint32_t early_start_at;
  // From this structure's start. 0 stands for a list that is left out.
  std::uint32_t refs_at, members_at, inputs_at;
  /// The call's blocks have the slots from this one on.
  std::uint8_t first_slot;
  bool uses_network_on_gpu;

 private:
  template <class Item>
  [[nodiscard]] ALLFOLD_HOST_DEVICE const Item* list(std::size_t at) const {
    return reinterpret_cast<const Item*>(reinterpret_cast<const std::byte*>(this) + at);
  }
};

/// That of the call which the block is running.
template <protocol::ThreadBlock T>
ALLFOLD_HOST_DEVICE const Program& program_of(T& block) {
  return *static_cast<const Program*>(block.workspace().program);
}

}  // namespace allfold::algorithms
