// How the warps that share a row swap their partial results, one for each *segment* of it. Within a
// block they use shared memory. Between channels, each travels in a word with a flag, which its
// reader clears for the next call.
#pragma once

#include <cstdint>

#include "gpu/device/algorithms/norm_task.hpp"
#include "gpu/device/protocol/short_hops.hpp"

namespace allfold::algorithms {

enum class RowPartial : std::uint8_t { squares, magnitude };

/// All threads of a block make the same calls.
template <protocol::ThreadBlock T>
class RowPartials {
 public:
  /// The block is at `position` among the channels that share `row`, of `row_bytes`.
  ALLFOLD_HOST_DEVICE RowPartials(T& block, const NormTask& fused, std::uint32_t row_bytes, int row,
                                  int position)
      : block_(block),
        fused_(fused),
        row_bytes_(row_bytes),
        first_channel_(row * fused.row_channels),
        channel_(first_channel_ + position),
        thread_(block.thread()) {}

  [[nodiscard]] ALLFOLD_HOST_DEVICE int channel() const { return channel_; }

  /// Gives the row's channels the `bits` of the warp's segment, in which this thread has the vector
  /// at `offset`. A barrier must follow.
  ALLFOLD_HOST_DEVICE void post(RowPartial kind, std::uint32_t offset, std::uint32_t bits) {
    const std::uint32_t segment = offset / segment_bytes;
    const auto position = static_cast<int>(lane());
    if (segment * segment_bytes >= row_bytes_ || position >= fused_.row_channels) return;
    if (is_split()) {
      block_.write(word(first_channel_ + position, kind, segment), std::uint64_t{1} << 32U | bits);
    } else {
      in_block(kind, segment) = bits;
    }
  }

  /// Lane i gets the bits of segment i, or else 0.
  ALLFOLD_HOST_DEVICE std::uint32_t await(RowPartial kind) {
    if (lane() * segment_bytes >= row_bytes_) return 0;
    if (!is_split()) return in_block(kind, lane());
    const std::uint64_t& own = word(channel_, kind, lane());
    std::uint64_t value = 0;
    if (!protocol::wait_briefly<T>([&] { return (value = block_.read(own)) != 0; })) [[unlikely]]
      has_all_ &= (value = await_word(block_, fused_.task.at, own)) != 0;
    return static_cast<std::uint32_t>(value);
  }

  /// False if a wait has given up.
  ALLFOLD_HOST_DEVICE bool end() {
    if (!is_split()) return true;
    if (!block_.sync_all(has_all_)) [[unlikely]]
      return false;
    if (thread_ >= T::warp_lanes) return true;
    for (const RowPartial kind : {RowPartial::squares, RowPartial::magnitude})
      block_.write(word(channel_, kind, thread_), 0);
    return true;
  }

 private:
  static constexpr std::uint32_t segment_bytes = T::warp_lanes * sizeof(protocol::Vector);

  [[nodiscard]] ALLFOLD_HOST_DEVICE bool is_split() const { return fused_.row_channels > 1; }
  [[nodiscard]] ALLFOLD_HOST_DEVICE std::uint32_t lane() const { return thread_ % T::warp_lanes; }
  ALLFOLD_HOST_DEVICE static std::uint32_t index_of(RowPartial kind, std::uint32_t segment) {
    return static_cast<std::uint32_t>(kind) * plan::most_row_segments + segment;
  }
  [[nodiscard]] ALLFOLD_HOST_DEVICE std::uint64_t& word(int channel, RowPartial kind,
                                                        std::uint32_t segment) const {
    return fused_.partials[channel * 2 * plan::most_row_segments + index_of(kind, segment)];
  }
  [[nodiscard]] ALLFOLD_HOST_DEVICE std::uint32_t& in_block(RowPartial kind,
                                                            std::uint32_t segment) const {
    return block_.row_partials()[index_of(kind, segment)];
  }

  ALLFOLD_OUT_OF_LINE static std::uint64_t await_word(T block, const protocol::Endpoint& at,
                                                      const std::uint64_t& own) {
    std::uint64_t value = 0;
    protocol::wait_for(block, at, at.rank, [&] { return (value = block.read(own)) != 0; });
    return value;
  }

  T& block_;
  const NormTask& fused_;
  std::uint32_t row_bytes_;
  int first_channel_, channel_;
  std::uint32_t thread_;
  bool has_all_ = true;
};

}  // namespace allfold::algorithms
