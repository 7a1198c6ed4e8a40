#include "multihost/proxy_thread.hpp"

#include <algorithm>
#include <map>

#include "util/back_off.hpp"
#include "util/process.hpp"

namespace allfold::multihost {
namespace {

constexpr BackOff back_off = spin_then_sleep;
/// The gaps between the calls of a step, or between steps, are mostly shorter than this.
constexpr std::chrono::milliseconds time_for_naps{250};
constexpr std::chrono::microseconds longest_nap{100};

}  // namespace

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
  if (!is_asleep()) return;
  {
    const std::lock_guard lock(mutex_);
    state_ = ProxyState::awake;
  }
  woken_.notify_one();
}

bool ProxyThread::sleep(ProxyActivity activity, Clock::duration waited) {
  std::unique_lock lock(mutex_);
  const auto is_woken = [this] { return !is_asleep(); };
  if (waited < time_for_naps)
    return woken_.wait_for(
        lock, std::min<Clock::duration>(waited / back_off.sleep_divisor, longest_nap), is_woken);
  if (activity == ProxyActivity::waiting)
    return woken_.wait_for(lock, back_off.longest_sleep, is_woken);
  woken_.wait(lock, is_woken);
  return true;
}

void ProxyThread::run() {
  std::vector<std::shared_ptr<ProxyClient>> clients;
  // It starts asleep.
  for (Clock::time_point last_move = Clock::now() - time_for_naps;;) {
    const Clock::duration waited = Clock::now() - last_move;
    const bool may_sleep = waited >= back_off.yield_until;
    // Whoever gives it work after the coming look at its clients sees whether it has to be woken.
    if (may_sleep) state_ = waited < time_for_naps ? ProxyState::napping : ProxyState::asleep;
    if (has_changed_.load()) {
      const std::lock_guard lock(mutex_);
      if (ending_) return;
      clients = clients_;
      has_changed_ = false;
    }
    ProxyActivity activity = ProxyActivity::none;
    for (const auto& client : clients) activity = std::max(activity, client->poll());

    if (activity == ProxyActivity::moving) {
      if (may_sleep) state_ = ProxyState::awake;
      last_move = Clock::now();
    } else if (!may_sleep) {
      back_off.pause(waited);
    } else if (activity == ProxyActivity::none && waited < time_for_naps) {
      // It must not be taken to be napping while it sleeps for good.
      last_move = Clock::now() - time_for_naps;
    } else if (sleep(activity, waited)) {
      last_move = Clock::now();
    }
  }
}

}  // namespace allfold::multihost
