// The way from an operation to the CPU or the GPU. group_life.cpp has a group's beginning and end.
#include "backend.hpp"

#include <numeric>

#include "comms_range.hpp"
#include "errors.hpp"
#include "failure_watch.hpp"

namespace allfold::pytorch {

int AllfoldBackend::checked_rank(const char* name, std::int64_t rank) const {
  if (rank < 0 || rank >= size_) refuse(name, " is ", rank, ", but the ranks are 0 to ", size_ - 1);
  return static_cast<int>(rank);
}

template <class Issue>
WorkPtr AllfoldBackend::in_batch(const Issue& issue) {
  survive_exit();
  translating([&] { owner_.check(); });
  try {
    WorkPtr work = issue();
    if (CoalescedBatch* batch = work ? batches_.own() : nullptr) batch->started.push_back(work);
    return work;
  } catch (...) {
    stop_if_exited();
    // Python never ends a batch that an exception has interrupted.
    batches_.close();
    std::rethrow_exception(translate(std::current_exception()));
  }
}

WorkPtr AllfoldBackend::run(TorchOperation operation, Prepare prepare) {
  operation.backend = name();
  operation.sequence_number = ++sequence_number_;
  const CommsRange comms_range(identity(), operation);
  // The work of an asynchronous operation is its own range.
  at::RecordFunction range(at::RecordScope::USER_SCOPE);
  if (range.isActive() && !operation.async) {
    const std::vector<c10::IValue> inputs(operation.inputs.begin(), operation.inputs.end());
    // Gloo runs every call on a thread, so profiles show each as asynchronous.
    if (is_gloo_) range._setAsync();
    range.before(operation.title(), &inputs);
  }
  return in_batch([&]() -> WorkPtr {
    allocator_->trim();
    const FlightRecord entry = record(operation);
    try {
      if (is_on_gpu(operation.device())) return gpu_->run(operation, prepare);
      return run_on_cpu(operation, prepare, entry);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::invalid_argument) throw;
      // The other ranks may give this number to the call that takes its place.
      std::uint64_t latest = operation.sequence_number;
      if (sequence_number_.compare_exchange_strong(latest, latest - 1)) entry.withdraw();
      throw;
    }
  });
}

WorkPtr AllfoldBackend::run_on_cpu(const TorchOperation& operation, Prepare prepare,
                                   const FlightRecord& entry) {
  Staging staging = Staging::on_host(operation.device());
  Calls calls = prepare(staging);
  if (operation.async && !operation.is_composite) messages_->check_arguments(calls);
  // On a communicator that has failed, the call fails at once.
  const bool is_urgent = !operation.async || collectives_->communicator().error();
  if (is_urgent && collectives_->try_run(staging, calls, operation.timeout)) {
    entry.complete();
    if (!is_gloo_) return nullptr;
    const auto done =
        c10::make_intrusive<CollectiveWork>(rank_, operation, Staging(c10::kCPU), nullptr);
    done->end(nullptr);
    return done;
  }
  const auto work =
      c10::make_intrusive<CollectiveWork>(rank_, operation, std::move(staging), std::move(calls));
  work->record = entry;
  collectives_->push(work);
  if (!operation.async) work->wait(kNoTimeout);
  return operation.async || is_gloo_ ? work : nullptr;
}

void AllfoldBackend::identify(GroupIdentity identity) {
  std::call_once(is_identified_, [&] {
    static std::atomic<std::uint64_t> groups{0};
    identity.id = groups++;
    identity.rank = rank_;
    const std::string label = identity.label();
    if (!label.empty()) {
      collectives_->communicator().set_name(label);
      messages_->communicator().set_name(label + " messages");
      gpu_->set_name(label);
    }
    recorded_group_ = std::make_shared<RecordedGroup>(RecordedGroup{std::move(identity)});
    watch_for_failure(gpu_);
    has_identity_ = true;
  });
}

std::shared_ptr<const Communicator> AllfoldBackend::communicator_for(c10::Device device) const {
  if (!is_on_gpu(device)) return {collectives_, &collectives_->communicator()};
  const std::shared_ptr<GpuComm> on_gpu = gpu_->for_collectives();
  return {on_gpu, on_gpu ? &on_gpu->comm : nullptr};
}

