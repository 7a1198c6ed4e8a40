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

void StampReader::collect(std::span<const protocol::WaitRecord> marks) {
  later_marks_.insert(later_marks_.end(), marks.begin(), marks.end());
  while (const auto record = ring()->take(position_)) {
    const auto time = static_cast<std::int64_t>(record->time);
    for (; !later_marks_.empty() && later_marks_.front().end <= record->time;
         later_marks_.pop_front())
      marks_.add(later_marks_.front());
    if (record->is_end == 0) {
      if (record->collective != 0) tracer_.skip_to(record->collective);
      open_[record->call] = {tracer_.begin(record->call, record->signature, record->bytes,
                                           time + offset_, record->is_replayed != 0),
                             time, marks_.place_of(record->collective != 0 ? record->mark : 0)};
    } else if (const auto begun = open_.extract(record->call)) {
      const OpenCall& call = begun.mapped();
      tracer_.end(call.record, time + offset_, record->has_failed != 0,
                  tracer_.burst_waits().hidden(call.place, call.began, time));
    }
  }
}

}  // namespace allfold::gpu
