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

struct Told {
  int times = 0;
  int rank = -1;
  std::optional<ErrorKind> kind{};
  std::string message{};
  std::vector<int> culprits{};
};

/// Outlives the managers, and then expects each of its callbacks to have run exactly once.
class Ledger {
 public:
  ~Ledger() {
    for (const Told& told : told_) EXPECT_EQ(told.times, 1) << told.message;
  }

  Manager::Callback callback() {
    const std::lock_guard lock(mutex_);
    ++pending_;
    return [this, told = &told_.emplace_back()](const Manager::Outcome& outcome) {
      const std::lock_guard held(mutex_);
      *told = {told->times + 1, outcome.rank};
      if (const auto& error = outcome.error)
        *told = {told->times, told->rank, error->kind(), error->what(), error->ranks()};
      if (--pending_ == 0) settled_.notify_all();
    };
  }

  /// Waits for the callbacks made since the last call, and returns them in that order.
  std::vector<Told> settle() {
    std::unique_lock lock(mutex_);
    EXPECT_TRUE(settled_.wait_for(lock, std::chrono::seconds{60}, [&] { return pending_ == 0; }));
    return {told_.begin() + std::exchange(taken_, std::ssize(told_)), told_.end()};
  }

  void expect_success() {
    for (const Told& told : settle()) ASSERT_FALSE(told.kind) << told.message;
  }

  /// Returns the first.
  Told expect_failure(ErrorKind kind, const std::string& text) {
    const std::vector<Told> all = settle();
    for (const Told& told : all) {
      EXPECT_EQ(told.kind, kind) << told.message;
      EXPECT_NE(told.message.find(text), std::string::npos) << told.message << "\nlacks\n" << text;
    }
    return all.at(0);
  }

 private:
  std::mutex mutex_;
  std::condition_variable settled_;
  std::deque<Told> told_;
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

  Ledger ledger;

 private:
  std::vector<Allocation<float>> memory_;
};

inline std::string device_name(const testing::TestParamInfo<bool>& info) {
  return info.param ? "cuda" : "cpu";
}

}  // namespace allfold::test
