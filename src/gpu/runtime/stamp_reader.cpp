#include "gpu/runtime/stamp_reader.hpp"

#include <algorithm>
#include <limits>

#include "gpu/launch/launcher.hpp"
#include "gpu/memory/deferred_free.hpp"
#include "util/process.hpp"

namespace allfold::gpu {

StampReader::StampReader(health::Tracer& tracer, const GpuDevice& gpu,
                         protocol::DeviceProgress& progress)
    : tracer_(tracer), ring_(allocate_pinned(gpu, sizeof(algorithms::StampRing))) {
  // All communicators on a GPU use the first measurement, so that they drift alike.
  const std::int64_t measured = measure_offset(gpu, progress);
  auto& [mutex, offsets] = per_process<Guarded<std::map<const GpuDevice*, std::int64_t>>>();
  const std::lock_guard lock(mutex);
  offset_ = offsets.try_emplace(&gpu, measured).first->second;
}

std::int64_t StampReader::measure_offset(const GpuDevice& gpu, protocol::DeviceProgress& progress) {
  algorithms::Stamp stamp{{}, ring(), &progress};
  void* arguments[] = {&stamp};
  std::int64_t offset = std::numeric_limits<std::int64_t>::max();
  for (int attempt = 0; attempt < 4; ++attempt) {
    launch_plainly(stamp_kernel(), 1, 1, arguments, gpu.own_stream());
    check(cudaStreamSynchronize(gpu.own_stream()), "read the GPU's clock");
    while (const auto record = ring()->take(position_))
      offset = std::min(offset, now_nanoseconds() - static_cast<std::int64_t>(record->time));
  }
  return offset;
}

void StampReader::collect() {
  while (const auto record = ring()->take(position_)) {
    const std::int64_t time = static_cast<std::int64_t>(record->time) + offset_;
    if (record->is_end == 0) {
      if (record->collective != 0) tracer_.skip_to(record->collective);
      open_[record->call] = {tracer_.begin(record->call, record->signature, record->bytes, time,
                                           record->is_replayed != 0),
                             time};
    } else if (const auto begun = open_.extract(record->call)) {
      const std::uint32_t burst = is_point_to_point(record->signature.kind()) ? 0 : record->burst;
      tracer_.end(begun.mapped().record, time, record->has_failed != 0,
                  tracer_.burst_waits().repeated(burst, record->call, time - begun.mapped().began));
    }
  }
}

}  // namespace allfold::gpu