const GroupIdentity& AllfoldBackend::identity() {
  if (!has_identity_) {
    Sizes ranks(size_);
    std::iota(ranks.begin(), ranks.end(), 0);
    identify({getGroupUid(), getGroupDesc(), std::move(ranks), true});
  }
  return recorded_group_->identity;
}

/// After `identity`.
FlightRecord AllfoldBackend::record(const TorchOperation& operation) {
  RecordedCounts counts{sequence_number_, message_number_};
  (operation.is_message ? counts.messages : counts.collectives) = operation.sequence_number;
  return {recorded_group_, operation, counts, effective_timeout(operation.timeout, timeout_),
          is_on_gpu(operation.device())};
}

WorkPtr AllfoldBackend::transfer(c10d::OpType type, Tensors& tensors, int peer, int tag) {
  return in_batch([&]() -> WorkPtr {
    const at::Tensor& tensor = only(tensors);
    const bool is_send = type == c10d::OpType::SEND;
    const bool is_from_any = type == c10d::OpType::RECVANYSOURCE;
    if (!is_from_any) checked_rank("the peer", peer);
    if (is_from_any && is_on_gpu(tensor.device()))
      refuse("a receive on a GPU must name its source");
    const char* const kind = is_send ? "send" : is_from_any ? "recvAnySource" : "recv";
    TorchOperation operation{type, kind, tensor, tensor};
    if (!is_from_any) operation.peer = peer;
    operation.backend = name();
    operation.is_message = true;
    operation.sequence_number = ++message_number_;
    const CommsRange comms_range(identity(), operation);
    if (is_on_gpu(tensor.device())) {
      record(operation);
      const GpuMessage message{tensor, peer, is_send};
      CoalescedBatch* const batch = batches_.own();
      if (batch == nullptr) return gpu_->exchange({&message, 1});
      batch->waiting.push_back(message);
      return nullptr;
    }
    const auto work = c10::make_intrusive<MessageWork>(rank_, operation, peer, tag);
    work->record = record(operation);
    messages_->start(work);
    return work;
  });
}

WorkPtr AllfoldBackend::send(Tensors& tensors, int peer, int tag) {
  return transfer(c10d::OpType::SEND, tensors, peer, tag);
}

WorkPtr AllfoldBackend::recv(Tensors& tensors, int peer, int tag) {
  return transfer(c10d::OpType::RECV, tensors, peer, tag);
}

WorkPtr AllfoldBackend::recvAnysource(Tensors& tensors, int tag) {
  return transfer(c10d::OpType::RECVANYSOURCE, tensors, MessageWork::any_source, tag);
}

void AllfoldBackend::startCoalescing() { batches_.open(); }

WorkPtr AllfoldBackend::exchange_batch(std::span<const GpuMessage> messages) {
  Tensors sent, received;
  if (at::hasCallbacks()) {
    for (const GpuMessage& each : messages)
      (each.outgoing ? sent : received).push_back(each.tensor);
  }
  TorchOperation whole{c10d::OpType::COALESCED, "coalesced", sent, received};
  whole.is_message = true;
  whole.sequence_number = message_number_;
  const CommsRange comms_range(identity(), whole);
  return in_batch([&] { return gpu_->exchange(messages); });
}

WorkPtr AllfoldBackend::endCoalescing() {
  CoalescedBatch batch = batches_.close();
  if (!batch.waiting.empty()) batch.started.push_back(exchange_batch(batch.waiting));
  if (batch.started.size() == 1) return batch.started[0];
  return c10::make_intrusive<JointWork>(rank_, std::move(batch.started));
}

at::Tensor AllfoldBackend::allocateTensor(long size, at::TensorOptions options) {
  // Under Gloo's name, no peer sees a GPU's memory.
  if (is_gloo_ && options.device().is_cuda()) return at::empty({size}, options);
  return translating([&] { return allocator_->allocate(size, options); });
}

}  // namespace allfold::pytorch
