#include "bootstrap/listener.hpp"

#include <deque>
#include <map>
#include <mutex>
#include <set>

#include "bootstrap/handshake.hpp"
#include "util/process.hpp"

namespace allfold::bootstrap {
namespace {

/// Connections that have not proved themselves. The oldest gives way, and a rank dials again.
constexpr std::size_t max_unproved = 256;

class Switchboard {
 public:
  std::uint16_t open(const UniqueId& id, std::shared_ptr<ConnectionHandler> office,
                     std::uint16_t number, bool loopback_only) {
    const std::lock_guard opening(opening_);
    const std::lock_guard lock(mutex_);
    std::weak_ptr<Port>& usual = usual_ports_[loopback_only ? 1 : 0];
    std::shared_ptr<Port> port = number == 0 ? usual.lock() : nullptr;
    if (!port) port = std::make_shared<Port>(number, loopback_only);
    if (number == 0) usual = port;
    if (!thread_.joinable()) {
      bell_.emplace();
      thread_ = start_thread("allfold-listen", [this] { run(); });
    }
    desks_[handler_name(id)] = {id, std::move(office), port};
    bell_->ring();
    return port->number();
  }

  void close(const UniqueId& id) {
    const std::lock_guard opening(opening_);
    std::unique_lock lock(mutex_);
    if (desks_.erase(handler_name(id)) == 0) return;
    bell_->ring();
    if (!desks_.empty()) return;
    lock.unlock();
    thread_.join();
    visitors_.clear();
    bell_.reset();
  }

 private:
  struct Desk {
    UniqueId id;
    std::shared_ptr<ConnectionHandler> office;
    std::shared_ptr<Port> port;
  };

  struct Visitor {
    Connection connection;
    std::uint64_t nonce;
  };

  void run() {
    for (std::unique_lock lock(mutex_); !desks_.empty(); lock.lock()) {
      std::vector<pollfd> events;
      try {
        events = serve();
      } catch (const std::exception&) {
        // Memory is short. Whoever was dropped dials again.
      }
      lock.unlock();
      wait_for_any(events, events.empty() ? inspection_period : std::chrono::hours{1});
    }
  }

  std::vector<pollfd> serve() {
    bell_->reset();
    std::vector<pollfd> events{bell_->event()};
    std::set<const Port*> ports;
    for (const auto& [name, desk] : desks_) ports.insert(desk.port.get());
    bool starved = false;
    for (const Port* port : ports) {
      for (std::size_t turn = 0; turn < max_unproved / 4; ++turn) {
        Connection connection = port->accept();
        starved |= !connection && (errno == EMFILE || errno == ENFILE);
        if (!connection) break;
        if (visitors_.size() == max_unproved) visitors_.pop_front();
        Visitor& visitor = visitors_.emplace_back(Visitor{std::move(connection), random_word()});
        visitor.connection.send(Challenge{visitor.nonce});
      }
      events.push_back(port->event());
    }
    for (Visitor& visitor : visitors_) hear(visitor);
    std::erase_if(visitors_, [](const Visitor& visitor) { return !visitor.connection; });
    for (const Visitor& visitor : visitors_) events.push_back(visitor.connection.event());
    for (const auto& [name, desk] : desks_) desk.office->serve(events);
    // A port that cannot accept stays ready, so waiting for it would be spinning.
    if (starved) events.clear();
    return events;
  }

  void hear(Visitor& visitor) {
    const auto message = visitor.connection.receive();
    if (!message) return;
    Connection connection = std::exchange(visitor.connection, {});
    const auto* knock = std::get_if<Knock>(&*message);
    const auto desk = knock == nullptr ? desks_.end() : desks_.find(knock->place);
    if (desk == desks_.end() || !desk->second.office->is_open()) return;
    const Hello& hello = knock->hello;
    if (hello.proof != prove(desk->second.id, "caller", visitor.nonce) || hello.rank < 0 ||
        hello.rank >= hello.size || hello.size > max_ranks)
      return;
    connection.send(Admission{prove(desk->second.id, "office", hello.nonce), 0});
    desk->second.office->admit(std::move(connection), *knock);
  }

  /// Held while the thread starts or ends.
  std::mutex opening_;
  std::mutex mutex_;
  std::thread thread_;
  std::optional<EventFd> bell_;
  std::array<std::weak_ptr<Port>, 2> usual_ports_;
  std::map<Digest, Desk> desks_;
  std::deque<Visitor> visitors_;
};

}  // namespace

std::uint16_t add_handler(const UniqueId& id, std::shared_ptr<ConnectionHandler> office,
                          std::uint16_t port, bool loopback_only) {
  return per_process<Switchboard>().open(id, std::move(office), port, loopback_only);
}

void remove_handler(const UniqueId& id) { per_process<Switchboard>().close(id); }

}  // namespace allfold::bootstrap
