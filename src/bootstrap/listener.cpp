#include <mutex>

#include "bootstrap/handshake.hpp"
#include "util/process.hpp"

namespace allfold::bootstrap {
namespace {

class ListenerThread {
 public:
  std::uint16_t add(const UniqueId& id, std::shared_ptr<ConnectionHandler> handler,
                    std::uint16_t port, bool loopback_only) {
    const std::scoped_lock locks(start_mutex_, mutex_);
    const std::shared_ptr<ListeningSocket> socket = socket_for(port, loopback_only);
    if (!thread_.joinable()) {
      wake_.emplace();
      thread_ = start_thread("allfold-listen", [this] { run(); });
    }
    acceptor_.add(id, std::move(handler), socket);
    wake_->signal();
    return socket->port();
  }

  void remove(const UniqueId& id) {
    const std::lock_guard start_lock(start_mutex_);
    std::unique_lock lock(mutex_);
    if (!acceptor_.remove(id)) return;
    wake_->signal();
    if (!acceptor_.empty()) return;
    lock.unlock();
    thread_.join();
    wake_.reset();
  }

 private:
  std::shared_ptr<ListeningSocket> socket_for(std::uint16_t port, bool loopback_only) {
    std::weak_ptr<ListeningSocket>& shared = shared_sockets_[loopback_only ? 1 : 0];
    std::shared_ptr<ListeningSocket> socket = shared.lock();
    if (socket && (port == 0 || port == socket->port())) return socket;
    socket = std::make_shared<ListeningSocket>(port, loopback_only);
    if (port == 0) shared = socket;
    return socket;
  }

  void run() {
    for (std::unique_lock lock(mutex_); !acceptor_.empty(); lock.lock()) {
      std::vector<pollfd> events = serve();
      lock.unlock();
      wait_for_any(events, events.empty() ? inspection_period : std::chrono::hours{1});
    }
  }

  /// Returns what to wait for, or nothing if it has to try again in a moment.
  std::vector<pollfd> serve() noexcept {
    wake_->reset();
    bool is_starved = false;
    try {
      acceptor_.accept();
    } catch (const std::exception&) {
      // A port that cannot accept stays ready, so waiting for it would be spinning.
      is_starved = true;
    }
    try {
      acceptor_.serve();
      if (is_starved) return {};
      std::vector<pollfd> events{wake_->event()};
      acceptor_.add_events(events);
      return events;
    } catch (const std::exception&) {
      // Memory is short. Whoever was dropped connects again.
      return {};
    }
  }

  /// Held while the thread starts or ends.
  std::mutex start_mutex_;
  std::mutex mutex_;
  std::thread thread_;
  std::optional<EventFd> wake_;
  std::array<std::weak_ptr<ListeningSocket>, 2> shared_sockets_;
  Acceptor acceptor_{256};
};

}  // namespace

std::uint16_t add_handler(const UniqueId& id, std::shared_ptr<ConnectionHandler> handler,
                          std::uint16_t port, bool loopback_only) {
  return per_process<ListenerThread>().add(id, std::move(handler), port, loopback_only);
}

void remove_handler(const UniqueId& id) { per_process<ListenerThread>().remove(id); }

}  // namespace allfold::bootstrap
