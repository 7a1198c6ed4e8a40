#include "background.hpp"

#include <Python.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>

#include "allfold/error.hpp"

// glibc exports these two, but no longer declares them.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" void _pthread_cleanup_push(_pthread_cleanup_buffer*, void (*)(void*), void*);
extern "C" void _pthread_cleanup_pop(_pthread_cleanup_buffer*, int);
// NOLINTEND(bugprone-reserved-identifier)

namespace allfold::pytorch {
namespace {

using Task = std::function<void()>;

/// How long an exit waits for running tasks, and a watchdog before it gives up.
constexpr std::chrono::seconds grace_period{1};
constexpr std::chrono::seconds idle_thread_lifetime{1};

[[noreturn]] void sleep_for_ever() {
  for (;;) pause();
}

/// While Python exits, it calls `pthread_exit` on a thread that asks for the GIL, as one in a
/// future's callback does. Unwinding PyTorch's frames would abort the process, so the thread sleeps
/// instead. glibc runs a handler that is not on the stack before it unwinds any frame.
class SleepInsteadOfExit {
 public:
  SleepInsteadOfExit() {
    _pthread_cleanup_push(
        handler_.get(), [](void*) { stop_if_exited(); }, nullptr);
  }
  SleepInsteadOfExit(const SleepInsteadOfExit&) = delete;
  SleepInsteadOfExit& operator=(const SleepInsteadOfExit&) = delete;
  ~SleepInsteadOfExit() { _pthread_cleanup_pop(handler_.get(), 0); }

 private:
  std::unique_ptr<_pthread_cleanup_buffer> handler_ = std::make_unique<_pthread_cleanup_buffer>();
};

class BackgroundPool {
 public:
  void submit(Task task) {
    std::unique_lock lock(mutex_);
    try {
      if (tasks_.size() >= idle_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      lock.unlock();
      return task();
    }
    tasks_.push_back(std::move(task));
    ++unfinished_;
    lock.unlock();
    submitted_.notify_one();
  }

  void prepare_for_exit() {
    std::unique_lock lock(mutex_);
    exiting_thread_ = std::this_thread::get_id();
    is_exiting_ = true;
    finished_.wait_for(lock, grace_period, [this] { return unfinished_ == 0; });
    has_exited_ = true;
  }

  [[nodiscard]] bool is_exiting() const { return is_exiting_; }

  void stop_if_exited() const {
    if (!has_exited_ || std::this_thread::get_id() == exiting_thread_) return;
    if (Py_IsInitialized() == 0 || PyGILState_Check() == 0) sleep_for_ever();
  }

 private:
  void serve() {
    pthread_setname_np(pthread_self(), "allfold-torch");
    survive_exit();
    for (std::unique_lock lock(mutex_);;) {
      ++idle_;
      submitted_.wait_for(lock, idle_thread_lifetime, [this] { return !tasks_.empty(); });
      --idle_;
      if (tasks_.empty()) return;
      Task task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      stop_if_exited();
      task();
      stop_if_exited();
      task = nullptr;
      lock.lock();
      if (--unfinished_ == 0) finished_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable submitted_;
  std::condition_variable finished_;
  std::deque<Task> tasks_;
  std::size_t idle_ = 0;
  std::size_t unfinished_ = 0;
  std::thread::id exiting_thread_;
  std::atomic<bool> is_exiting_{false};
  std::atomic<bool> has_exited_{false};
};

}  // namespace

void OwningProcess::check() const {
  if (is_this_process()) return;
  throw UsageError("this group belongs to the parent process; a forked child must make its own");
}

void in_background(Task task) { per_process<BackgroundPool>().submit(std::move(task)); }

std::jthread start_watchdog(Task give_up) {
  return std::jthread([give_up = std::move(give_up)](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any{}.wait_for(lock, stop, grace_period, [] { return false; });
    if (!stop.stop_requested()) give_up();
  });
}

void prepare_for_exit() { per_process<BackgroundPool>().prepare_for_exit(); }

void survive_exit() {
  // The first thread is the one that exits.
  thread_local const auto guard =
      syscall(SYS_gettid) == getpid() ? nullptr : std::make_unique<SleepInsteadOfExit>();
}

bool is_exiting() { return per_process<BackgroundPool>().is_exiting(); }

void stop_if_exited() { per_process<BackgroundPool>().stop_if_exited(); }

}  // namespace allfold::pytorch
