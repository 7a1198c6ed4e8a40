// A machine with many threads and weakly ordered memory. Threads are fibres that a seeded scheduler
// switches at every memory access. A store reaches the thread's block at its next barrier, and
// everyone else after a random delay or at a fence.
#pragma once

#include <ucontext.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <random>
#include <vector>

namespace allfold::simulator {

class Machine {
 public:
  /// Holds threads until `threads` of them have come.
  struct Barrier {
    std::size_t threads = 0;
    std::vector<int> waiting{};
    bool all_true = true;
    bool result = true;
  };

  explicit Machine(std::uint64_t seed) : random_(seed) {}

  /// A thread with `slowness` n gets a turn 1/n as often.
  void add_thread(int block, int slowness, std::function<void()> body);
  /// Runs until every thread has returned, calling `host` now and then.
  void run(const std::function<void()>& host);
  [[nodiscard]] std::uint64_t now() const { return now_; }

  // For the thread that is running. Accesses are of at most 16 bytes.
  void yield();
  void load(void* value, const void* address, std::size_t bytes);
  void store(void* address, const void* value, std::size_t bytes);
  /// Of a multiple of 16 bytes, which nobody sees in part.
  void store_whole(void* address, const void* value, std::size_t bytes);
  /// Returns whether all threads passed true.
  bool sync(Barrier& barrier, bool value);
  /// Publishes the stores that this thread can see.
  void fence();

 private:
  struct Fibre {
    int block;
    int slowness;
    std::function<void()> body;
    std::unique_ptr<char[]> stack;
    ucontext_t context;
  };

  struct Store {
    static constexpr int whole_block = -1;

    int block;
    int thread;
    std::uint64_t due;
    std::byte* address;
    std::size_t bytes;
    std::array<std::byte, 16> value;
  };

  static void enter();
  [[nodiscard]] bool is_visible(const Store& store) const;
  void commit(const std::function<bool(const Store&)>& ready);
  void leave_runnable();

  std::mt19937_64 random_;
  std::deque<Fibre> threads_;
  std::vector<int> runnable_;
  int current_ = 0;
  ucontext_t scheduler_{};
  /// Oldest first.
  std::vector<Store> pending_;
  std::uint64_t now_ = 0;
};

}  // namespace allfold::simulator
