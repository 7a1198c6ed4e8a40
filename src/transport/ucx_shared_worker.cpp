#include "transport/ucx_shared_worker.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <thread>
#include <utility>

#include "bootstrap/connection.hpp"
#include "util/process.hpp"
#include "util/standard_descriptors.hpp"
#include "util/text.hpp"

namespace allfold::transport {
namespace {

Guarded<std::set<UcxSharedWorker*>>& live_workers() {
  return per_process<Guarded<std::set<UcxSharedWorker*>>>();
}

UcxDevices with_descriptors_to_start(const UcxDevices& devices) {
  // UCX aborts if they run out while it starts.
  constexpr int needed = 16;
  bootstrap::require_descriptors(needed, concat("find ", needed, " descriptors for UCX"));
  return devices;
}

}  // namespace

void answer_peers() { UcxSharedWorker::poll_all(); }

std::shared_ptr<UcxSharedWorker> UcxSharedWorker::get(const Ucx& ucx, const UcxDevices& devices,
                                                      const std::string& purpose) {
  using Workers = std::map<std::pair<UcxDevices, std::string>, std::weak_ptr<UcxSharedWorker>>;
  auto& [mutex, workers] = per_process<Guarded<Workers>>();
  const std::lock_guard lock(mutex);
  std::weak_ptr<UcxSharedWorker>& known = workers[{devices, purpose}];
  std::shared_ptr<UcxSharedWorker> worker = known.lock();
  if (!worker || (worker->inbound_ && worker->inbound_->has_stopped_listening()))
    known = worker = std::make_shared<UcxSharedWorker>(ucx, devices);
  return worker;
}

void UcxSharedWorker::poll_all() noexcept try {
  const std::lock_guard all(live_workers().mutex);
  keep_standard_descriptors_taken();
  for (UcxSharedWorker* worker : live_workers().value) {
    if (worker->inbound_ && worker->inbound_->has_stopped_listening())
      worker->has_stopped_listening_ = true;
    constexpr int most_polls = 32;
    for (int poll = 0; poll < most_polls; ++poll) {
      const Lock lock = worker->try_lock();
      if (!lock || !worker->poll()) break;
    }
  }
} catch (const std::exception&) {
  // Memory or descriptors are short. A call that needs them says so.
}

UcxSharedWorker::UcxSharedWorker(const Ucx& ucx, const UcxDevices& devices)
    : address_{random_word()},
      inbox_(address_.id, [this](const UcxEnvelope& envelope) { return on_envelope(envelope); }),
      worker_(ucx, with_descriptors_to_start(devices)) {
  inbox_.post_receives(worker_);
  address_.of_ucx = worker_.address();
  if (!devices.is_rdma) address_.port = inbound_.emplace(address_.of_ucx).port();
  const std::lock_guard all(live_workers().mutex);
  live_workers().value.insert(this);
}

UcxSharedWorker::~UcxSharedWorker() {
  const std::lock_guard all(live_workers().mutex);
  live_workers().value.erase(this);
  // Envelopes may come in while the worker closes.
  clients_.clear();
}

// It is mostly held for one system call, which is much shorter than a sleep.
UcxSharedWorker::Lock UcxSharedWorker::lock() {
  Lock lock(mutex_, std::try_to_lock);
  if (lock) return lock;
  ++waiters_;
  constexpr int most_yields = 32;
  for (int yield = 0; yield < most_yields && !lock.try_lock(); ++yield) std::this_thread::yield();
  if (!lock) lock.lock();
  --waiters_;
  return lock;
}

UcxSharedWorker::Lock UcxSharedWorker::try_lock() {
  return waiters_.load(std::memory_order_relaxed) == 0 ? Lock(mutex_, std::try_to_lock) : Lock{};
}

UcxConnection& UcxSharedWorker::take_connection(const UcxAddress& address) {
  auto found = std::ranges::find_if(connections_, [&](const UcxConnection& each) {
    return each.remote_id == address.id && worker_.leads_to(each.peer, address.of_ucx) &&
           !worker_.connection_error(each.peer) && !each.socket.is_stalled();
  });
  if (found == connections_.end()) {
    busy_.reserve(connections_.size() + 1);
    found =
        connections_.insert(found, {worker_.add_peer(address.of_ucx), address.id, address.port});
  }
  ++found->clients;
  return *found;
}

void UcxSharedWorker::remove(std::uint64_t key, std::span<UcxConnection* const> connections,
                             Lock& lock) noexcept {
  const auto entry = clients_.extract(key);
  if (entry.empty()) return;
  const UcxClient* const client = entry.mapped();
  inbox_.forget(*client);
  const auto is_own = [&](const OutgoingEnvelope* each) { return each->client == client; };
  const auto is_sending = [&](const UcxConnection* each) {
    return each != nullptr && std::ranges::any_of(each->started, is_own);
  };
  for (UcxConnection* connection : connections) {
    if (connection != nullptr) std::erase_if(connection->waiting, is_own);
  }
  // A process that is running reads them in this time, which spares the others a new connection.
  const Clock::time_point deadline = Clock::now() + 3 * inspection_period;
  const auto is_worth_waiting = [&](const UcxConnection* each) {
    return is_sending(each) && each->clients > 1 && Clock::now() < deadline;
  };
  try {
    while (std::ranges::any_of(connections, is_worth_waiting)) {
      const bool moved = poll();
      lock.unlock();
      if (!moved) std::this_thread::sleep_for(std::chrono::microseconds{50});
      lock.lock();
    }
  } catch (const std::bad_alloc&) {
    // Its connections are closed the sooner.
  }
  for (UcxConnection* connection : connections) {
    if (connection == nullptr) continue;
    if (--connection->clients == 0 || is_sending(connection)) disconnect(*connection);
    if (connection->clients > 0) continue;
    worker_.remove_peer(connection->peer);
    std::erase(busy_, connection);
  }
  connections_.remove_if([](const UcxConnection& each) { return each.clients == 0; });
}

void UcxSharedWorker::disconnect(UcxConnection& connection) {
  worker_.disconnect(connection.peer);
  connection.socket = {};
  for (OutgoingEnvelope* envelope : connection.started) {
    worker_.forget(envelope->operation);
    envelope->connection = nullptr;
  }
  connection.started.clear();
}

void UcxSharedWorker::connect(UcxConnection& connection) {
  if (!worker_.must_connect(connection.peer)) return;
  keep_standard_descriptors_taken();
  connection.socket = {connection.remote_port, [&] { worker_.connect(connection.peer); }};
}

void UcxSharedWorker::send(UcxConnection& connection, int rank, OutgoingEnvelope& envelope) {
  if (worker_.must_connect(connection.peer)) {
    connect(connection);
    if (worker_.connection_error(connection.peer))
      bootstrap::require_descriptors(2, concat("connect to rank ", rank));
  }
  ++connection.envelopes;
  queue(connection, envelope);
}

void UcxSharedWorker::queue(UcxConnection& connection, OutgoingEnvelope& envelope) {
  envelope.connection = &connection;
  if (connection.waiting.empty() && connection.started.empty()) {
    start(connection, envelope);
  } else {
    connection.waiting.push_back(&envelope);
    advance(connection);
  }
  if (envelope.connection != nullptr && std::ranges::count(busy_, &connection) == 0)
    busy_.push_back(&connection);
}

void UcxSharedWorker::start(UcxConnection& connection, OutgoingEnvelope& envelope) {
  // It must not throw once UCX has the envelope.
  connection.started.reserve(connection.started.size() + 1);
  if (&envelope == &connection.flush) {
    envelope.operation = worker_.flush(connection.peer);
  } else {
    connect(connection);
    const std::uint16_t port = connection.socket.port();
    std::memcpy(&envelope.bytes[offsetof(UcxEnvelope, port)], &port, sizeof port);
    const auto& [first, second] = envelope.parts;
    envelope.operation = second.length != 0
                             ? worker_.send(connection.peer, connection.remote_id, envelope.parts)
                             : worker_.send(connection.peer, connection.remote_id,
                                            envelope.bytes.first(first.length));
  }
  if (envelope.operation.request != nullptr) return connection.started.push_back(&envelope);
  envelope.connection = nullptr;
}

void UcxSharedWorker::advance(UcxConnection& connection) {
  const auto tell_client = [](const OutgoingEnvelope& envelope) {
    if (envelope.client != nullptr)
      envelope.client->has_news.store(true, std::memory_order_relaxed);
  };
  std::erase_if(connection.started, [&](OutgoingEnvelope* envelope) {
    if (!worker_.has_ended(envelope->operation) && !envelope->operation.failed) return false;
    envelope->connection = nullptr;
    tell_client(*envelope);
    return true;
  });
  for (; !connection.waiting.empty(); connection.waiting.pop_front()) {
    OutgoingEnvelope& next = *connection.waiting.front();
    if (!connection.started.empty() && connection.started.front()->client != next.client) return;
    start(connection, next);
    tell_client(next);
  }
}

bool UcxSharedWorker::has_done_with(OutgoingEnvelope& envelope) {
  if (envelope.connection != nullptr) advance(*envelope.connection);
  return envelope.connection == nullptr;
}

// One flush serves all clients, so a process that is stopped is waited for only once.
bool UcxSharedWorker::has_flushed(UcxConnection& connection, std::uint64_t envelopes) {
  if (!has_done_with(connection.flush))
    return Clock::now() - connection.flush_began > time_to_flush;
  if (connection.flush_covers >= envelopes) return true;
  connection.flush_covers = connection.envelopes;
  connection.flush_began = Clock::now();
  queue(connection, connection.flush);
  return connection.flush.connection == nullptr;
}

bool UcxSharedWorker::poll() {
  const std::int64_t before = now_nanoseconds();
  const bool moved = worker_.progress();
  if (!moved) last_empty_poll_ = before;
  for (UcxConnection* connection : busy_) advance(*connection);
  std::erase_if(busy_, [](const UcxConnection* each) { return each->started.empty(); });
  if (moved) inbox_.post_receives(worker_);
  return moved;
}

ArrivedMessage* UcxSharedWorker::on_envelope(const UcxEnvelope& envelope) {
  const auto found = clients_.find(envelope.key);
  UcxClient* const client = found == clients_.end() ? nullptr : found->second;
  try {
    auto& [latest, earlier] = ports_[envelope.sender];
    if (envelope.port != latest) earlier = std::exchange(latest, envelope.port);
    if (client == nullptr) return nullptr;
    client->note_bytes();
    return client->on_envelope(envelope);
  } catch (const std::bad_alloc&) {
    if (client != nullptr) client->failure = std::current_exception();
    return nullptr;
  }
}

// A connection is accepted before its first byte is sent, and that tells whose it is.
InboundState UcxSharedWorker::inbound_state(const UcxAddress& from) const {
  auto open = inbound_ ? inbound_->remote_ports() : std::nullopt;
  if (!open) return InboundState::unknown;
  const auto own = ports_.find(from.id);
  if (own != ports_.end() && std::ranges::find_first_of(*open, own->second) != open->end())
    return InboundState::open;
  for (const auto& [sender, ports] : ports_) {
    for (const std::uint16_t port : ports) std::erase(*open, port);
  }
  if (open->empty()) return InboundState::closed;
  return own == ports_.end() ? InboundState::open : InboundState::unknown;
}

}  // namespace allfold::transport
