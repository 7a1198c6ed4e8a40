// The host's side of one communicator's ready marks (gpu/device/protocol/wait_log.hpp).
#pragma once

#include <cstdint>
#include <vector>

#include "core/burst.hpp"
#include "gpu/device/protocol/wait_log.hpp"

namespace allfold::gpu {

/// It keeps those of the latest burst.
class ReadyMarks {
 public:
  void add(const protocol::WaitRecord& record) {
    // Each replay of a graph repeats its numbers, and is a burst of its own.
    if (record.source.burst != burst_ || record.source.mark != first_ + times_.size()) {
      burst_ = record.source.burst;
      first_ = record.source.mark;
      times_.clear();
      ++bursts_;
    }
    times_.push_back(static_cast<std::int64_t>(record.end));
  }

  /// For a call with this `Endpoint::mark`, on the GPU's clock.
  [[nodiscard]] BurstPlace place_of(std::uint32_t mark) const {
    const std::uint32_t index = mark - first_;
    return mark != 0 && index < times_.size() ? BurstPlace{bursts_, times_[index]} : BurstPlace{};
  }

 private:
  std::uint32_t burst_ = 0;
  std::uint32_t first_ = 0;
  std::uint64_t bursts_ = 0;
  std::vector<std::int64_t> times_;
};

}  // namespace allfold::gpu
