#include "bench/library_threads.hpp"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <string>
#include <thread>

#include "util/text.hpp"

namespace allfold::bench {
namespace {

constexpr std::chrono::microseconds look_interval{100};
constexpr std::chrono::milliseconds longest_wait{100};

/// 0 for the clock of a thread that has ended.
double microseconds_on(clockid_t clock) {
  timespec time{};
  if (clock_gettime(clock, &time) != 0) return 0;
  return static_cast<double>(time.tv_sec) * 1e6 + static_cast<double>(time.tv_nsec) / 1e3;
}

/// Linux's number for a thread's CPU clock. `pthread_getcpuclockid` needs the thread's handle,
/// and the process's clock lags by a timer tick for every other thread that is running.
clockid_t cpu_clock_of(pid_t thread) {
  constexpr unsigned scheduler_time_of_one_thread = 6;
  return static_cast<clockid_t>(~static_cast<unsigned>(thread) << 3 | scheduler_time_of_one_thread);
}

/// Also true of a thread that waits for a core.
bool is_runnable(pid_t thread) {
  std::string line;
  std::getline(std::ifstream{concat("/proc/self/task/", thread, "/stat")}, line);
  const std::size_t end_of_name = line.rfind(')');
  return end_of_name != std::string::npos && line.compare(end_of_name, 3, ") R") == 0;
}

}  // namespace

double own_cpu_time() { return microseconds_on(CLOCK_THREAD_CPUTIME_ID); }

void LibraryThreads::assign_new(std::optional<std::size_t> library) {
  for (const auto& entry : std::filesystem::directory_iterator{"/proc/self/task"}) {
    const auto thread = parse_number<pid_t>(entry.path().filename().string());
    if (thread && *thread != gettid()) owners_.try_emplace(*thread, library);
  }
}

bool LibraryThreads::is_running(std::size_t library) const {
  return std::ranges::any_of(owners_, [&](const auto& entry) {
    return entry.second == library && is_runnable(entry.first);
  });
}

bool LibraryThreads::wait_until_idle(std::size_t library) const {
  const auto deadline = std::chrono::steady_clock::now() + longest_wait;
  // One look could fall into a short nap of a thread that polls.
  for (int idle_looks = 0; idle_looks < 2;) {
    std::this_thread::sleep_for(look_interval);
    idle_looks = is_running(library) ? 0 : idle_looks + 1;
    if (idle_looks == 0 && std::chrono::steady_clock::now() > deadline) return false;
  }
  return true;
}

double LibraryThreads::cpu_time(std::size_t library) const {
  double total = 0;
  for (const auto& [thread, owner] : owners_) {
    if (owner.value_or(library) == library) total += microseconds_on(cpu_clock_of(thread));
  }
  return total;
}

}  // namespace allfold::bench
