#include "bench/control.hpp"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstring>
#include <mutex>

namespace allfold::bench {
namespace {

constexpr int grace_seconds = 2;

std::atomic<const char*> current_activity;

void give_up(int /*signal*/) {
  for (const char* text : {"allfold-bench: timed out in ", current_activity.load(), "\n"}) {
    if (write(STDERR_FILENO, text, std::strlen(text)) < 0) break;
  }
  _exit(1);
}

}  // namespace

void expect_progress(const char* activity, int seconds) {
  static std::once_flag installed;
  std::call_once(installed, [] { std::signal(SIGALRM, give_up); });
  current_activity = activity;
  alarm(seconds + grace_seconds);
}

}  // namespace allfold::bench
