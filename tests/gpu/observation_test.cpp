// Statistics, traces, the check for NaN and `check_equal` on GPUs, on one host and on two.
#include <cmath>
#include <filesystem>
#include <fstream>
#include <limits>
#include <thread>

#include "allfold/stand_in.hpp"
#include "gpu/hosts.hpp"
#include "health/trace_file.hpp"

namespace allfold::testing {
namespace {

using namespace std::chrono_literals;

/// The last steps' figures come a moment later.
Statistics once_late(const Communicator& comm, int rank, std::uint64_t times) {
  const auto deadline = std::chrono::steady_clock::now() + 10s;
  while (comm.statistics().ranks[rank].arrived_last < times &&
         std::chrono::steady_clock::now() < deadline)
    std::this_thread::sleep_for(10ms);
  return comm.statistics();
}

void find_the_cause_under_graphs(Communicator& world) {
  constexpr int steps = 10;
  constexpr std::size_t count = 256;
  constexpr auto delay = 60ms;
  const OwnStream stream;
  Communicator pair = world.split(world.rank() / 2, 0);
  const InPlaceSums in_pair(pair, count, 1, stream.get());
  const InPlaceSums in_world(world, count, 1, stream.get());
  const Graph step(stream.get(), [&] {
    in_pair.call(pair);
    in_world.call(world);
  });
  for (int i = 0; i <= steps; ++i) {
    meet();
    // Rank 2 is held up in its pair, and so comes as late to the second sum.
    if (world.rank() == 3) std::this_thread::sleep_for(delay);
    step.launch();
    world.synchronize();
  }
  const Statistics statistics = once_late(world, 3, steps - 1);
  const RankStatistics& own = statistics.ranks[world.rank()];
  EXPECT_EQ(own.calls, steps + 1U);
  EXPECT_EQ(own.bytes, (steps + 1) * count * sizeof(int));
  EXPECT_GE(statistics.ranks[3].arrived_last, steps - 1U);
  for (int rank = 0; rank < 3; ++rank)
    EXPECT_LT(statistics.ranks[rank].late_seconds, statistics.ranks[3].late_seconds / 3) << rank;
  if (world.rank() == 0) {
    EXPECT_GT(own.waiting_seconds, steps * std::chrono::duration<double>{delay}.count() / 2);
  }
  meet();
}

TEST_P(ObservedCalls, BlameGoesToTheCauseOnOneHost) {
  on_hosts({"aaaa"}, find_the_cause_under_graphs);
}
TEST_P(ObservedCalls, BlameGoesToTheCauseOnTwo) { on_hosts({"aabb"}, find_the_cause_under_graphs); }

TEST_P(ObservedCalls, DelaysWithinTheTimeSlicesAreNobodysFault) {
  on_hosts({"aaaa"}, [](Communicator& world) {
    Communicator pair = world.split(world.rank() / 2, 0);
    constexpr int steps = 20;
    for (int step = 0; step < steps; ++step) {
      if (pair.rank() == 1) std::this_thread::sleep_for(5ms);
      pair.barrier();
      pair.synchronize();
    }
    // A busy machine may delay a few steps by more.
    if (is_time_sliced()) {
      std::this_thread::sleep_for(300ms);
      EXPECT_LT(pair.statistics().ranks[1].arrived_last, steps / 2U);
    } else {
      EXPECT_GE(once_late(pair, 1, steps / 2).ranks[1].arrived_last, steps / 2U);
    }
    meet();
  });
}

/// In each step, rank 1 starts late and is slower for each bucket. Sleep stands in for computing.
void count_a_burst_once(Communicator& comm) {
  constexpr int steps = 4;
  constexpr int buckets = 10;
  constexpr std::chrono::duration<double> first_lag = 40ms;
  constexpr std::chrono::duration<double> growth = 10ms;
  const OwnStream computing;
  const OwnStream stream;
  const InPlaceSums sums(comm, 256, 1, stream.get());
  comm.barrier(stream.get());
  comm.synchronize();
  for (int step = 1; step <= steps; ++step) {
    meet();
    std::this_thread::sleep_for(first_lag * comm.rank());
    for (int bucket = 0; bucket < buckets; ++bucket) {
      std::this_thread::sleep_for(20ms + growth * comm.rank());
      Adapter::set_burst(comm, step, computing.get());
      ASSERT_EQ(cudaStreamSynchronize(computing.get()), cudaSuccess);
      sums.call(comm);
    }
    comm.synchronize();
  }
  Adapter::set_burst(comm, 0, computing.get());
  comm.barrier(stream.get());
  comm.synchronize();
  // All waits together come to 2.4 times this, and the longest of each step to 0.36 times.
  const double lag = steps * (first_lag + buckets * growth).count();
  const double late = once_late(comm, 1, steps * buckets / 2).ranks[1].late_seconds;
  EXPECT_GT(late, lag / 2);
  EXPECT_TRUE(GpusAcrossHosts::is_time_sliced() || late < lag * 1.5) << late;
  meet();
}

TEST_P(ObservedCalls, ABurstCountsAsItsLagOnOneHost) { on_hosts({"aa"}, count_a_burst_once); }
TEST_P(ObservedCalls, ABurstCountsAsItsLagOnTwo) { on_hosts({"ab"}, count_a_burst_once); }

TEST_P(ObservedCalls, EachReplayIsABurstOfItsOwn) {
  on_hosts({"aa"}, [](Communicator& comm) {
    constexpr int steps = 8;
    const OwnStream stream;
    const InPlaceSums sums(comm, 256, 1, stream.get());
    const Graph step(stream.get(), [&] {
      for (int bucket = 0; bucket < 2; ++bucket) {
        Adapter::set_burst(comm, 1, stream.get());
        sums.call(comm);
      }
    });
    for (int i = 0; i <= steps; ++i) {
      meet();
      std::this_thread::sleep_for(40ms * comm.rank());
      step.launch();
      comm.synchronize();
    }
    EXPECT_GT(once_late(comm, 1, steps - 1).ranks[1].late_seconds, steps * 0.02);
    meet();
  });
}

void find_a_nan(Communicator& world) {
  const OwnStream stream;
  Communicator comm = world.split(0, world.rank(), {.check_finite = true});
  std::vector<float> values(20'000, 1);
  const OnDevice input(values, stream.get());
  const OnDevice output(values, stream.get());
  const Graph sum(stream.get(), [&] { comm.all_reduce(input, output, Op::sum, stream.get()); });
  meet();
  sum.launch();
  comm.synchronize();
  EXPECT_EQ(output.read().back(), 3);
  if (comm.rank() == 0) values[19'999] = -std::numeric_limits<float>::infinity();
  if (comm.rank() == 2) values[7'777] = values[15'000] = std::nanf("");
  input.write(values);
  meet();
  sum.launch();
  const Error error = await_failure(
      comm, ErrorKind::non_finite,
      {"rank 0 holds a negative infinity at element 19999", "rank 2 holds a NaN at element 7777"});
  EXPECT_EQ(error.ranks(), (std::vector{0, 2}));
  EXPECT_TRUE(std::isnan(output.read().front()));
  meet();
}

TEST_P(ObservedCalls, AReplayNamesEveryRankWithANanOnOneHost) { on_hosts({"aaa"}, find_a_nan); }
TEST_P(ObservedCalls, AReplayNamesEveryRankWithANanOnTwo) { on_hosts({"abb"}, find_a_nan); }

TEST_P(ObservedCalls, CheckEqualFindsOneFlippedBit) {
  on_hosts({"aab"}, [](Communicator& comm) {
    const OwnStream stream;
    std::vector<std::uint8_t> values(100'003, 5);
    const OnDevice replica(values, stream.get());
    // The ranks differ in alignment.
    const ConstBuffer buffer{replica.data() + comm.rank(), values.size() - 2};
    comm.check_equal(buffer, stream.get());
    if (comm.rank() == 1) values[1 + 100'000] ^= 1U;
    replica.write(values);
    const Error error = test::expect_error<DivergenceError>(
        [&] { comm.check_equal(buffer, stream.get()); }, {"elements 99328 to 100000"});
    EXPECT_EQ(error.ranks(), std::vector{1});
    expect_working(comm);
  });
}

std::vector<health::TracedCall> calls_of_this_process(const std::filesystem::path& folder) {
  std::vector<health::TracedCall> calls;
  for (const auto& file : std::filesystem::directory_iterator(folder)) {
    std::ifstream in(file.path(), std::ios::binary);
    in.seekg(4096 + sizeof(health::TracedCall));
    for (health::TracedCall call{};
         in.read(reinterpret_cast<char*>(&call), sizeof call) && call.sequence != 0;)
      calls.push_back(call);
  }
  return calls;
}

TEST_P(ObservedCalls, ATraceHasEachReplay) {
  on_hosts({"aab"}, [](Communicator& world) {
    const auto folder = std::filesystem::temp_directory_path() / concat("allfold-trace-", getpid());
    const test::ScopedVariable trace("ALLFOLD_TRACE", folder.string());
    Communicator comm = twin_of(world);
    const OwnStream stream;
    const InPlaceSums sums(comm, 100, 1, stream.get());
    comm.barrier(stream.get());
    const Graph graph(stream.get(), [&] { sums.call(comm); });
    meet();
    for (int i = 0; i < 3; ++i) graph.launch();
    comm.synchronize();
    const std::vector<health::TracedCall> calls = calls_of_this_process(folder);
    std::filesystem::remove_all(folder);
    ASSERT_EQ(calls.size(), 4U);
    for (std::size_t i = 1; i < calls.size(); ++i) {
      EXPECT_EQ(calls[i].collective, i + 1);
      EXPECT_EQ(calls[i].number, 2U);
      EXPECT_EQ(calls[i].bytes, 400U);
      EXPECT_EQ(calls[i].flags, health::TracedCall::replayed);
      EXPECT_LE(calls[i - 1].end, calls[i].begin);
      EXPECT_LT(calls[i].begin, calls[i].end);
    }
  });
}

}  // namespace
}  // namespace allfold::testing
