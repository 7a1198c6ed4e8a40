#include "multihost/proxy_thread.hpp"

#include <algorithm>
#include <map>

#include "util/back_off.hpp"
#include "util/process.hpp"

namespace allfold::multihost {

std::shared_ptr<ProxyThread> ProxyThread::get(int connection) {
  auto& [mutex, threads] = per_process<Guarded<std::map<int, std::weak_ptr<ProxyThread>>>>();
  const std::lock_guard lock(mutex);
  std::shared_ptr<ProxyThread> thread = threads[connection].lock();
  if (!thread) threads[connection] = thread = std::make_shared<ProxyThread>();
  return thread;
}

ProxyThread::ProxyThread() : thread_(start_thread("allfold-proxy", [this] { run(); })) {}

ProxyThread::~ProxyThread() {
  {
    const std::lock_guard lock(mutex_);
    ending_ = true;
    has_changed_ = true;
  }
  wake();
  thread_.join();
}

void ProxyThread::add(std::shared_ptr<ProxyClient> client) {
  const std::lock_guard lock(mutex_);
  clients_.push_back(std::move(client));
  has_changed_ = true;
}

void ProxyThread::remove(const ProxyClient& client) {
  {
    const std::lock_guard lock(mutex_);
    std::erase_if(clients_, [&](const auto& each) { return each.get() == &client; });
    has_changed_ = true;
  }
  wake();
}

void ProxyThread::wake() {
  if (!is_asleep_.load()) return;
  {
    const std::lock_guard lock(mutex_);
    is_asleep_ = false;
  }
  woken_.notify_one();
}

void ProxyThread::run() {
  constexpr BackOff back_off = spin_then_sleep;
  std::vector<std::shared_ptr<ProxyClient>> clients;
  // It starts asleep.
  for (Clock::time_point last_move = Clock::now() - back_off.yield_until;;) {
    const Clock::duration waited = Clock::now() - last_move;
    // Whoever gives it work after this last look sees that it has to be woken.
    const bool may_sleep = waited >= back_off.yield_until;
    if (may_sleep) is_asleep_ = true;
    if (has_changed_.load()) {
      const std::lock_guard lock(mutex_);
      if (ending_) return;
      clients = clients_;
      has_changed_ = false;
    }
    ProxyActivity activity = ProxyActivity::none;
    for (const auto& client : clients) activity = std::max(activity, client->poll());

    if (activity == ProxyActivity::moving) {
      if (may_sleep) is_asleep_ = false;
      last_move = Clock::now();
    } else if (!may_sleep) {
      back_off.pause(waited);
    } else {
      std::unique_lock lock(mutex_);
      const auto is_woken = [this] { return !is_asleep_.load(); };
      if (activity == ProxyActivity::none) {
        woken_.wait(lock, is_woken);
      } else {
        woken_.wait_for(lock, std::min(waited / back_off.sleep_divisor, back_off.longest_sleep),
                        is_woken);
      }
      if (is_woken()) last_move = Clock::now();
    }
  }
}

}  // namespace allfold::multihost
