// Runs a test on the CPU and on a GPU, and collects what the participants are told.
#pragma once

#include <gtest/gtest.h>

#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "allfold/manager.hpp"
#include "allfold/memory.hpp"
#include "allfold/system.hpp"

namespace allfold::test {

using Collective = Manager::Collective;
using Participant = Manager::Participant;

struct SeenOutcome {
  int times = 0;
  int rank = -1;
  std::optional<ErrorKind> kind{};
  std::string message{};
  std::vector<int> culprits{};
};

/// Outlives the managers, and then expects each of its callbacks to have run exactly once.
class OutcomeLog {
 public:
  ~OutcomeLog() {
    for (const SeenOutcome& seen : seen_) EXPECT_EQ(seen.times, 1) << seen.message;
  }

  Manager::Callback callback() {
    const std::lock_guard lock(mutex_);
    ++pending_;
    return [this, seen = &seen_.emplace_back()](const Manager::Outcome& outcome) {
      const std::lock_guard held(mutex_);
      *seen = {seen->times + 1, outcome.rank};
      if (const auto& error = outcome.error)
        *seen = {seen->times, seen->rank, error->kind(), error->what(), error->ranks()};
      if (--pending_ == 0) settled_.notify_all();
    };
  }

  /// Waits for the callbacks made since the last call, and returns them in that order.
  std::vector<SeenOutcome> settle() {
    std::unique_lock lock(mutex_);
    EXPECT_TRUE(settled_.wait_for(lock, std::chrono::seconds{60}, [&] { return pending_ == 0; }));
    return {seen_.begin() + std::exchange(taken_, std::ssize(seen_)), seen_.end()};
  }

  void expect_success() {
    for (const SeenOutcome& seen : settle()) ASSERT_FALSE(seen.kind) << seen.message;
  }

  /// Returns the first.
  SeenOutcome expect_failure(ErrorKind kind, const std::string& text) {
    const std::vector<SeenOutcome> all = settle();
    for (const SeenOutcome& seen : all) {
      EXPECT_EQ(seen.kind, kind) << seen.message;
      EXPECT_NE(seen.message.find(text), std::string::npos) << seen.message << "\nlacks\n" << text;
    }
    return all.at(0);
  }

 private:
  std::mutex mutex_;
  std::condition_variable settled_;
  std::deque<SeenOutcome> seen_;
  std::ptrdiff_t taken_ = 0;
  int pending_ = 0;
};

/// The parameter says whether it is on a GPU.
class OnEachDevice : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    if (GetParam() && gpu_count() == 0) GTEST_SKIP() << "no GPU";
  }

  static Device device() { return GetParam() ? Device::cuda(0) : Device::cpu(); }
  static Options options(double timeout = 50) {
    return {.device = device(), .timeout = std::chrono::duration<double>{timeout}};
  }

  /// A copy on the device, which lasts as long as the test.
  Buffer upload(const std::vector<float>& values) {
    float* memory = memory_.emplace_back(allocate_array<float>(values.size(), device())).get();
    copy(memory, values.data(), values.size() * sizeof(float));
    return {memory, values.size()};
  }

  static std::vector<float> download(ConstBuffer buffer) {
    std::vector<float> values(buffer.count);
    copy(values.data(), buffer.data, buffer.bytes());
    return values;
  }

  OutcomeLog outcomes;

 private:
  std::vector<Allocation<float>> memory_;
};

inline std::string device_name(const testing::TestParamInfo<bool>& info) {
  return info.param ? "cuda" : "cpu";
}

}  // namespace allfold::test
