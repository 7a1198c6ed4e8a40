// A group's life, and the way from an operation to the CPU or the GPU.
#include "backend.hpp"

#include <ATen/record_function.h>

#include <set>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "errors.hpp"

namespace allfold::pytorch {

Backend::Backend(StorePtr store, int rank, int size, Milliseconds timeout, std::string name,
                 Communicator shrunk)
    : c10d::Backend(rank, size),
      name_(std::move(name)),
      seat_{std::move(store), rank, size, timeout} {
  translating([&] {
    const UniqueId id = seat_.id_for("cpu");
    host_.comm = Communicator(size, rank, id, {Device::cpu(), timeout});
    if (shrunk) host_.comm = std::move(shrunk);
    // A later group may get the same store, and must not find these ids in it. No rank can begin
    // one before the key is gone, since the next set-up waits for rank 0.
    if (rank == 0) seat_.store->deleteKey(seat_.prefix + "cpu");
    seat_.prefix += c10::str(std::hash<std::string>{}(id.hex()), "/");
    post_ = std::make_shared<Post>(seat_);
  });
  init();
}

Backend::~Backend() {
  try {
    shutdown();
  } catch (const std::exception&) {
    // Nobody is left to tell.
  }
}

template <class Visit>
void Backend::each_communicator(const Visit& visit) {
  visit(host_.comm);
  visit(post_->communicator());
  for (const auto& link : gpu_.links()) visit(link->comm);
}

void Backend::shutdown() {
  translating([&] {
    gpu_.release_streams();
    post_->close();
    each_communicator([](Communicator& comm) { comm.destroy(); });
  });
}

void Backend::abort() {
  each_communicator([](Communicator& comm) { comm.abort(); });
}

void Backend::setTimeout(Milliseconds timeout) {
  translating([&] { each_communicator([&](Communicator& comm) { comm.set_timeout(timeout); }); });
  seat_.timeout = timeout;
  host_.timeout = timeout;
  for (const auto& link : gpu_.links()) link->timeout = timeout;
}

c10d::ErrorType Backend::getError() {
  std::optional<Error> first;
  translating([&] {
    each_communicator([&](const Communicator& comm) {
      if (!first) first = comm.error();
    });
  });
  if (!first) return c10d::ErrorType::SUCCESS;
  switch (first->kind()) {
    case ErrorKind::timeout: return c10d::ErrorType::TIMEOUT;
    case ErrorKind::peer_lost: return c10d::ErrorType::REMOTE_ERROR;
    default: return c10d::ErrorType::COMM_ERROR;
  }
}

Backend::OptionsPtr Backend::getBackendOptions() {
  return c10::make_intrusive<Options>(getBackendName(), seat_.timeout);
}

void Backend::eagerConnectSingleDevice(at::Device device) {
  if (device.is_cuda()) translating([&] { gpu_.connect(device); });
}

Backend::Ptr Backend::split(const StorePtr& store, const std::vector<int>& ranks,
                            const OptionsPtr& options) {
  translating([&] {
    for (const int rank : ranks) checked_rank("a rank of the split", rank);
  });
  const auto own = std::ranges::find(ranks, rank_);
  if (own == ranks.end()) return nullptr;
  // The groups of one split may be handed the same store.
  const auto apart = c10::make_intrusive<c10d::PrefixStore>(c10::str("from", ranks[0]), store);
  return c10::make_intrusive<Backend>(apart, own - ranks.begin(), ranks.size(),
                                      options ? options->timeout : seat_.timeout.load(), name_);
}

Backend::Ptr Backend::shrink(const Sizes& excluded, int flags, const OptionsPtr& options) {
  constexpr int shrink_abort = 1;
  gpu_.release_streams();
  if ((flags & shrink_abort) != 0) abort();
  // Whichever communicator has failed, only one group may carry on.
  if (getError() != c10d::ErrorType::SUCCESS) abort();
  const Milliseconds timeout = options ? options->timeout : seat_.timeout.load();
  return translating([&]() -> Ptr {
    std::set<int> dropped;
    for (const std::int64_t rank : excluded)
      dropped.insert(checked_rank("a rank to exclude", rank));
    if (dropped.contains(rank_)) return nullptr;
    const std::vector<int> exclude(dropped.begin(), dropped.end());
    const std::lock_guard turn(host_.turn);
    Communicator host = host_.comm.shrink(exclude, {.timeout = timeout});
    const int size = host.size();
    const int rank = host.rank();
    if (size + std::ssize(exclude) != size_) {
      throw PeerLostError(c10::str("shrink: only ", size, " of the ", size_ - exclude.size(),
                                   " ranks that were to remain are left; exclude the others too"));
    }
    // A failed set-up may have left only some ranks with a communicator for the GPU.
    const bool all_have_gpu = host.split(gpu_.is_connected() ? 1 : 0, 0).size() == size;
    // Several groups may be handed the same store.
    const auto store = c10::make_intrusive<c10d::PrefixStore>(
        c10::str("shrunk from", host.survivors()[0].old_rank), seat_.store);
    const auto rest =
        c10::make_intrusive<Backend>(store, rank, size, timeout, name_, std::move(host));
    if (all_have_gpu) rest->gpu_.take_over(gpu_, exclude);
    return rest;
  });
}

int Backend::checked_rank(const char* name, std::int64_t rank) const {
  if (rank < 0 || rank >= size_) refuse(name, " is ", rank, ", but the ranks are 0 to ", size_ - 1);
  return static_cast<int>(rank);
}

WorkPtr Backend::run(Operation operation, Calls calls) {
  if (operation.timeout <= Milliseconds::zero()) operation.timeout = seat_.timeout;
  ++collectives_;
  // The work of an asynchronous operation is its own record.
  at::RecordFunction record(at::RecordScope::USER_SCOPE);
  if (record.isActive() && !operation.async) {
    const std::vector<c10::IValue> inputs(operation.inputs.begin(), operation.inputs.end());
    record.before(operation.title, &inputs);
  }
  WorkPtr work = translating([&] {
    return operation.device().is_cuda() ? gpu_.run(operation, calls)
                                        : run_on_host(operation, calls);
  });
  if (work) joins_batch(work);
  return work;
}

WorkPtr Backend::run_on_host(const Operation& operation, Calls calls) {
  std::unique_lock turn(host_.turn);
  host_.use_timeout(operation.timeout);
  if (!operation.async) {
    Staging staging(c10::kCPU);
    calls(host_.comm, staging, {});
    staging.write_back();
    return nullptr;
  }
  const auto work = c10::make_intrusive<HostWork>(rank_, operation);
  const Request request = allfold::async([&] { calls(host_.comm, work->staging(), {}); });
  turn.unlock();
  work->follow(request);
  return work;
}

WorkPtr Backend::transfer(const Message& message, int tag) {
  try {
    checked_rank("the peer", message.peer);
    if (message.tensor.is_cuda()) {
      if (const std::lock_guard lock(batch_mutex_); batch_) {
        batch_->waiting.push_back(message);
        return nullptr;
      }
      return gpu_.exchange({&message, 1});
    }
    const WorkPtr work = message.outgoing ? post_->send(message.tensor, message.peer, tag)
                                          : post_->receive(message.tensor, message.peer, tag);
    return joins_batch(work) ? nullptr : work;
  } catch (...) {
    // Python never ends a batch that an exception has interrupted.
    const std::lock_guard lock(batch_mutex_);
    batch_.reset();
    std::rethrow_exception(translate(std::current_exception()));
  }
}

WorkPtr Backend::send(Tensors& tensors, int peer, int tag) {
  return transfer({only(tensors), peer, true}, tag);
}

WorkPtr Backend::recv(Tensors& tensors, int peer, int tag) {
  return transfer({only(tensors), peer, false}, tag);
}

WorkPtr Backend::recvAnysource(Tensors& tensors, int tag) {
  return translating([&] {
    if (only(tensors).is_cuda()) refuse("a receive on a GPU must name its source");
    WorkPtr work = post_->receive(tensors[0], Post::any_source, tag);
    joins_batch(work);
    return work;
  });
}

bool Backend::joins_batch(const WorkPtr& work) {
  const std::lock_guard lock(batch_mutex_);
  if (batch_) batch_->started.push_back(work);
  return batch_.has_value();
}

void Backend::startCoalescing() {
  const std::lock_guard lock(batch_mutex_);
  batch_ = Batch{};
}

WorkPtr Backend::endCoalescing() {
  std::unique_lock lock(batch_mutex_);
  Batch batch = std::exchange(batch_, std::nullopt).value_or(Batch{});
  lock.unlock();
  if (!batch.waiting.empty())
    batch.started.push_back(translating([&] { return gpu_.exchange(batch.waiting); }));
  if (batch.started.size() == 1) return batch.started[0];
  return c10::make_intrusive<JointWork>(rank_, std::move(batch.started));
}

}  // namespace allfold::pytorch
