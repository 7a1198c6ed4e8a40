#include "gpu.hpp"

#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>
#include <dlfcn.h>

#include <thread>

#include "errors.hpp"
#include "gpu_work.hpp"
#include "unhandled.hpp"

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

/// Where `rank` is in the communicator of itself and `other`.
int place_in_pair(int rank, int other) { return rank > other ? 1 : 0; }

/// Why `host` has failed, or has lost one of `peers`. A negative one stands for all.
std::optional<Error> loss_among(const Communicator& host, std::span<const int> peers) {
  try {
    for (const int lost : host.lost_ranks()) {
      if (std::ranges::any_of(peers, [&](int peer) { return peer < 0 || peer == lost; }))
        static_cast<void>(host.has_message(lost));
    }
  } catch (const Error& error) {
    return error;
  }
  return host.error();
}

/// It polls, since a failed call of `links` may be holding the stream.
void wait_for(c10::Stream stream, GpuLinks links) {
  using namespace std::chrono_literals;
  const auto start = std::chrono::steady_clock::now();
  std::erase_if(links, [](const auto& link) { return link->has_raised.load(); });
  while (!stream.query()) {
    if (std::chrono::steady_clock::now() - start < 1ms) {
      std::this_thread::yield();
    } else {
      raise_failure_of(links);
      std::this_thread::sleep_for(50us);
    }
  }
}

}  // namespace

GpuLinks Gpu::links() const {
  const std::lock_guard lock(mutex_);
  GpuLinks all;
  all.reserve(links_.size());
  for (const auto& entry : links_) all.push_back(entry.second);
  return all;
}

void Gpu::set_up(c10::Device device, std::span<const int> peers) {
  if (!host_) throw UsageError("this process group has been destroyed");
  const Options options{Device::cuda(device.index()), seat_.timeout.load()};
  std::map<int, std::shared_ptr<GpuLink>> fresh;
  const auto add = [&](int peer) {
    const auto link = std::make_shared<GpuLink>(
        c10::impl::getDeviceGuardImpl(c10::kCUDA)->getStreamFromGlobalPool(device));
    if (peer == everybody) {
      link->comm = Communicator(seat_.size, seat_.rank, seat_.id_for("cuda"), options);
    } else {
      const auto [low, high] = std::minmax(seat_.rank, peer);
      link->comm = Communicator(low == high ? 1 : 2, place_in_pair(seat_.rank, peer),
                                seat_.id_for(c10::str("cuda/", low, "-", high)), options);
      link->note =
          c10::str(" (here rank 0 is the group's rank ", low, ", and rank 1 its rank ", high, ")");
    }
    fresh.emplace(peer, link);
  };
  // A set-up cannot see that a rank which never came has died, but the CPU's communicator can.
  std::optional<Error> cause;
  const auto watch = [&](const std::stop_token& stop) {
    // A rank may also have died just after it finished the set-up, which then ends here too.
    for (int looks = 0; looks < 40; looks += cause ? 1 : 0) {
      std::this_thread::sleep_for(Milliseconds{5});
      if (stop.stop_requested()) return;
      if (!cause) cause = loss_among(host_, peers);
    }
    for (const auto& entry : fresh) entry.second->comm.abort();
  };
  try {
    std::jthread watcher;
    allfold::group([&] {
      for (const int peer : peers) {
        if (!links_.contains(peer) && !fresh.contains(peer)) add(peer);
      }
      watcher = std::jthread(watch);
    });
  } catch (const Error&) {
    if (cause) cause->raise();
    const std::string note = fresh.size() == 1 ? fresh.begin()->second->note : "";
    std::rethrow_exception(translate(std::current_exception(), note));
  }
  for (const auto& entry : fresh) entry.second->comm.hold_failed_calls(adapters::watch_unhandled());
  const std::lock_guard lock(mutex_);
  device_ = device;
  links_.merge(fresh);
}

GpuLinks Gpu::links_to(c10::Device device, std::span<const int> peers) {
  if (device_ && device != *device_)
    refuse("a tensor is on ", device, ", but this rank uses ", *device_, " in this group");
  if (!std::ranges::all_of(peers, [&](int peer) { return links_.contains(peer); }))
    set_up(device, peers);
  GpuLinks found;
  found.reserve(peers.size());
  for (const int peer : peers) found.push_back(links_.at(peer));
  return found;
}

