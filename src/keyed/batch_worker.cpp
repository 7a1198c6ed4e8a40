#include "keyed/batch_worker.hpp"

#include <sched.h>

#include <algorithm>
#include <iterator>
#include <limits>
#include <new>
#include <utility>

#include "allfold/group.hpp"
#include "keyed/wire.hpp"

namespace allfold::keyed {
namespace {

/// Enough collectives to be worth waking a thread for.
constexpr std::size_t share = 32;

std::size_t most_workers_for(const NodeLayout& layout) {
  cpu_set_t cores;
  if (layout.devices.front().is_cuda() || sched_getaffinity(0, sizeof cores, &cores) != 0) return 1;
  return std::clamp(CPU_COUNT(&cores), 1, 4);
}

/// An abort needs memory for its message.
void abort_if_possible(Communicator& comm) noexcept {
  try {
    comm.abort();
  } catch (const std::exception&) {
    // The peers see this rank leave instead.
  }
}

/// Leaves them apart if there is no memory to join them.
void join_batches(std::vector<UseBatch>& batches) noexcept {
  std::size_t uses = 0;
  for (const UseBatch& batch : batches) uses += batch.size();
  try {
    batches.front().reserve(uses);
  } catch (const std::bad_alloc&) {
    return;
  }
  for (UseBatch& later : std::span{batches}.subspan(1))
    std::ranges::move(later, std::back_inserter(batches.front()));
  batches.erase(batches.begin() + 1, batches.end());
}

}  // namespace

BatchWorker::BatchWorker(ManagerContext& context, NodeLayout layout,
                         const std::optional<UniqueId>& communicator_key, Seconds timeout)
    : context_(context),
      layout_(std::move(layout)),
      spans_nodes_(communicator_key.has_value()),
      bootstrapping_(spans_nodes_),
      thread_(start_manager_thread(&context, "allfold-keyed", [=, this] {
        try {
          if (communicator_key) bootstrap(*communicator_key, timeout);
        } catch (...) {
          give_up();
        }
        serve();
      })) {}

BatchWorker::~BatchWorker() {
  retire();
  thread_.join();
}

void BatchWorker::run(UseBatch batch) {
  unfinished_ += batch.size();
  if (spans_nodes_) ++unbegun_;
  batches_.put(std::move(batch));
}

void BatchWorker::abort(const Fault& fault) noexcept {
  const std::lock_guard lock(mutex_);
  if (!failure_) failure_ = copy_of(fault);
  retire();
  if (connection_) abort_if_possible(connection_->nodes);
  // Other nodes may still be finishing a call in which this one has done its part.
  if (unfinished_ == 0 && !bootstrapping_) return;
  for (Communicator& comm : comms_) abort_if_possible(comm);
}

std::optional<NodeConnection> BatchWorker::take_connection() {
  const std::lock_guard lock(mutex_);
  return std::exchange(connection_, std::nullopt);
}

std::optional<Fault> BatchWorker::failure() const {
  const std::lock_guard lock(mutex_);
  return failure_ ? std::optional{copy_of(*failure_)} : std::nullopt;
}

void BatchWorker::set_up(const std::function<void()>& add_comms) {
  // Set-up waits only when the group ends. By then `abort` can reach the communicators.
  group([&] {
    const std::lock_guard lock(mutex_);
    if (failure_) throw AbortedError(failure_->text);
    add_comms();
  });
}

Options BatchWorker::options_for(std::size_t index) const {
  Options options = context_.options;
  options.device = layout_.devices[index];
  return options;
}

void BatchWorker::bootstrap(const UniqueId& communicator_key, Seconds timeout) {
  const std::size_t local_ranks = layout_.ranks.size();
  // No node knows how many others there are, but all know how many ranks. So the bootstrap has
  // a CPU communicator of all ranks, from which the others are split.
  set_up([&] {
    for (const int rank : layout_.ranks)
      comms_.emplace_back(layout_.size, rank, communicator_key, Options{Device::cpu(), timeout});
  });
  const NodeHello own{protocol_version, layout_.ranks.front()};
  std::vector hellos(local_ranks, std::vector<NodeHello>(layout_.size));
  group([&] {
    for (std::size_t i = 0; i < local_ranks; ++i) {
      comms_[i].all_gather(std::as_bytes(std::span{&own, 1}),
                           std::as_writable_bytes(std::span{hellos[i]}));
    }
  });
  NodeConnection connection{{}, read_hellos(hellos[0]), {}};
  if (std::ranges::find(connection.ranks, layout_.ranks) == connection.ranks.end())
    refuse_message("it claims this node's ranks");

  // Managers wait for each other's messages for as long as they live.
  const Options forever{Device::cpu(), Seconds{std::numeric_limits<double>::infinity()}};
  set_up([&] {
    for (std::size_t i = 0; i < local_ranks; ++i)
      comms_.push_back(comms_[i].split(0, 0, options_for(i)));
    comms_.push_back(comms_[0].split(0, 0, forever));
    for (std::size_t i = 1; i < local_ranks; ++i)
      static_cast<void>(comms_[i].split(Communicator::no_color, 0));
  });
  // No rank may leave that communicator while another is still splitting it.
  group([&] {
    for (std::size_t i = 0; i < local_ranks; ++i) comms_[i].barrier();
  });
  {
    // They end once the lock is free, since that can take a while.
    std::vector<Communicator> ended;
    const std::lock_guard lock(mutex_);
    const auto last = comms_.begin() + std::ssize(layout_.ranks);
    ended.assign(std::make_move_iterator(comms_.begin()), std::make_move_iterator(last));
    comms_.erase(comms_.begin(), last);
  }

  runner_.emplace(layout_, std::span{comms_}.first(local_ranks));
  for (const Device device : layout_.devices) {
    const std::size_t first = std::ranges::find(layout_.devices, device) - layout_.devices.begin();
    connection.checkers.push_back(
        first < connection.checkers.size()
            ? connection.checkers[first]
            : std::make_shared<Communicator>(1, 0, UniqueId::generate_local(), Options{device}));
  }

  const std::lock_guard lock(mutex_);
  connection.nodes = std::move(comms_.back());
  comms_.pop_back();
  connection_ = std::move(connection);
  bootstrapping_ = false;
  context_.wake_event->notify();
}

void BatchWorker::serve() {
  for (std::vector<UseBatch> batches; !(batches = batches_.take()).empty();) {
    // With no other node to keep in step with, all that has piled up can go together.
    if (!spans_nodes_) join_batches(batches);
    for (UseBatch& batch : batches) execute(batch);
  }
  release();
  ended_ = true;
  context_.wake_event->notify();
}

void BatchWorker::execute(UseBatch& batch) noexcept {
  if (spans_nodes_ && --unbegun_ == 0) context_.wake_event->notify();
  std::optional<Fault> fault = failure();
  try {
    if (!fault && !runner_) {
      const UniqueId id = UniqueId::generate_local();
      set_up([&] {
        for (const int rank : layout_.ranks)
          comms_.emplace_back(layout_.size, rank, id, options_for(rank));
      });
      runner_.emplace(layout_, comms_);
    }
    if (!fault && !spans_nodes_) refuse_invalid(batch);
    if (!fault) runner_->run(batch, [this](std::span<UsePtr> uses) { finish(uses, nullptr); });
  } catch (...) {
    fault = give_up();
  }
  if (!fault) return;
  std::erase(batch, nullptr);
  finish(batch, &*fault);
}

void BatchWorker::refuse_invalid(UseBatch& batch) {
  for (UsePtr& use : batch) {
    look_ahead(batch, &use - batch.data());
    for (std::size_t i = 0; use && i < comms_.size(); ++i) {
      if (const auto fault = use->submissions[i]->check_against(comms_[i]))
        finish({&use, 1}, &*fault);
    }
  }
  std::erase(batch, nullptr);
}

void BatchWorker::finish(std::span<UsePtr> uses, const Fault* fault) {
  unfinished_ -= uses.size();
  for (UsePtr& use : uses) {
    for (const SubmissionPtr& submission : use->submissions) submission->finish(fault);
    use.reset();
  }
}

Fault BatchWorker::give_up() noexcept {
  Fault fault = current_fault();
  for (Communicator& comm : comms_) abort_if_possible(comm);
  if (runner_) runner_->abandon();
  release();
  const std::lock_guard lock(mutex_);
  if (failure_) return copy_of(*failure_);
  if (spans_nodes_) failure_ = copy_of(fault);
  context_.wake_event->notify();
  return fault;
}

void BatchWorker::release() noexcept {
  runner_.reset();
  std::vector<Communicator> ended;
  const std::lock_guard lock(mutex_);
  ended.swap(comms_);
}

BatchWorkerPool::BatchWorkerPool(ManagerContext& context, NodeLayout layout)
    : context_(&context), most_workers_(most_workers_for(layout)) {
  workers_.push_back(std::make_unique<BatchWorker>(context, std::move(layout)));
}

void BatchWorkerPool::add(UsePtr use) {
  ready_.push_back(std::move(use));
  if (most_workers_ > 1 && ready_.size() == share) flush();
}

void BatchWorkerPool::flush() {
  if (ready_.empty()) return;
  // Prefer the first worker that keeps up, so that the others may sleep.
  auto worker = std::ranges::find_if(workers_, [](const auto& at) { return at->load() < share; });
  if (worker == workers_.end() && workers_.size() < most_workers_) {
    try {
      auto added = std::make_unique<BatchWorker>(*context_, layout());
      worker = workers_.insert(workers_.end(), std::move(added));
    } catch (const ResourceError&) {
      most_workers_ = workers_.size();
    }
  }
  if (worker == workers_.end()) worker = std::ranges::min_element(workers_, {}, &BatchWorker::load);
  (*worker)->run(std::exchange(ready_, {}));
}

bool BatchWorkerPool::idle() const {
  return ready_.empty() && std::ranges::none_of(workers_, &BatchWorker::load);
}

void BatchWorkerPool::retire() {
  for (const auto& worker : workers_) worker->retire();
}

bool BatchWorkerPool::has_ended() const {
  return std::ranges::all_of(workers_, &BatchWorker::has_ended);
}

void BatchWorkerPool::abort(const Fault& fault) noexcept {
  for (const auto& worker : workers_) worker->abort(fault);
  for (const UsePtr& use : std::exchange(ready_, {})) context_->fail(*use, fault);
}

}  // namespace allfold::keyed
