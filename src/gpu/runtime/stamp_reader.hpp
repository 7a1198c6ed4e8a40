// The host's side of a traced rank's stamps (gpu/device/algorithms/observation.hpp).
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <span>

#include "gpu/device/algorithms/observation.hpp"
#include "gpu/runtime/gpu.hpp"
#include "gpu/runtime/ready_marks.hpp"
#include "health/tracer.hpp"

namespace allfold::gpu {

/// One thread at a time may call it.
class StampReader {
 public:
  /// `gpu` must be current.
  StampReader(health::Tracer& tracer, const GpuDevice& gpu, protocol::DeviceProgress& progress);

  [[nodiscard]] algorithms::StampRing* ring() const {
    return reinterpret_cast<algorithms::StampRing*>(ring_.get());
  }
  /// Hands the new stamps to the tracer. `marks` are the new ones of the wait log. It does not call
  /// CUDA.
  void collect(std::span<const protocol::WaitRecord> marks);

 private:
  /// A call that has begun and not ended.
  struct OpenCall {
    /// From `Tracer::begin`.
    std::uint64_t record;
    /// Both are on the GPU's clock.
    std::int64_t began;
    BurstPlace place;
  };

  std::int64_t measure_offset(const GpuDevice& gpu, protocol::DeviceProgress& progress);

  health::Tracer& tracer_;
  std::shared_ptr<std::byte> ring_;
  std::uint64_t position_ = 0;
  /// The host's time less the GPU's.
  std::int64_t offset_;
  /// Those that are later than the stamps so far, and the others.
  std::deque<protocol::WaitRecord> later_marks_;
  ReadyMarks marks_;
  /// By number.
  std::map<std::uint64_t, OpenCall> open_;
};

}  // namespace allfold::gpu
