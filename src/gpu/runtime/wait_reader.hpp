// The host's side of a rank's wait log (gpu/device/protocol/wait_log.hpp).
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "gpu/device/protocol/wait_log.hpp"
#include "gpu/runtime/gpu.hpp"
#include "gpu/runtime/ready_marks.hpp"
#include "health/burst_waits.hpp"
#include "health/team.hpp"

namespace allfold::gpu {

class SharedWaitLog;

/// One thread at a time may call it.
class WaitReader {
 public:
  /// `gpu` must be current. Where eager calls `meet_on_host`, only replays are counted here.
  WaitReader(const health::Team& team, const GpuDevice& gpu, std::uint32_t first_epoch,
             bool meet_on_host);
  WaitReader(const WaitReader&) = delete;
  WaitReader& operator=(const WaitReader&) = delete;
  ~WaitReader();

  /// For `Endpoint::key`.
  [[nodiscard]] std::uint32_t* key() const;
  [[nodiscard]] protocol::ReadyMark ready_mark(std::uint32_t burst, std::uint32_t number) const;
  /// Hands the new records to the rank's counters, and returns those of this communicator's ready
  /// marks. It does not call CUDA.
  std::vector<protocol::WaitRecord> collect();

 private:
  /// Several threads of a kernel log the same wait, each up to its own peer's arrival.
  struct MergedWaits {
    /// Returns what the record adds.
    std::int64_t add(const protocol::WaitRecord& record);

    std::uint64_t until = 0;
  };

  /// The waits in the collectives of one of the rank's communicators.
  struct CollectiveWaits {
    /// Moves the record's beginning past what does not count.
    void trim(protocol::WaitRecord& record);

    MergedWaits merged;
    ReadyMarks marks;
    health::BurstWaits bursts;
  };

  void take(protocol::WaitRecord record);
  void flush();

  const health::Team& team_;
  health::Counters& counters_;
  const bool meet_on_host_;
  std::uint32_t index_ = 0;
  std::shared_ptr<SharedWaitLog> log_;
  std::uint64_t position_ = 0;
  MergedWaits all_;
  /// By `WaitSource::key_index`.
  std::array<CollectiveWaits, protocol::wait_log_keys> collectives_;
  /// The waits in the collective with this key, and before it, that have yet to be counted.
  std::uint32_t key_ = 0;
  std::int64_t waited_ = 0;
  std::int64_t held_up_ = 0;
};

}  // namespace allfold::gpu
