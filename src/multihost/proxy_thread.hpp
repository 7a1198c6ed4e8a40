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

namespace allfold::multihost {

/// From the least to the most.
enum class ProxyActivity : std::uint8_t {
  /// There is nothing to do until somebody calls `wake`.
  none,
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

/// Any thread may call it. It polls for a millisecond after anything has moved, and then sleeps.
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
  [[nodiscard]] bool is_asleep() const { return is_asleep_.load(); }

 private:
  void run();

  std::mutex mutex_;
  std::condition_variable woken_;
  std::vector<std::shared_ptr<ProxyClient>> clients_;
  /// Set when `clients_` or `ending_` changes.
  std::atomic<bool> has_changed_{false};
  std::atomic<bool> is_asleep_{false};
  bool ending_ = false;
  std::thread thread_;
};

}  // namespace allfold::multihost
