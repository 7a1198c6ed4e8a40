// Runs a test's body on several CPU ranks, as threads or as forked processes.
#pragma once

#include <gtest/gtest.h>
#include <sys/types.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <functional>
#include <initializer_list>
#include <memory>
#include <new>
#include <string>
#include <vector>

#include "allfold/allfold.hpp"

namespace allfold::test {

using Seconds = std::chrono::duration<double>;
using RankBody = std::function<void(Communicator&)>;

/// On the CPU, with a timeout that turns a hang into a failure.
inline Options cpu(double timeout = 60) {
  return {.device = Device::cpu(), .timeout = Seconds{timeout}};
}

/// On a clock that all processes share.
double now();
void sleep_for(double seconds);
/// Fails the test if it takes a minute.
void wait_until(const std::function<bool()>& condition);

/// Runs `body(index)` on each of `count` threads. An exception fails the test.
void in_parallel(int count, const std::function<void(int)>& body);

/// A forked process. An exception or a failed expectation in it makes its exit code 1.
class Child {
 public:
  explicit Child(const std::function<void()>& body);
  Child(Child&& other) noexcept;
  Child& operator=(Child&&) = delete;
  /// Kills it, unless it has been joined.
  ~Child();

  [[nodiscard]] pid_t pid() const { return pid_; }
  void signal(int number) const;
  /// Its exit code, or minus the signal that ended it.
  int join();

 private:
  pid_t pid_;
};

/// One process for each rank, which runs `body` once it has joined the others.
std::vector<Child> start_ranks(int size, const RankBody& body, const Options& options = cpu());
/// Expects each to exit cleanly, but for those in `except`.
void join_all(std::vector<Child>& children, std::initializer_list<int> except = {});

enum class Placement : std::uint8_t { threads, processes, two_threads_a_process };
std::string name(Placement placement);

void on_ranks(Placement placement, int size, const RankBody& body, const Options& options = cpu());

inline void on_threads(int size, const RankBody& body, const Options& options = cpu()) {
  on_ranks(Placement::threads, size, body, options);
}
inline void on_processes(int size, const RankBody& body, const Options& options = cpu()) {
  on_ranks(Placement::processes, size, body, options);
}

std::shared_ptr<void> map_shared(std::size_t bytes);

/// A value-initialised `T` that forked processes share.
template <class T>
std::shared_ptr<T> shared() {
  const std::shared_ptr<void> memory = map_shared(sizeof(T));
  return {memory, new (memory.get()) T{}};
}

/// Sets a variable until the end of the scope.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const std::string& value);
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable();

 private:
  const char* name_;
};

void expect_mentions(const std::string& message, const std::vector<std::string>& parts);

/// Expects `call` to throw a `Kind` whose message has each of `parts`, and returns that.
template <class Kind, class Call>
Error expect_error(Call&& call, const std::vector<std::string>& parts = {}) {
  try {
    call();
    ADD_FAILURE() << "nothing was thrown";
  } catch (const Kind& error) {
    expect_mentions(error.what(), parts);
    return error;
  }
  return UsageError("nothing was thrown");
}

}  // namespace allfold::test
