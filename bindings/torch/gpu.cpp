// Launching operations on a GPU. gpu_set_up.cpp makes the communicators.
#include "gpu.hpp"

#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>
#include <dlfcn.h>

#include <thread>

#include "allfold/stand_in.hpp"
#include "errors.hpp"
#include "gpu_work.hpp"

namespace allfold::pytorch {
namespace {

/// `c10::Stream` gives no handle before PyTorch 2.11, but this function of its stable ABI does.
Stream current_handle(c10::Device device) {
  using Getter = std::int32_t (*)(std::int32_t, void**);
  static const auto get = reinterpret_cast<Getter>(dlsym(
      dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD), "aoti_torch_get_current_cuda_stream"));
  void* handle = nullptr;
  if (get == nullptr || get(device.index(), &handle) != 0)
    throw CudaError("this build of PyTorch does not tell its current CUDA stream");
  return handle;
}

/// The graph capture that `stream` is part of, or 0.
unsigned long long capture_of(c10::Stream stream) {
  using Query = int (*)(Stream, int* status, unsigned long long* id, void*, void*, void*);
  static const auto query = reinterpret_cast<Query>(
      dlsym(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), "cuStreamGetCaptureInfo_v2"));
  const c10::StreamGuard on_stream(stream);
  int status = 0;
  unsigned long long id = 0;
  query(current_handle(stream.device()), &status, &id, nullptr, nullptr, nullptr);
  return status == 0 ? 0 : id;
}

/// What is put on `later` from now on waits for what is on `earlier`.
void order_streams(c10::Stream earlier, c10::Stream later) {
  c10::Event event(c10::kCUDA);
  event.record(earlier);
  event.block(later);
}

/// The communicator orders its calls across streams, but knows nothing of the copies around them.
void order_copies(GpuComm& comm, const Staging& staging, c10::Stream stream, c10::Stream caller) {
  const std::optional<c10::Stream> latest = std::exchange(comm.latest_stream, stream);
  const bool latest_copies_out = std::exchange(comm.latest_copies_out, staging.has_copies_out());
  if (!latest || *latest == stream || *latest == caller) return;
  if ((latest_copies_out || staging.has_copies_in()) && capture_of(*latest) == capture_of(stream))
    order_streams(*latest, stream);
}

/// A program can wait for a GPU in many ways that the back end does not see. So only a backward
/// pass makes bursts, which end with it.
void note_burst(GpuComm& comm, const TorchOperation& operation) {
  const std::uint64_t burst =
      comm.bursts.add(!operation.async || !is_in_backward_pass(), operation.outputs);
  const bool was_in_burst = std::exchange(comm.is_in_burst, burst != 0);
  if ((burst != 0 || was_in_burst) && !comm.comm.error())
    Adapter::set_burst(comm.comm, burst, current_handle(operation.device()));
}

/// It polls, since a failed call of `comms` may be holding the stream.
void wait_for(c10::Stream stream, GpuComms comms) {
  using namespace std::chrono_literals;
  const Clock::time_point start = Clock::now();
  std::erase_if(comms, [](const auto& each) { return each->has_raised.load(); });
  while (!stream.query()) {
    if (Clock::now() - start < 1ms) {
      std::this_thread::yield();
    } else {
      stop_if_exited();
      raise_failure_of(comms);
      std::this_thread::sleep_for(50us);
    }
  }
}

}  // namespace

GpuComms GpuOperations::communicators() const {
  const std::lock_guard lock(mutex_);
  GpuComms all;
  all.reserve(comms_.size());
  for (const auto& entry : comms_) all.push_back(entry.second);
  return all;
}

