// Creating, splitting, shrinking and destroying a process group.
#include <set>
#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "allfold/stand_in.hpp"
#include "backend.hpp"
#include "bootstrap.hpp"
#include "errors.hpp"

namespace allfold::pytorch {

AllfoldBackend::AllfoldBackend(StorePtr store, int rank, int size, Milliseconds timeout,
                               const std::string& name, Communicator shrunk)
    : c10d::Backend(rank, size),
      is_gloo_(name == "gloo"),
      options_(c10::make_intrusive<Options>(name, timeout)),
      store_(std::move(store)),
      timeout_(timeout) {
  if (is_gloo_) stand_in_for(Library::gloo);
  translating([&] {
    const allfold::Options options{Device::cpu(), timeout};
    // A call on `shrunk` itself would end its check on retries.
    Communicator first =
        shrunk ? shrunk.split(0, rank) : join_through_store(*store_, rank, size, timeout);
    const UniqueId id = share_new_id(first);
    Communicator second(size, rank, id, options);
    // A later group may get the same store.
    store_ = c10::make_intrusive<c10d::PrefixStore>(
        c10::str("allfold/", std::hash<std::string>{}(id.hex())), store_);
    Communicator& for_messages = shrunk ? second : first;
    Communicator& for_collectives = shrunk ? shrunk : second;
    Adapter::nest(for_messages, for_collectives);
    Adapter::forget_calls(for_messages);
    messages_ = std::make_shared<TagMatcher>(std::move(for_messages), timeout);
    collectives_ = std::make_shared<CollectiveQueue>(std::move(for_collectives), store_, timeout);
    gpu_ = std::make_shared<GpuOperations>(messages_, timeout);
  });
  init();
}

/// It never waits for a peer. What is pending on the CPU carries on in the background.
AllfoldBackend::~AllfoldBackend() {
  if (!owner_.is_this_process()) {
    // The parent's threads may have held their locks at the fork.
    static_cast<void>(new (std::nothrow) std::tuple(collectives_, messages_, gpu_, allocator_));
    return;
  }
  try {
    messages_->close();
    if (gpu_->communicators().empty()) return;
    const std::jthread watchdog = start_watchdog([this] { gpu_->abort(); });
    gpu_->destroy();
  } catch (const std::exception&) {
    // Nobody is left to tell.
  }
}

void AllfoldBackend::shutdown() {
  if (!owner_.is_this_process()) return;
  std::jthread watchdog;
  if (is_exiting() || is_program_ending()) watchdog = start_watchdog([this] { abort(); });
  translating([&] {
    gpu_->release_streams();
    messages_->close();
    collectives_->exclusively([](Communicator& comm) { comm.destroy(); });
    messages_->destroy();
    gpu_->destroy();
  });
}

void AllfoldBackend::abort() {
  if (!owner_.is_this_process()) return;
  collectives_->communicator().abort();
  messages_->communicator().abort();
  gpu_->abort();
}

void AllfoldBackend::setTimeout(Milliseconds timeout) {
  translating([&] {
    if (timeout <= Milliseconds::zero())
      refuse("the timeout is ", timeout.count(), " ms, but must be positive");
    timeout_ = options_->timeout = timeout;
    collectives_->set_timeout(timeout);
    messages_->set_timeout(timeout);
    gpu_->set_timeout(timeout);
  });
}

c10d::ErrorType AllfoldBackend::getError() {
  const std::optional<ErrorKind> kind = translating([&]() -> std::optional<ErrorKind> {
    if (const std::optional<Error> error = collectives_->communicator().error())
      return error->kind();
    if (const std::optional<Error> error = messages_->error()) return error->kind();
    for (const auto& each : gpu_->communicators()) {
      if (const std::optional<Error> error = each->comm.error()) return error->kind();
    }
    return std::nullopt;
  });
  if (!kind) return c10d::ErrorType::SUCCESS;
  switch (*kind) {
    case ErrorKind::timeout: return c10d::ErrorType::TIMEOUT;
    case ErrorKind::peer_lost: return c10d::ErrorType::REMOTE_ERROR;
    default: return c10d::ErrorType::COMM_ERROR;
  }
}

void AllfoldBackend::eagerConnectSingleDevice(at::Device device) {
  if (device.is_cuda() && !is_gloo_) translating([&] { gpu_->connect(device); });
}

AllfoldBackend::Ptr AllfoldBackend::split(const StorePtr& store, const std::vector<int>& ranks,
                                          const OptionsPtr& options) {
  translating([&] {
    for (const int rank : ranks) checked_rank("a rank of the split", rank);
  });
  const auto own = std::ranges::find(ranks, rank_);
  if (own == ranks.end()) return nullptr;
  // The groups of one split may be handed the same store.
  const auto apart = c10::make_intrusive<c10d::PrefixStore>(c10::str("from", ranks[0]), store);
  return c10::make_intrusive<AllfoldBackend>(apart, own - ranks.begin(), ranks.size(),
                                             options ? options->timeout : timeout_.load(), name());
}

AllfoldBackend::Ptr AllfoldBackend::shrink(const Sizes& excluded, int flags,
                                           const OptionsPtr& options) {
  constexpr int shrink_abort = 1;
  gpu_->release_streams();
  if ((flags & shrink_abort) != 0) abort();
  // Whichever communicator has failed, only one group may carry on.
  if (getError() != c10d::ErrorType::SUCCESS) abort();
  const Milliseconds timeout = options ? options->timeout : timeout_.load();
  return translating([&]() -> Ptr {
    std::set<int> dropped;
    for (const std::int64_t rank : excluded)
      dropped.insert(checked_rank("a rank to exclude", rank));
    if (dropped.contains(rank_)) return nullptr;
    const std::vector<int> exclude(dropped.begin(), dropped.end());
    Communicator cpu_comm;
    collectives_->exclusively(
        [&](Communicator& comm) { cpu_comm = comm.shrink(exclude, {.timeout = timeout}); });
    const int size = cpu_comm.size();
    const int rank = cpu_comm.rank();
    if (size + std::ssize(exclude) != size_) {
      throw PeerLostError(c10::str("shrink: only ", size, " of the ", size_ - exclude.size(),
                                   " ranks that were to remain are left; exclude the others too"));
    }
    // A failed set-up may have left only some ranks with a communicator for the GPU.
    const bool all_have_gpu = cpu_comm.split(gpu_->is_connected() ? 1 : 0, 0).size() == size;
    const auto remaining = c10::make_intrusive<AllfoldBackend>(store_, rank, size, timeout, name(),
                                                               std::move(cpu_comm));
    if (all_have_gpu) remaining->gpu_->take_over(*gpu_, exclude);
    return remaining;
  });
}

}  // namespace allfold::pytorch
