#include "bootstrap/client.hpp"

#include <algorithm>

#include "bootstrap/polling.hpp"
#include "core/failure.hpp"
#include "util/process.hpp"

namespace allfold::bootstrap {

std::chrono::milliseconds Client::period() const {
  using std::chrono::milliseconds;
  const Clock::time_point now = Clock::now();
  const auto waited = std::chrono::ceil<milliseconds>(now - start_);
  const milliseconds usual =
      std::clamp(waited / 2, inspection_period, inspection_period_for(size()));
  if (!close_watch_) return usual;
  const auto left = std::chrono::ceil<milliseconds>(*close_watch_ - now);
  return std::clamp(std::max(left, -left / 2), milliseconds{1}, usual);
}

void Client::watch_closely_from(Clock::time_point time) {
  close_watch_ = time;
  next_watch_ = std::min(next_watch_, time);
}

void Client::wait_until(const std::function<bool()>& done) {
  for (advance(); !done();) {
    throw_if_failed();
    sleep();
    run_watch();
    advance();
    if (done()) return;
    throw_if_failed();
    check_time();
  }
}

void Client::check() {
  advance();
  throw_if_failed();
  run_watch();
  check_time();
}

void Client::run_watch() {
  if (Clock::now() < next_watch_) return;
  next_watch_ = Clock::now() + period();
  check_interrupt();
  if (watch_) watch_();
}

void Client::run(const std::function<void()>& steps) {
  try {
    steps();
  } catch (...) {
    fail(as_seen_by_peers(std::current_exception(), rank()));
    throw;
  }
}

}  // namespace allfold::bootstrap