void Gpu::connect(c10::Device device) {
  const std::lock_guard turn(turn_);
  links_to(device, {&everybody, 1});
}

bool Gpu::is_connected() const {
  const std::lock_guard lock(mutex_);
  return links_.contains(everybody);
}

void Gpu::take_over(Gpu& old, std::span<const int> exclude) {
  const std::lock_guard turn(old.turn_);
  if (!old.is_connected()) return;
  GpuLink& before = *old.links_.at(everybody);
  const auto link = std::make_shared<GpuLink>(before.stream);
  // The CPU's communicator has settled who carries on.
  link->comm =
      before.comm.shrink(exclude, {.timeout = seat_.timeout.load()}, {.require_majority = false});
  if (link->comm.size() != seat_.size)
    throw PeerLostError("shrink: another rank was lost meanwhile");
  link->comm.hold_failed_calls(adapters::watch_unhandled());
  const std::lock_guard lock(mutex_);
  device_ = old.device_;
  links_.emplace(everybody, link);
}

WorkPtr Gpu::launch(const Operation& operation, const GpuLinks& links,
                    c10::function_ref<void(Staging&, Stream)> calls) {
  raise_failure_of(links);
  const c10::Device device = operation.device();
  const c10::DeviceGuard on_device(device);
  c10::OptionalStreamGuard on_own_stream;
  if (operation.async) {
    c10::Event ready(c10::kCUDA);
    ready.record(current_stream(device));
    ready.block(links[0]->stream);
    on_own_stream.reset_stream(links[0]->stream);
  }
  Staging staging(device);
  calls(staging, current_handle(device));
  staging.write_back();
  if (!operation.async) return nullptr;
  return c10::make_intrusive<GpuWork>(seat_.rank, operation, links, std::move(staging));
}

WorkPtr Gpu::run(const Operation& operation, Calls calls) {
  const std::lock_guard turn(turn_);
  const GpuLinks links = links_to(operation.device(), {&everybody, 1});
  links[0]->use_timeout(operation.timeout);
  return launch(operation, links,
                [&](Staging& staging, Stream stream) { calls(links[0]->comm, staging, stream); });
}

WorkPtr Gpu::exchange(std::span<const Message> messages) {
  std::vector<int> peers;
  std::vector<at::Tensor> tensors;
  for (const Message& message : messages) {
    peers.push_back(message.peer);
    tensors.push_back(message.tensor);
  }
  Operation operation{c10d::OpType::COALESCED, "allfold:coalesced", tensors, tensors};
  if (messages.size() == 1) {
    if (peers[0] == seat_.rank) refuse("on a GPU, a message to oneself needs batch_isend_irecv");
    operation.type = messages[0].outgoing ? c10d::OpType::SEND : c10d::OpType::RECV;
    operation.title = messages[0].outgoing ? "allfold:send" : "allfold:recv";
  }
  const std::lock_guard turn(turn_);
  const GpuLinks links = links_to(operation.device(), peers);
  return launch(operation, links, [&](Staging& staging, Stream stream) {
    allfold::group([&] {
      for (std::size_t i = 0; i < messages.size(); ++i) {
        const int other = place_in_pair(peers[i], seat_.rank);
        if (messages[i].outgoing) {
          links[i]->comm.send(staging.read(tensors[i]), other, stream);
        } else {
          links[i]->comm.recv(staging.write(tensors[i]), other, stream);
        }
      }
    });
  });
}

void Gpu::synchronize(std::optional<c10::Device> named) {
  const std::lock_guard turn(turn_);
  if (device_) named = device_;
  if (!named || !named->is_cuda()) return;
  const c10::DeviceGuard on_device(*named);
  wait_for(current_stream(on_device.current_device()), links());
  if (const auto found = links_.find(everybody); found != links_.end()) {
    wait_for(found->second->stream, links());
    found->second->comm.synchronize();
  }
}

void Gpu::release_streams() const {
  for (const auto& link : links()) link->comm.hold_failed_calls(nullptr);
}

}  // namespace allfold::pytorch
