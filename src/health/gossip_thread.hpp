// The one thread of a process that serves the gossip of all its communicators, and holds their
// connections. It looks after a client every `inspection_period` only while that client is active,
// so idle ones cost no time, however many there are.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <condition_variable>
#include <exception>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include "health/gossip_connection.hpp"

namespace allfold::health {

class GossipThread;
using GossipLock = std::unique_lock<std::mutex>;

/// What takes links in one rank's name.
class GossipClient {
 public:
  GossipClient(const UniqueId& id, int rank, Seconds silence);
  GossipClient(const GossipClient&) = delete;
  GossipClient& operator=(const GossipClient&) = delete;
  virtual ~GossipClient() = default;

  /// Keeps it active for a while. It must not be called with the lock, and takes that only if the
  /// client was idle.
  void note_activity() noexcept {
    if (!has_had_activity_.load(std::memory_order_relaxed)) become_active();
  }

  // The rest needs the lock.

  /// Makes it active, and has the thread call `step` before it next sleeps.
  void schedule() noexcept;
  /// It may unlock meanwhile. Returns whether it is waiting for something that will not wake it.
  virtual bool step(GossipLock& lock) noexcept = 0;
  /// One of its connections has thrown.
  virtual void fail(const std::exception_ptr& /*thrown*/) noexcept {}

  /// Whoever asks for a link must hold it.
  const UniqueId id;
  const int own_rank;
  /// How long another host may be silent.
  const Seconds silence;
  /// New links from other ranks, for `step` to take.
  std::list<GossipLink> admitted;

 protected:
  GossipThread& thread_;

 private:
  friend class GossipThread;

  void become_active() noexcept;

  /// Since the thread last asked.
  std::atomic<bool> has_had_activity_{false};
  std::atomic<bool> is_active_{false};
  bool is_due_ = false;
  /// In the thread's list of active or of idle clients, while it is added.
  std::optional<std::list<GossipClient*>::iterator> place_;
};

class GossipThread {
 public:
  /// That of this process.
  static GossipThread& get();
  /// What tells this process's port from any other that has had its number.
  static std::uint64_t listener(bool loopback_only);

  /// The thread and the port, which it returns, last until each `hold` has been released. Neither
  /// may be called with the lock.
  std::uint16_t hold(bool loopback_only);
  void release(bool loopback_only);
  /// Ends the thread's sleep.
  void wake() const { event_fd_->signal(); }

  [[nodiscard]] GossipLock lock() { return GossipLock(mutex_); }

  // The rest needs the lock, and a hold.

  void add(GossipClient& client);
  /// Waits until the client is not in `step`. It does not unlock after that.
  void remove(GossipClient& client, GossipLock& lock);
  /// Adds a client that stays for good, and that takes over one hold.
  void keep(std::unique_ptr<GossipClient> client);
  /// The thread calls it each `inspection_period`, without the lock.
  void set_tick(void (*tick)()) { tick_ = tick; }
  /// For `step`: has the active clients take another by then.
  void step_again_by(Clock::time_point time) { next_step_ = std::min(next_step_, time); }
  /// For a new link.
  GossipConnection& connection_to(const GossipDestination& destination, Seconds patience);
  /// Until the thread has read its connections again.
  void wait(GossipLock& lock) { changed_.wait_for(lock, inspection_period); }

 private:
  friend class GossipClient;
  class ConnectionInbox;

  /// With `start_mutex_`.
  void release_with_lock(bool loopback_only);
  void run();
  void tick(GossipLock& lock);
  void make_due(GossipClient& client) noexcept;
  void activate(GossipClient& client) noexcept;
  void step_due_clients(GossipLock& lock);
  /// Returns the connections that have something to do.
  std::vector<GossipConnection*> sleep(GossipLock& lock);

  /// Held while the thread or a port starts or ends.
  std::mutex start_mutex_;
  /// By `loopback_only`.
  std::array<int, 2> holds_{};
  std::array<std::uint16_t, 2> ports_{};
  std::thread thread_;
  std::optional<bootstrap::EventFd> event_fd_;

  std::mutex mutex_;
  std::condition_variable changed_;
  bool is_ending_ = false;
  void (*tick_)() = nullptr;
  std::list<GossipConnection> connections_;
  /// By `name_of_client`.
  std::map<bootstrap::Digest, GossipClient*> clients_;
  std::vector<std::unique_ptr<GossipClient>> kept_;
  std::list<GossipClient*> active_, idle_;
  /// It has room for all clients, so that `schedule` cannot fail.
  std::vector<GossipClient*> due_;
  const GossipClient* stepping_ = nullptr;
  Clock::time_point next_tick_;
  Clock::time_point next_step_ = Clock::time_point::max();
  Clock::time_point next_review_;
};

}  // namespace allfold::health
