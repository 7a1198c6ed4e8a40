// The host's side of one communicator's ready marks (gpu/device/protocol/wait_log.hpp).
#pragma once

#include <cstdint>
#include <map>

#include "core/burst.hpp"
#include "gpu/device/protocol/wait_log.hpp"

namespace allfold::gpu {

/// It keeps those of the latest burst.
class ReadyMarks {
 public:
  void add(const protocol::WaitRecord& record) {
    // Each replay of a graph repeats its numbers, and is a burst of its own.
    if (record.source.burst != burst_ || times_.contains(record.source.mark)) {
      burst_ = record.source.burst;
      times_.clear();
      ++bursts_;
    }
    times_[record.source.mark] = static_cast<std::int64_t>(record.end);
  }

  /// For a call with this `Endpoint::mark`, on the GPU's clock.
  [[nodiscard]] BurstPlace place_of(std::uint32_t mark) const {
    const auto found = times_.find(mark);
    return mark != 0 && found != times_.end() ? BurstPlace{bursts_, found->second} : BurstPlace{};
  }

 private:
  std::uint32_t burst_ = 0;
  std::uint64_t bursts_ = 0;
  /// By number. Those of several streams come in any order.
  std::map<std::uint32_t, std::int64_t> times_;
};

}  // namespace allfold::gpu
