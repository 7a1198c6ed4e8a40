// A call's schedule (plan/schedule.hpp) as a kernel takes it. A lone thread runs slowly, so the
// host has grouped the operations into steps, and a block's threads work out all addresses side by
// side.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/device/protocol/proxy.hpp"
#include "plan/schedule.hpp"

namespace allfold::algorithms {

enum class StepKind : std::uint8_t { copies, fold, transfers, hop, wait };

/// One operation, or several copies or transfers in a row.
struct alignas(16) ProgramStep {
  [[nodiscard]] constexpr bool blocks() const { return kind >= StepKind::hop; }

  /// Its operations' buffers, end to end.
  std::uint32_t first_buffer;
  std::uint32_t buffers;
  /// The bytes of its longest copy.
  std::uint32_t longest;
  StepKind kind;
  /// How many of the chunk's hops come before it.
  std::uint8_t hops_before;
};

/// A `plan::BufferRef`, with all that its operation says about it.
struct ProgramBuffer {
  plan::Length length;
  std::uint64_t offset;
  std::uint32_t staged_at;
  /// The rank of this host whose memory it is, or the other end of a transfer.
  std::uint16_t rank;
  /// It is never `staging`, for which the rank's own `staged` memory stands.
  plan::BufferKind kind : 4;
  /// Which of the chunk's hops publishes it, counted from 1.
  std::uint8_t hop : 4;
  std::uint8_t width : 4;
  bool partial : 1;
  bool is_offer : 1;
  bool is_sent : 1;
};

/// Such a buffer in one chunk.
struct alignas(16) PlacedBuffer {
  std::byte* data;
  std::uint32_t bytes;
  bool partial;
};

/// The steps follow it, and then the other lists. Its task has the call's route and peer as the
/// communicator numbers them, and a channel for each lane.
struct alignas(16) Program {
  protocol::ProxyEndpoint proxy;
  std::uint32_t chunks;
  /// A chunk's share of the longest piece.
  std::uint32_t step_bytes;
  std::uint32_t steps, buffers;
  /// How many of the steps block.
  std::uint32_t waits;
  /// If not 0, a block that comes to this step will wait for nobody again in this kernel.
  std::uint32_t early_start_at;
  /// From this structure's start, or 0 for a list that is left out: the `ProgramBuffer`s; in an
  /// uneven all-to-all, the communicator's numbers for the ranks of this host; and where each of
  /// those has this rank's input, if that is not staged.
  std::uint32_t buffers_at, members_at, inputs_at;
  /// As in `FoldRule`.
  std::uint16_t leaves;
  DataType result_type;
  /// The call's blocks have the slots from this one on.
  std::uint8_t first_slot;
  bool uses_network_on_gpu;
};

/// What a block keeps in its workspace while it runs a program. There it costs no registers.
struct ProgramWorkspace {
  static constexpr std::uint32_t most_placed = 256;
  static constexpr std::uint32_t most_list_bytes = 10 << 10;

  template <class Item>
  [[nodiscard]] ALLFOLD_HOST_DEVICE const Item& item(std::uint32_t list_at,
                                                     std::uint32_t index) const {
    return reinterpret_cast<const Item*>(start + list_at)[index];
  }

  Program program;
  /// A copy of its lists, if they fit.
  std::byte lists[most_list_bytes];
  /// Where the program is, with its lists.
  const std::byte* start;
  /// This is block `index` of `blocks`.
  int index, blocks;
  /// In block 0 of the call's first kernel: how many such calls have begun.
  std::uint64_t begun;
  /// A run of the program's buffers.
  PlacedBuffer placed[most_placed];
};
static_assert(sizeof(ProgramWorkspace) <= sizeof(protocol::Workspace::unpacked));

/// A program's hops carry no packets, so it has the room in which those are unpacked.
template <protocol::ThreadBlock T>
ALLFOLD_HOST_DEVICE ProgramWorkspace& program_workspace(T& block) {
  return *reinterpret_cast<ProgramWorkspace*>(block.workspace().unpacked);
}

}  // namespace allfold::algorithms
