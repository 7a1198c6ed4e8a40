#include "background.hpp"

#include <pthread.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace allfold::pytorch {
namespace {

using Task = std::function<void()>;

class Pool {
 public:
  /// Never destroyed, since its threads may outlive `main`. A forked child gets a new one.
  static Pool& get() {
    static Pool* pool = [] {
      pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
      return new Pool;
    }();
    return *pool;
  }

  void post(Task task) {
    std::unique_lock lock(mutex_);
    try {
      if (tasks_.size() >= idle_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      lock.unlock();
      return run(std::move(task));
    }
    tasks_.push_back(std::move(task));
    posted_.notify_one();
  }

  /// Runs `task` and drops it.
  void run(Task task) {
    std::unique_lock lock(mutex_);
    const bool keep = exiting_;
    ++running_;
    lock.unlock();
    task();
    if (!keep) task = nullptr;
    lock.lock();
    if (keep) kept_.push_back(std::move(task));
    if (--running_ == 0) quiet_.notify_all();
  }

  void prepare_for_exit() {
    std::unique_lock lock(mutex_);
    exiting_ = true;
    quiet_.wait_for(lock, patience, [this] { return running_ == 0; });
  }

 private:
  static constexpr std::chrono::seconds patience{1};

  void serve() {
    pthread_setname_np(pthread_self(), "allfold-torch");
    for (std::unique_lock lock(mutex_);; lock.lock()) {
      ++idle_;
      posted_.wait_for(lock, patience, [this] { return !tasks_.empty(); });
      --idle_;
      if (tasks_.empty()) return;
      Task task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      run(std::move(task));
    }
  }

  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable quiet_;
  std::deque<Task> tasks_;
  std::vector<Task> kept_;
  std::size_t idle_ = 0;
  std::size_t running_ = 0;
  bool exiting_ = false;
};

}  // namespace

void in_background(Task task) { Pool::get().post(std::move(task)); }

void when_done(const Request& request, std::function<void(std::exception_ptr)> task) {
  // The library may copy its callback, and drops it when it likes; that copy must hold nothing.
  const auto shared = std::make_shared<decltype(task)>(std::move(task));
  request.on_done([shared](const std::exception_ptr& failure) {
    Pool::get().run([task = std::exchange(*shared, nullptr), failure] { task(failure); });
  });
}

void prepare_for_exit() { Pool::get().prepare_for_exit(); }

}  // namespace allfold::pytorch
