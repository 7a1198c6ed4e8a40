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

void set_peer(RecordedGroup& group, RecordedMessage& message, int peer) {
  const int rank = group.identity.rank;
  message.peer = peer;
  message.number =
      ++group.messages[message.is_send ? std::pair{rank, peer} : std::pair{peer, rank}];
}

}  // namespace

FlightRecord::FlightRecord(const std::shared_ptr<RecordedGroup>& group,
                           const TorchOperation& operation, RecordedCounts counts,
                           Milliseconds timeout, bool is_on_gpu) {
  if (most_recorded == 0) return;
  RecorderRing& ring = per_process<RecorderRing>();
  const std::lock_guard lock(ring.mutex);
  if (ring.calls.size() < most_recorded) ring.calls.emplace_back();
  id_ = ring.next_id++;
  RecordedCall& call = ring.calls[*id_ % most_recorded];
  call.id = *id_;
  if (call.group != group) call.group = group;
  call.counts = counts;
  call.message.reset();
  if (operation.is_message) {
    RecordedMessage& message =
        call.message.emplace(RecordedMessage{operation.type == c10d::OpType::SEND});
    lacks_source_ = !operation.peer;
    if (operation.peer) set_peer(*group, message, *operation.peer);
  }
  call.backend = operation.backend;
  call.name = operation.name;
  note_shapes(call.inputs, operation.inputs);
  note_shapes(call.outputs, operation.outputs);
  call.time_created_ns =
      std::chrono::nanoseconds{std::chrono::system_clock::now().time_since_epoch()}.count();
  call.timeout = timeout;
  call.thread = pthread_self();
  call.is_on_gpu = is_on_gpu;
  call.is_completed = call.is_withdrawn = false;
}

void FlightRecord::set_source(int source) const {
  if (!lacks_source_ || source < 0) return;
  change([&](RecordedCall& call) {
    if (call.message) set_peer(*call.group, *call.message, source);
  });
}

void FlightRecord::complete() const {
  change([](RecordedCall& call) { call.is_completed = true; });
}

void FlightRecord::withdraw() const {
  change([](RecordedCall& call) { call.is_withdrawn = true; });
}

void FlightRecord::change(c10::function_ref<void(RecordedCall&)> edit) const {
  if (!id_) return;
  RecorderRing& ring = per_process<RecorderRing>();
  const std::lock_guard lock(ring.mutex);
  RecordedCall& call = ring.calls[*id_ % most_recorded];
  if (call.id == *id_) edit(call);
}

void start_flight_recorder(std::size_t capacity) { most_recorded = capacity; }

std::vector<RecordedCall> recorded_calls() {
  RecorderRing& ring = per_process<RecorderRing>();
  const std::lock_guard lock(ring.mutex);
  std::vector<RecordedCall> calls = ring.calls;
  std::erase_if(calls, [](const RecordedCall& call) { return call.is_withdrawn; });
  std::ranges::sort(calls, {}, &RecordedCall::id);
  return calls;
}

}  // namespace allfold::pytorch
