// Making a group's communicators on a GPU, and ending their calls at exit.
#include <cstring>
#include <thread>

#include "allfold/stand_in.hpp"
#include "bootstrap.hpp"
#include "errors.hpp"
#include "gpu.hpp"
#include "unhandled.hpp"

namespace allfold::pytorch {
namespace {

constexpr Tag group_id_tag = Tag{1} << 32;
constexpr Tag pair_id_tag = group_id_tag + 1;

struct GpuCommRegistry {
  std::mutex mutex;
  std::vector<std::weak_ptr<GpuComm>> comms;
};

/// Once its set-up has succeeded.
void put_into_service(const std::shared_ptr<GpuComm>& made) {
  made->comm.hold_failed_calls(adapters::watch_unhandled());
  GpuCommRegistry& registry = per_process<GpuCommRegistry>();
  const std::lock_guard lock(registry.mutex);
  std::erase_if(registry.comms, [](const auto& each) { return each.expired(); });
  registry.comms.push_back(made);
}

/// Why `cpu_comm` has failed, or has lost one of `peers`. A negative one stands for all.
std::optional<Error> loss_among(const Communicator& cpu_comm, std::span<const int> peers) {
  try {
    for (const int lost : cpu_comm.lost_ranks()) {
      if (std::ranges::any_of(peers, [&](int peer) { return peer < 0 || peer == lost; }))
        static_cast<void>(cpu_comm.has_message(lost));
    }
  } catch (const Error& error) {
    return error;
  }
  return cpu_comm.error();
}

}  // namespace

GpuOperations::GpuOperations(std::shared_ptr<TagMatcher> messages, Milliseconds timeout)
    : messages_(std::move(messages)),
      rank_(messages_->communicator().rank()),
      size_(messages_->communicator().size()),
      timeout_(timeout) {}

void GpuOperations::end_calls_for_exit() {
  GpuComms all;
  GpuCommRegistry& registry = per_process<GpuCommRegistry>();
  std::unique_lock lock(registry.mutex);
  for (const auto& each : registry.comms) {
    if (auto alive = each.lock(); alive && alive->comm) all.push_back(std::move(alive));
  }
  lock.unlock();
  if (all.empty()) return;
  const std::jthread watchdog = start_watchdog([&] {
    for (const auto& each : all) each->comm.abort();
  });
  for (const auto& each : all) {
    try {
      each->comm.synchronize();
    } catch (const Error&) {
      each->comm.abort();
    }
  }
}

void GpuOperations::start_exchange_of_id(int peer) {
  if (ids_.contains(peer)) return;
  const Tag tag = peer == everybody ? group_id_tag : pair_id_tag;
  const int maker = peer == everybody ? 0 : std::min(rank_, peer);
  PendingId id{at::empty({sizeof(UniqueId)}, at::kByte), nullptr};
  if (rank_ != maker) {
    id.receive = messages_->start_own(c10d::OpType::RECV, id.bytes, maker, tag);
  } else {
    const UniqueId made = new_id_for_ranks_of(messages_->communicator());
    std::memcpy(id.bytes.data_ptr(), &made, sizeof(made));
    for (int other = rank_ + 1; other < size_; ++other) {
      if (peer == everybody || peer == other)
        messages_->start_own(c10d::OpType::SEND, id.bytes, other, tag);
    }
  }
  ids_.emplace(peer, std::move(id));
}

void GpuOperations::set_up(c10::Device device, std::span<const int> peers) {
  const Communicator& cpu_comm = messages_->communicator();
  if (!cpu_comm) throw destroyed_error();
  std::map<int, std::shared_ptr<GpuComm>> fresh;
  for (const int peer : peers) {
    if (comms_.contains(peer) || fresh.contains(peer)) continue;
    start_exchange_of_id(peer);
    fresh[peer] = std::make_shared<GpuComm>(
        c10::impl::getDeviceGuardImpl(c10::kCUDA)->getStreamFromGlobalPool(device));
  }
  for (const auto& entry : fresh) {
    if (const MessagePtr& receive = ids_.at(entry.first).receive) receive->wait(kNoTimeout);
  }
  const Options options{Device::cuda(device.index()), timeout_.load()};
  const auto join = [&](int peer, GpuComm& made) {
    UniqueId id;
    std::memcpy(id.bytes.data(), ids_.at(peer).bytes.const_data_ptr(), id.bytes.size());
    if (peer == everybody) {
      made.comm = Communicator(size_, rank_, id, options);
      return;
    }
    const auto [low, high] = std::minmax(rank_, peer);
    made.comm = Communicator(low == high ? 1 : 2, place_in_pair(rank_, peer), id, options);
    made.note =
        c10::str(" (here rank 0 is the group's rank ", low, ", and rank 1 its rank ", high, ")");
  };
  // A set-up cannot see that a rank which never came has died, but the CPU's communicator can.
  std::optional<Error> cause;
  const auto watch = [&](const std::stop_token& stop) {
    // A rank may also have died just after it finished the set-up, which then ends here too.
    for (int looks = 0; looks < 40; looks += cause ? 1 : 0) {
      std::this_thread::sleep_for(Milliseconds{5});
      if (stop.stop_requested()) return;
      if (!cause) cause = loss_among(cpu_comm, peers);
    }
    for (const auto& entry : fresh) entry.second->comm.abort();
  };
  try {
    std::jthread watcher;
    allfold::group([&] {
      for (const auto& [peer, made] : fresh) join(peer, *made);
      watcher = std::jthread(watch);
    });
  } catch (const Error&) {
    if (cause) cause->raise();
    const std::string note = fresh.size() == 1 ? fresh.begin()->second->note : "";
    std::rethrow_exception(translate(std::current_exception(), note));
  }
  for (const auto& [peer, made] : fresh) {
    put_into_service(made);
    ids_.erase(peer);
  }
  if (!messages_->has_served_program()) Adapter::forget_calls(cpu_comm);
  const std::lock_guard lock(mutex_);
  device_ = device;
  comms_.merge(fresh);
  name_communicators();
}

void GpuOperations::set_name(const std::string& name) {
  const std::lock_guard lock(mutex_);
  name_ = name;
  name_communicators();
}

void GpuOperations::name_communicators() const {
  for (const auto& [peer, each] : comms_) {
    const std::string name = peer == everybody ? name_ : name_ + " messages";
    if (!name_.empty() && each->comm.name() != name) each->comm.set_name(name);
  }
}

GpuComms GpuOperations::communicators_to(c10::Device device, std::span<const int> peers) {
  if (device_ && device != *device_)
    refuse("a tensor is on ", device, ", but this rank uses ", *device_, " in this group");
  if (!std::ranges::all_of(peers, [&](int peer) { return comms_.contains(peer); }))
    set_up(device, peers);
  GpuComms found;
  found.reserve(peers.size());
  for (const int peer : peers) found.push_back(comms_.at(peer));
  return found;
}

void GpuOperations::connect(c10::Device device) {
  const std::lock_guard launching(launch_mutex_);
  communicators_to(device, {&everybody, 1});
}

std::shared_ptr<GpuComm> GpuOperations::for_collectives() const {
  const std::lock_guard lock(mutex_);
  const auto found = comms_.find(everybody);
  return found == comms_.end() ? nullptr : found->second;
}

void GpuOperations::take_over(GpuOperations& old, std::span<const int> exclude) {
  const std::lock_guard launching(old.launch_mutex_);
  if (!old.is_connected()) return;
  GpuComm& before = *old.comms_.at(everybody);
  const auto shrunk = std::make_shared<GpuComm>(before.stream);
  // The CPU's communicator has settled who carries on.
  shrunk->comm =
      before.comm.shrink(exclude, {.timeout = timeout_.load()}, {.require_majority = false});
  if (shrunk->comm.size() != size_) throw PeerLostError("shrink: another rank was lost meanwhile");
  put_into_service(shrunk);
  const std::lock_guard lock(mutex_);
  device_ = old.device_;
  comms_.emplace(everybody, shrunk);
}

}  // namespace allfold::pytorch
