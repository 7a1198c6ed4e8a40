// Failed and abandoned keys take bounded memory, and never meet another step's data for that.
#include <malloc.h>

#include <array>
#include <atomic>
#include <charconv>
#include <filesystem>

#include "keyed/budget.hpp"
#include "keyed/fixture.hpp"
#include "support/address_space.hpp"
#include "support/ranks.hpp"

namespace allfold::test {
namespace {

constexpr std::size_t mib = 1 << 20;

std::size_t heap_in_use() {
  const auto heap = mallinfo2();
  return heap.uordblks + heap.hblkhd;
}

std::ptrdiff_t thread_count() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
}

/// Counts callbacks, where an `OutcomeLog` would keep a record of each.
class Tally {
 public:
  Manager::Callback callback() {
    ++pending_;
    return [this](const Manager::Outcome& outcome) {
      if (!outcome.error) ++successes;
      --pending_;
    };
  }

  void settle() const {
    wait_until([this] { return pending_ == 0; });
  }

  std::atomic<int> successes{0};

 private:
  std::atomic<int> pending_{0};
};

/// Runs `fail(i, tally)` often enough to pass every budget several times over.
template <class Fail>
void expect_bounded_failures(Fail fail, int count = 60'000) {
  Tally tally;
  const std::size_t before = heap_in_use();
  for (int i = 0; i < count; ++i) {
    fail(i, tally);
    if (i % 2000 == 0) tally.settle();
  }
  tally.settle();
  EXPECT_EQ(tally.successes, 0);
  EXPECT_LT(heap_in_use(), before + 16 * mib);
}

/// The future is shared so that it outlives the reading of its exception, whose own count of
/// owners ThreadSanitizer cannot see.
template <class Kind>
SeenOutcome expect_failure(const std::shared_future<int>& future,
                           const std::vector<std::string>& parts = {}) {
  const Error error = expect_error<Kind>([&] { future.get(); }, parts);
  return {.message = error.what(), .culprits = error.ranks()};
}

std::string key_number(int i) { return "step " + std::to_string(i); }

void expect_sum_to_work(Manager& manager, const std::string& key, int size = 2) {
  std::vector<std::array<int, 1>> values(size, {1});
  std::vector<std::future<int>> futures;
  futures.reserve(size);
  for (auto& value : values) futures.push_back(manager.all_reduce({key, size}, {value, value}, {}));
  for (auto& future : futures) future.get();
  EXPECT_EQ(values[0][0], size);
}

/// Fails at once, and leaves the others of its key to come.
const Participant unsound{.input = {nullptr, 1, DataType::uint8}, .rank = 0};

TEST(KeyedLimits, ForgottenFailuresStillKeepLateParticipantsOutOfTheNextUse) {
  Manager manager(cpu());
  expect_bounded_failures([&](int i, Tally& tally) {
    manager.all_gather({key_number(i), 2}, unsound, tally.callback());
  });
  // Rank 1 comes late for the first step, and rank 0 tries again.
  auto late = manager.all_gather({key_number(0), 2}, {.rank = 1});
  auto again = manager.all_gather({key_number(0), 2}, {.rank = 0});
  expect_failure<ResourceError>(late.share(), {"step 0", "retired", "use a new key"});
  expect_failure<ResourceError>(again.share(), {"retired"});

  auto recent = manager.all_gather({key_number(59'999), 2}, {.rank = 1});
  expect_failure<InvalidArgumentError>(recent.share(), {"input is null"});
  expect_sum_to_work(manager, key_number(59'999));
  expect_sum_to_work(manager, "new");
}

TEST(KeyedLimits, KeysThatTimeOutTakeBoundedMemory) {
  Manager manager(cpu(0.001));
  expect_bounded_failures([&](int i, Tally& tally) {
    manager.all_gather({key_number(i), 256}, {.rank = 0}, tally.callback());
  });
}

TEST(KeyedLimits, OneKeyThatFailsAgainAndAgainTakesBoundedMemory) {
  Manager manager(cpu());
  expect_bounded_failures([&](int, Tally& tally) {
    manager.all_gather({std::string(1000, 'k'), 2}, unsound, tally.callback());
  });
}

TEST(KeyedLimits, FailuresThatAnotherNodeNeverComesForTakeBoundedMemory) {
  for (const bool have_met : {true, false}) {
    std::array<Manager, 2> nodes{Manager{cpu()}, Manager{cpu()}};
    const UniqueId id = UniqueId::generate_local();
    const auto on_both = [&](const std::string& key) {
      return std::array{nodes[0].all_gather({key, 2, 1, id}, {.rank = 0}),
                        nodes[1].all_gather({key, 2, 1, id}, {.rank = 1})};
    };
    if (have_met) {
      for (auto& future : on_both("first")) future.get();
    }
    expect_bounded_failures([&](int i, Tally& tally) {
      nodes[0].all_gather({key_number(i), 2, 1, id}, unsound, tally.callback());
    });
    for (auto& future : on_both("new")) future.get();
    // Node 1 comes late for the first step, and node 0 tries again.
    for (auto& future : on_both(key_number(0)))
      expect_failure<ResourceError>(future.share(), {"retired"});
  }
}

TEST(KeyedLimits, FailuresOnEverNewCommunicatorKeysTakeBoundedMemory) {
  Manager manager(cpu());
  expect_bounded_failures(
      [&](int i, Tally& tally) {
        manager.all_gather({key_number(i), 4, 2, UniqueId::generate_local()}, unsound,
                           tally.callback());
      },
      20'000);
}

TEST(KeyedLimits, EndedCommunicatorKeysGiveBackTheirThreads) {
  Manager manager(cpu());
  std::vector<UniqueId> ids(20);
  const std::ptrdiff_t before = thread_count();
  for (UniqueId& id : ids) {
    id = UniqueId::generate_local();
    Manager other(cpu());
    auto theirs = other.all_gather({"key", 2, 1, id}, {.rank = 1});
    manager.all_gather({"key", 2, 1, id}, {.rank = 0}).get();
    theirs.get();
  }
  wait_until([&] { return thread_count() <= before; });
  auto later = manager.all_gather({"key", 2, 1, ids[0]}, {.rank = 0});
  EXPECT_EQ(expect_failure<AbortedError>(later.share()).culprits, std::vector{1});
}

TEST(KeyedLimits, OnlyTheLatestPlacementsKeepTheirCommunicators) {
  Manager manager(cpu());
  const std::ptrdiff_t before = thread_count();
  for (int size = 1; size <= 36; ++size) expect_sum_to_work(manager, "key", size);
  wait_until([&] { return thread_count() <= before + 32; });
  expect_sum_to_work(manager, "key", 1);
}

TEST(KeyedLimits, SignalsThatNobodyComesForTakeBoundedMemory) {
  Manager manager(cpu());
  const std::size_t before = heap_in_use();
  const std::string padding(200, ' ');
  for (int i = 0; i < 200'000; ++i) manager.signal_ready(key_number(i) + padding);
  const auto use = [&](int i) {
    return manager.all_gather({.key = key_number(i) + padding, .size = 1, .wait_for_ready = true},
                              {});
  };
  EXPECT_EQ(use(199'999).get(), 0);
  expect_failure<ResourceError>(use(0).share(), {"ready signals", "use a new key"});
  EXPECT_LT(heap_in_use(), before + 32 * mib);
}

TEST(KeyedLimits, WithoutRanksAKeyThatTimedOutStaysFailed) {
  Manager manager(cpu(0.01));
  // The second may be the first again, and the third and fourth of different steps.
  for (int i = 0; i < 2; ++i)
    expect_failure<TimeoutError>(manager.all_gather({"key", 2}, {}).share());
  std::array futures{manager.all_gather({"key", 2}, {}), manager.all_gather({"key", 2}, {})};
  for (auto& future : futures) expect_failure<TimeoutError>(future.share(), {"use a new key"});
}

TEST(KeyedLimits, WithoutDistinctRanksAKeyThatFailedBeforeItFilledStaysFailed) {
  for (const std::optional<int> rank : {std::optional<int>{}, std::optional{0}}) {
    Manager manager(cpu());
    auto first = manager.all_gather({"key", 4}, {.rank = rank});
    expect_failure<MismatchError>(manager.all_gather({"key", 5}, {.rank = rank}).share());
    expect_failure<MismatchError>(first.share());
    // Both go on to the next step, and must not be taken for the two that are late.
    for (int i = 0; i < 6; ++i) {
      expect_failure<MismatchError>(manager.all_gather({"key", 4}, {.rank = rank}).share(),
                                    {"use a new key"});
    }
  }
}

TEST(KeyedLimits, NumbersBeyondTheLimitsAreRefused) {
  Manager manager(cpu());
  const auto expect_refusal = [&](const Collective& collective, const Participant& participant,
                                  const char* text) {
    const SeenOutcome seen = expect_failure<InvalidArgumentError>(
        manager.all_gather(collective, participant).share(), {text});
    EXPECT_LT(seen.message.size(), 5000U);
  };
  expect_refusal({std::string(mib, 'k'), 1}, {}, "has 1048576 bytes, but the limit is 4096");
  expect_refusal({"a", INT32_MAX}, {}, "from 1 to 4096");
  double value = 0;
  expect_refusal({"b", 1}, {.input = {&value, std::size_t{1} << 45U}}, "128 TiB");
  EXPECT_THROW(manager.signal_ready(std::string(4097, 'k')), InvalidArgumentError);
}

#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)

TEST(KeyedLimits, RunningOutOfMemoryTellsEveryParticipant) {
  for (const std::size_t key_bytes : {10, 300, 4000}) {
    Child starved([&] {
      std::vector<std::future<int>> futures;
      futures.reserve(1 << 20);
      Collective collective{std::string(key_bytes, ' '), 2};
      {
        Manager manager(cpu());
        limit_address_space(32 * mib);
        try {
          while (futures.size() < futures.capacity()) {
            std::to_chars(collective.key.data(), &collective.key.back(), futures.size());
            futures.push_back(manager.all_gather(collective, {.rank = 0}));
          }
        } catch (const ResourceError&) {
          // The caller ran out before the manager did.
        }
      }
      for (std::future<int>& future : futures) EXPECT_THROW(future.get(), Error);
    });
    EXPECT_EQ(starved.join(), 0) << key_bytes;
  }
}

#endif

TEST(KeyedBudget, TakesFewNewKeysForTheMillionThatItHasRetired) {
  keyed::Budget budget(0);
  constexpr int retired = 1'000'000;
  for (int i = 0; i < retired; ++i) {
    const auto charge = budget.charge(key_number(i), 0);
    ASSERT_TRUE(budget.retire_oldest());
  }
  int mistaken = 0;
  for (int i = 0; i < retired; ++i) {
    ASSERT_TRUE(budget.is_retired(key_number(i)));
    mistaken += budget.is_retired(key_number(retired + i)) ? 1 : 0;
  }
  EXPECT_LE(mistaken, 3);
}

}  // namespace
}  // namespace allfold::test
