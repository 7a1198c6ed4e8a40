// The rules that turn waits into stragglers and slow links, on made-up times.
#include <gtest/gtest.h>

#include <atomic>
#include <random>
#include <thread>

#include "health/burst_waits.hpp"
#include "health/link_meter.hpp"
#include "health/wait_log.hpp"
#include "support/ranks.hpp"
#include "transport/transit_timer.hpp"

namespace allfold::test {
namespace {

using health::WaitEntry;

constexpr std::int64_t millisecond = 1'000'000;

/// Steps of 100 ms, in each of which some rank is late by chance, unless a slow one is later.
std::vector<Delay> steps_with(int size, const std::vector<int>& slow, double noise,
                              int steps = 200) {
  std::mt19937 random(size);
  std::vector<Delay> delays;
  for (int step = 1; step <= steps; ++step) {
    Delay delay{static_cast<int>(random() % size), std::exponential_distribution{1 / noise}(random),
                step * 0.1};
    if (!slow.empty() && delay.seconds < 0.005)
      delay = {slow[random() % slow.size()], 0.005, delay.time};
    delays.push_back(delay);
  }
  return delays;
}

std::vector<int> stragglers_in(int size, const std::vector<Delay>& delays) {
  std::vector<int> ranks;
  for (int rank = 0; const double slowdown : find_slowdowns(size, delays)) {
    if (slowdown > 0) ranks.push_back(rank);
    ++rank;
  }
  return ranks;
}

TEST(Stragglers, OnlyRanksThatAreLateAgainAndAgainAreNamed) {
  EXPECT_EQ(stragglers_in(8, steps_with(8, {5}, 0.002)), std::vector{5});
  EXPECT_EQ(stragglers_in(2, steps_with(2, {0}, 0.001)), std::vector{0});
  EXPECT_EQ(stragglers_in(8, steps_with(8, {4, 5, 6, 7}, 0.001)), (std::vector{4, 5, 6, 7}));
  for (const int size : {2, 3, 8, 64}) {
    for (const int steps : {5, 30, 1000})
      EXPECT_TRUE(stragglers_in(size, steps_with(size, {}, 0.02, steps)).empty()) << size;
  }
}

TEST(Stragglers, ALongStartNeitherNamesARankNorHidesOne) {
  for (const std::vector<int>& slow : {std::vector<int>{}, std::vector{5}}) {
    std::vector<Delay> delays{{2, 30, -100}, {2, 8, -50}};
    std::ranges::copy(steps_with(8, slow, 0.001), std::back_inserter(delays));
    EXPECT_EQ(stragglers_in(8, delays), slow);
  }
}

TEST(Stragglers, TheTallyTurnsToARankThatBecomesSlow) {
  health::DelayTally tally{std::vector<health::Lateness>(4)};
  for (int step = 1; step <= 40'000; ++step) {
    tally.add({step < 36'000 ? 1 : 3, 0.005, step * 0.1});
    tally.age();
  }
  EXPECT_EQ(tally.slowdowns()[1], 0);
  EXPECT_NEAR(tally.slowdowns()[3], 0.05, 0.005);
  EXPECT_EQ(tally.ranks[1].count, 35'999U);
}

TEST(Stragglers, TimeWithoutDelaysClearsARank) {
  health::DelayTally tally{std::vector<health::Lateness>(2)};
  for (int step = 1; step <= 20; ++step) tally.add({1, 0.01, step * 0.02});
  EXPECT_GT(tally.slowdowns()[1], 0);
  for (int step = 21; step <= 1000; ++step) tally.pass(step * 0.02);
  EXPECT_EQ(tally.slowdowns()[1], 0);
}

TEST(WaitLogs, ARankThatWasHeldUpIsNotBlamed) {
  std::vector<health::WaitLog> logs(4);
  for (std::uint32_t key = 1; key <= 50; ++key) {
    const std::int64_t time = key * 100 * millisecond;
    for (const int rank : {0, 1}) logs[rank].add({WaitEntry::Kind::wait, key, millisecond, time});
    logs[2].add({WaitEntry::Kind::held_up, key, millisecond, time});
  }
  const health::LoggedDelays found = health::find_delays(logs, 5001 * millisecond);
  // The ranks may not all have logged the last collective yet.
  ASSERT_EQ(found.delays.size(), 49U);
  for (const Delay& delay : found.delays) {
    EXPECT_EQ(delay.rank, 3);
    EXPECT_NEAR(delay.seconds, 1e-3, 1e-6);
  }
  EXPECT_EQ(found.tallied, (std::vector<std::uint64_t>{49, 49, 49, 0}));
  EXPECT_EQ(health::find_delays(logs, 6000 * millisecond).delays.size(), 50U);
}

TEST(WaitLogs, ARankWhoseEntriesAreLostOrOnTheirWayIsNotBlamed) {
  std::vector<health::WaitLog> logs(3);
  for (std::uint32_t key = 1; key <= 1500; ++key) {
    const std::int64_t time = key * millisecond;
    logs[0].add({WaitEntry::Kind::wait, key, millisecond, time});
    for (int part = 0; part < 2 && key <= 1400; ++part)
      logs[1].add({WaitEntry::Kind::wait, key, millisecond / 2, time});
  }
  logs[1].complete_until = 1400 * millisecond;
  const std::vector<Delay> delays = health::find_delays(logs, 9000 * millisecond).delays;
  EXPECT_GT(delays.size(), 900U);
  for (const Delay& delay : delays) EXPECT_EQ(delay.rank, 2);
}

TEST(WaitLogs, ARankThatNobodyWaitedForIsNotBlamed) {
  std::vector<health::WaitLog> logs(2);
  for (std::uint32_t key = 1; key <= 50; ++key) {
    const std::int64_t time = key * 100 * millisecond;
    logs[0].add({WaitEntry::Kind::wait, key, millisecond, time});
    logs[1].add({WaitEntry::Kind::held_up, key, 10 * millisecond, time});
  }
  EXPECT_TRUE(health::find_delays(logs, 6000 * millisecond).delays.empty());
}

/// How much of its waiting counts for a rank that has 50 inputs ready, one each millisecond.
std::int64_t counted_of_burst(std::int64_t first_lag, std::int64_t growth) {
  health::BurstWaits waits;
  std::int64_t counted = 0;
  for (std::int64_t call = 1, end = 0; call <= 50; ++call) {
    const std::int64_t ready = call * millisecond;
    const std::int64_t begin = std::max(ready, end);
    end = ready + first_lag + call * growth;
    counted += end - begin - waits.hidden({1, ready}, begin, end);
  }
  return counted;
}

TEST(Bursts, EachCountsAsItsGreatestLag) {
  EXPECT_EQ(counted_of_burst(millisecond / 2, 0), millisecond / 2);
  EXPECT_EQ(counted_of_burst(20 * millisecond, 0), 20 * millisecond);
  EXPECT_EQ(counted_of_burst(0, millisecond), 50 * millisecond);
  EXPECT_EQ(counted_of_burst(0, 5'000), 250'000);
}

/// How long the receiver finds a message to have been under way. It begins to poll `late` after the
/// sender does, and its clock is an hour ahead.
std::int64_t transit_of(std::int64_t latency, std::int64_t late, bool is_sender_late = false) {
  constexpr std::int64_t ahead = 3'600'000 * millisecond;
  constexpr std::int64_t start = 1000 * millisecond;
  transport::TransitTimer sender;
  transport::TransitTimer receiver;
  // The sender hears from the receiver first, and may be in no call as that message comes.
  const std::int64_t heard = start + latency + (is_sender_late ? late : 0);
  sender.receive(receiver.send(start + ahead), is_sender_late ? start - late : heard, heard);
  const std::int64_t posted = start + ahead + (is_sender_late ? 0 : late);
  const Transit transit = sender.send(heard).until(posted, heard + latency + ahead);
  return std::max<std::int64_t>(transit.end - transit.begin, 0);
}

TEST(Links, OnlyTimeOnTheNetworkCounts) {
  EXPECT_GE(transit_of(5 * millisecond, 0), 5 * millisecond);
  EXPECT_LE(transit_of(5 * millisecond, 0), 10 * millisecond);
  EXPECT_EQ(transit_of(10'000, 50 * millisecond), 0);
  EXPECT_EQ(transit_of(10'000, 50 * millisecond, true), 0);
}

health::WorstLink worst_of(const std::vector<double>& bytes_per_second) {
  health::LinkMeter meter;
  meter.set_hosts({0, 1, 2, 3});
  std::int64_t now = 0;
  for (int message = 0; message < 1000; ++message) {
    for (int peer = 1; const double rate : bytes_per_second) {
      const std::int64_t begin = std::exchange(now, now + static_cast<std::int64_t>(1e15 / rate));
      meter.add(peer++, 1'000'000, {begin, now, true});
    }
  }
  return meter.find_worst().value();
}

TEST(Links, ALinkIsSlowByItselfOrBesideTheOthers) {
  EXPECT_EQ(worst_of({50e6}).is_slow, 1);
  EXPECT_EQ(worst_of({1e9}).is_slow, 0);
  EXPECT_EQ(worst_of({2e9, 1e9, 2e9}).is_slow, 0);
  const health::WorstLink degraded = worst_of({20e9, 2e9, 20e9});
  EXPECT_EQ(degraded.is_slow, 1);
  EXPECT_EQ(degraded.from_host, 2);
}

TEST(Statistics, AnyThreadMayReadThemWhileRanksLogAndTally) {
  on_threads(3, [](Communicator& comm) {
    constexpr std::uint64_t calls = 600;
    const std::jthread reader([&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::milliseconds{5}))
        EXPECT_LE(comm.statistics().ranks[1].calls, calls);
    });
    std::vector<float> values(10);
    for (std::uint64_t call = 0; call < calls; ++call) {
      if (comm.rank() == 1) std::this_thread::sleep_for(std::chrono::microseconds{500});
      comm.all_reduce(values, Op::sum);
    }
    const Statistics statistics = comm.statistics();
    EXPECT_EQ(statistics.ranks[comm.rank()].bytes, calls * 40);
    EXPECT_GT(statistics.ranks[1].arrived_last, calls / 2);
  });
}

}  // namespace
}  // namespace allfold::test
