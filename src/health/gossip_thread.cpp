#include "health/gossip_thread.hpp"

#include <algorithm>

#include "util/process.hpp"

namespace allfold::health {

/// Takes connections on the listener thread.
class GossipThread::ConnectionInbox final : public bootstrap::ConnectionHandler {
 public:
  explicit ConnectionInbox(GossipThread& thread) : thread_(thread) {}

  void admit(bootstrap::Connection connection, const bootstrap::Hello& hello) override {
    const GossipLock lock = thread_.lock();
    const auto find_client = [&clients = thread_.clients_](const bootstrap::Digest& name) {
      const auto found = clients.find(name);
      return found == clients.end() ? nullptr : found->second;
    };
    thread_.connections_.emplace_back(std::move(connection), hello, find_client);
    thread_.wake();
  }

 private:
  GossipThread& thread_;
};

GossipClient::GossipClient(const UniqueId& id, int rank, Seconds silence)
    : id(id), own_rank(rank), silence(silence), thread_(GossipThread::get()) {}

// Either the thread sees the first flag as it makes this client idle, or this sees the second.
void GossipClient::become_active() noexcept {
  has_had_activity_.store(true);
  if (is_active_.load()) return;
  const GossipLock lock = thread_.lock();
  thread_.activate(*this);
}

void GossipClient::schedule() noexcept {
  thread_.activate(*this);
  thread_.make_due(*this);
}

GossipThread& GossipThread::get() { return per_process<GossipThread>(); }

std::uint64_t GossipThread::listener(bool loopback_only) {
  return process_token() + (loopback_only ? 1 : 0);
}

std::uint16_t GossipThread::hold(bool loopback_only) {
  const std::size_t index = loopback_only ? 1 : 0;
  const std::lock_guard start_lock(start_mutex_);
  if (holds_[index]++ > 0) return ports_[index];
  try {
    if (!thread_.joinable()) {
      event_fd_.emplace();
      is_ending_ = false;
      thread_ = start_thread("allfold-peers", [this] { run(); });
    }
    return ports_[index] =
               bootstrap::add_handler(id_of_listener(listener(loopback_only)),
                                      std::make_shared<ConnectionInbox>(*this), 0, loopback_only);
  } catch (...) {
    release_with_lock(loopback_only);
    throw;
  }
}

void GossipThread::release(bool loopback_only) {
  const std::lock_guard start_lock(start_mutex_);
  release_with_lock(loopback_only);
}

void GossipThread::release_with_lock(bool loopback_only) {
  if (--holds_[loopback_only ? 1 : 0] > 0) return;
  bootstrap::remove_handler(id_of_listener(listener(loopback_only)));
  if (holds_[0] + holds_[1] > 0) return;
  if (thread_.joinable()) {
    GossipLock held = lock();
    is_ending_ = true;
    held.unlock();
    wake();
    thread_.join();
  }
  connections_.clear();
  event_fd_.reset();
}

void GossipThread::add(GossipClient& client) {
  if (due_.capacity() <= clients_.size()) due_.reserve(2 * clients_.size() + 1);
  std::list<GossipClient*> place{&client};
  clients_[name_of_client(client.id)] = &client;
  client.place_ = place.begin();
  idle_.splice(idle_.end(), place);
  wake();
}

void GossipThread::remove(GossipClient& client, GossipLock& lock) {
  changed_.wait(lock, [&] { return stepping_ != &client; });
  if (!client.place_) return;
  (client.is_active_ ? active_ : idle_).erase(*std::exchange(client.place_, std::nullopt));
  std::erase(due_, &client);
  std::erase_if(clients_, [&](const auto& entry) { return entry.second == &client; });
}

void GossipThread::keep(std::unique_ptr<GossipClient> client) {
  kept_.reserve(kept_.size() + 1);
  add(*client);
  kept_.push_back(std::move(client));
}

GossipConnection& GossipThread::connection_to(const GossipDestination& destination,
                                              Seconds patience) {
  const auto found = std::ranges::find_if(
      connections_, [&](GossipConnection& each) { return each.serves(destination, patience); });
  if (found != connections_.end()) return *found;
  wake();
  return connections_.emplace_back(destination, patience);
}

void GossipThread::activate(GossipClient& client) noexcept {
  if (!client.place_) return;
  client.has_had_activity_.store(true);
  if (!client.is_active_.exchange(true)) active_.splice(active_.end(), idle_, *client.place_);
}

void GossipThread::make_due(GossipClient& client) noexcept {
  if (client.place_ && !std::exchange(client.is_due_, true)) due_.push_back(&client);
}

void GossipThread::run() {
  for (GossipLock held = lock(); !is_ending_;) {
    try {
      const std::vector<GossipConnection*> ready = sleep(held);
      for (GossipConnection* connection : ready) connection->advance();
    } catch (const std::bad_alloc&) {
      wait(held);
    }
    if (Clock::now() >= next_tick_) tick(held);
    if (Clock::now() >= next_step_) {
      next_step_ = Clock::time_point::max();
      for (GossipClient* client : active_) make_due(*client);
    }
    step_due_clients(held);
    const Clock::time_point now = Clock::now();
    connections_.remove_if([&](const GossipConnection& each) { return each.is_unused(now); });
    changed_.notify_all();
  }
}

std::vector<GossipConnection*> GossipThread::sleep(GossipLock& lock) {
  std::vector<pollfd> events{event_fd_->event()};
  // Each with the index of its event.
  std::vector<std::pair<GossipConnection*, std::size_t>> watched;
  for (GossipConnection& connection : connections_) {
    watched.emplace_back(&connection, events.size());
    connection.add_events(events);
  }
  const bool needs_ticks = clients_.size() > kept_.size() || !connections_.empty();
  const auto limit = std::chrono::ceil<std::chrono::milliseconds>(
      needs_ticks ? std::max(std::min(next_tick_, next_step_) - Clock::now(), {})
                  : std::chrono::hours{1});
  lock.unlock();
  // `poll` refuses more descriptors than the process may open, and that limit can be lowered.
  const bool has_polled = bootstrap::wait_for_any(events, limit);
  if (!has_polled) std::this_thread::sleep_for(inspection_period / 20);
  if (!has_polled || events[0].revents != 0) event_fd_->reset();
  lock.lock();
  std::vector<GossipConnection*> ready;
  for (const auto& [connection, index] : watched) {
    if (!has_polled || connection->is_connecting() ||
        (index < events.size() && events[index].revents != 0))
      ready.push_back(connection);
  }
  return ready;
}

void GossipThread::tick(GossipLock& lock) {
  const Clock::time_point now = Clock::now();
  next_tick_ = now + inspection_period;
  if (const auto each_tick = tick_) {
    lock.unlock();
    each_tick();
    lock.lock();
  }
  for (GossipConnection& connection : connections_) connection.keep_alive(now);
  next_step_ = now;
  // Idle clients take turns, for whatever has changed without telling them.
  if (!idle_.empty()) {
    make_due(*idle_.front());
    idle_.splice(idle_.end(), idle_, idle_.begin());
  }
  if (now < next_review_) return;
  constexpr std::chrono::milliseconds time_to_become_idle{300};
  next_review_ = now + time_to_become_idle;
  for (auto next = active_.begin(); next != active_.end();) {
    const auto place = next++;
    GossipClient& client = **place;
    client.is_active_.store(false);
    if (client.has_had_activity_.exchange(false)) {
      client.is_active_.store(true);
    } else {
      idle_.splice(idle_.end(), active_, place);
    }
  }
}

void GossipThread::step_due_clients(GossipLock& lock) {
  while (!due_.empty()) {
    GossipClient& client = *due_.back();
    due_.pop_back();
    client.is_due_ = false;
    stepping_ = &client;
    if (client.step(lock)) activate(client);
    stepping_ = nullptr;
  }
}

}  // namespace allfold::health