WorkPtr GpuOperations::launch(const TorchOperation& operation, const GpuComms& comms,
                              c10::function_ref<std::function<void(Stream)>(Staging&)> prepare) {
  raise_failure_of(comms);
  const c10::Device device = operation.device();
  const c10::DeviceGuard on_device(device);
  const c10::Stream caller = current_stream(device);
  const c10::Stream stream = operation.async ? comms[0]->stream : caller;
  c10::OptionalStreamGuard on_own_stream;
  if (operation.async) {
    order_streams(caller, stream);
    on_own_stream.reset_stream(stream);
  }
  Staging staging(device);
  const std::function<void(Stream)> calls = prepare(staging);
  for (const auto& each : comms) order_copies(*each, staging, stream, caller);
  staging.copy_in();
  calls(current_handle(device));
  staging.copy_out();
  if (!operation.async) return nullptr;
  return c10::make_intrusive<GpuWork>(rank_, operation, comms, staging, caller);
}

WorkPtr GpuOperations::run(const TorchOperation& operation, Prepare prepare) {
  const std::lock_guard launching(launch_mutex_);
  const GpuComms comms = communicators_to(operation.device(), {&everybody, 1});
  GpuComm& all = *comms[0];
  const Milliseconds timeout = effective_timeout(operation.timeout, timeout_);
  if (all.timeout.exchange(timeout) != timeout) all.comm.set_timeout(timeout);
  note_burst(all, operation);
  Calls calls;
  return launch(operation, comms, [&](Staging& staging) {
    calls = prepare(staging);
    return [&](Stream stream) { calls(all.comm, stream); };
  });
}

WorkPtr GpuOperations::exchange(std::span<const GpuMessage> messages) {
  std::vector<int> peers;
  std::vector<at::Tensor> tensors;
  for (const GpuMessage& message : messages) {
    peers.push_back(message.peer);
    tensors.push_back(message.tensor);
  }
  TorchOperation operation{c10d::OpType::COALESCED, "coalesced", tensors, tensors};
  operation.backend = "allfold";
  if (messages.size() == 1) {
    if (peers[0] == rank_) refuse("on a GPU, a message to oneself needs batch_isend_irecv");
    operation.type = messages[0].outgoing ? c10d::OpType::SEND : c10d::OpType::RECV;
    operation.name = messages[0].outgoing ? "send" : "recv";
  }
  const std::lock_guard launching(launch_mutex_);
  const GpuComms comms = communicators_to(operation.device(), peers);
  std::vector<ConstBuffer> buffers;
  const auto calls = [&](Stream stream) {
    allfold::group([&] {
      for (std::size_t i = 0; i < messages.size(); ++i) {
        const int other = place_in_pair(peers[i], rank_);
        const auto [data, count, type] = buffers[i];
        if (messages[i].outgoing) {
          comms[i]->comm.send(buffers[i], other, stream);
        } else {
          comms[i]->comm.recv({const_cast<void*>(data), count, type}, other, stream);
        }
      }
    });
  };
  return launch(operation, comms, [&](Staging& staging) {
    for (const GpuMessage& message : messages) {
      const at::Tensor& tensor = message.tensor;
      buffers.push_back(message.outgoing ? staging.read(tensor) : staging.write(tensor));
    }
    return std::cref(calls);
  });
}

void GpuOperations::synchronize(std::optional<c10::Device> named) {
  const std::lock_guard launching(launch_mutex_);
  if (device_) named = device_;
  if (!named || !named->is_cuda()) return;
  const c10::DeviceGuard on_device(*named);
  wait_for(current_stream(on_device.current_device()), communicators());
  if (const auto found = comms_.find(everybody); found != comms_.end()) {
    wait_for(found->second->stream, communicators());
    if (found->second->latest_copies_out) wait_for(*found->second->latest_stream, communicators());
    found->second->comm.synchronize();
  }
}

void GpuOperations::release_streams() const {
  for (const auto& each : communicators()) each->comm.hold_failed_calls(nullptr);
}

void GpuOperations::set_timeout(Milliseconds timeout) {
  timeout_ = timeout;
  for (const auto& each : communicators()) {
    each->comm.set_timeout(timeout);
    each->timeout = timeout;
  }
}

void GpuOperations::abort() const {
  for (const auto& each : communicators()) each->comm.abort();
}

void GpuOperations::destroy() const {
  release_streams();
  for (const auto& each : communicators()) each->comm.destroy();
}

}  // namespace allfold::pytorch
