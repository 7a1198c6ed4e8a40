#include "flight_recorder.hpp"

#include <mutex>

#include "background.hpp"

namespace allfold::pytorch {
namespace {

std::size_t most_recorded = 0;

/// Call `id` is at `id % most_recorded`.
struct RecorderRing {
  std::mutex mutex;
  std::vector<RecordedCall> calls;
  std::uint64_t next_id = 0;
};

void note_shapes(RecordedTensors& recorded, at::TensorList tensors) {
  recorded.clear();
  for (const at::Tensor& tensor : tensors) {
    recorded.append({static_cast<std::int64_t>(tensor.scalar_type()), tensor.dim()});
    recorded.append(tensor.sizes().begin(), tensor.sizes().end());
  }
}

}  // namespace

FlightRecord::FlightRecord(const std::shared_ptr<const RecordedGroup>& group,
                           const TorchOperation& operation, Milliseconds timeout) {
  if (most_recorded == 0) return;
  RecorderRing& ring = per_process<RecorderRing>();
  const std::lock_guard lock(ring.mutex);
  if (ring.calls.size() < most_recorded) ring.calls.emplace_back();
  id_ = ring.next_id++;
  RecordedCall& call = ring.calls[*id_ % most_recorded];
  call.id = *id_;
  if (call.group != group) call.group = group;
  call.sequence_number = operation.sequence_number;
  call.backend = operation.backend;
  call.name = operation.name;
  note_shapes(call.inputs, operation.inputs);
  note_shapes(call.outputs, operation.outputs);
  call.time_created_ns =
      std::chrono::nanoseconds{std::chrono::system_clock::now().time_since_epoch()}.count();
  call.timeout = timeout;
  call.thread = pthread_self();
  call.is_finished = false;
}

void FlightRecord::finish() const {
  if (!id_) return;
  RecorderRing& ring = per_process<RecorderRing>();
  const std::lock_guard lock(ring.mutex);
  RecordedCall& call = ring.calls[*id_ % most_recorded];
  if (call.id == *id_) call.is_finished = true;
}

void start_flight_recorder(std::size_t capacity) { most_recorded = capacity; }

std::vector<RecordedCall> recorded_calls() {
  RecorderRing& ring = per_process<RecorderRing>();
  const std::lock_guard lock(ring.mutex);
  std::vector<RecordedCall> calls = ring.calls;
  std::ranges::sort(calls, {}, &RecordedCall::id);
  return calls;
}

}  // namespace allfold::pytorch
