// The threads that move GPU ranks' bytes between hosts. All communicators of a process share them:
// thread k serves connection k of each. There is one thread, unless TCP needs several connections.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "util/clock.hpp"

namespace allfold::multihost {

/// From the least to the most.
enum class ProxyActivity : std::uint8_t {
  /// There is nothing to do until somebody calls `wake`.
  none,
  /// The same, but it is worth looking for a while, so that nobody need call that.
  lingering,
  /// Something may happen that wakes nobody.
  waiting,
  moving,
};

class ProxyClient {
 public:
  ProxyClient() = default;
  ProxyClient(const ProxyClient&) = delete;
  ProxyClient& operator=(const ProxyClient&) = delete;
  virtual ~ProxyClient() = default;

  /// Never waits or throws.
  virtual ProxyActivity poll() = 0;
};

/// Any thread may call it. It polls for a millisecond after anything has moved, and then sleeps: in
/// short naps for a quarter of a second, and after that for as long as its clients allow.
class ProxyThread {
 public:
  /// The process's thread for a connection's number. It ends once nobody holds it.
  static std::shared_ptr<ProxyThread> get(int connection);

  ProxyThread();
  ProxyThread(const ProxyThread&) = delete;
  ProxyThread& operator=(const ProxyThread&) = delete;
  ~ProxyThread();

  void add(std::shared_ptr<ProxyClient> client);
  /// The client may yet be polled once more.
  void remove(const ProxyClient& client);
  /// Costs next to nothing unless it is asleep.
  void wake();
  [[nodiscard]] bool is_asleep() const { return state_.load() != ProxyState::awake; }
  /// If so, it will look at its clients again within a fraction of a millisecond.
  [[nodiscard]] bool is_napping() const { return state_.load() == ProxyState::napping; }

 private:
  enum class ProxyState : std::uint8_t { awake, napping, asleep };

  void run();
  /// Returns whether it was woken.
  bool sleep(ProxyActivity activity, Clock::duration waited);

  std::mutex mutex_;
  std::condition_variable woken_;
  std::vector<std::shared_ptr<ProxyClient>> clients_;
  /// Set when `clients_` or `ending_` changes.
  std::atomic<bool> has_changed_{false};
  std::atomic<ProxyState> state_{ProxyState::awake};
  bool ending_ = false;
  std::thread thread_;
};

}  // namespace allfold::multihost
