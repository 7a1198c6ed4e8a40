// What the library holds, and what it does when the system refuses.
#include <malloc.h>
#include <sys/resource.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <iostream>

#include "faults/failing_calls.hpp"
#include "support/exercises.hpp"
#include "support/ranks.hpp"

namespace allfold::test {
namespace {

std::ptrdiff_t entries_in(const char* folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

/// In bytes.
std::size_t status_field(const std::string& name) {
  std::ifstream status("/proc/self/status");
  std::size_t kib = 0;
  for (std::string word; status >> word;) {
    if (word == name) status >> kib;
  }
  return kib << 10U;
}

struct Holdings {
  static Holdings measure() {
    std::ifstream maps("/proc/self/maps");
    std::ptrdiff_t mappings = 0;
    for (std::string line; std::getline(maps, line);)
      mappings += line.find("memfd:") != line.npos ? 1 : 0;
    return {entries_in("/proc/self/fd"), entries_in("/proc/self/task"), mappings,
            mallinfo2().uordblks};
  }

  void expect_no_growth() const {
    const Holdings later = measure();
    EXPECT_EQ(later.descriptors, descriptors);
    EXPECT_EQ(later.threads, threads);
    EXPECT_EQ(later.mappings, mappings);
    EXPECT_LT(later.heap, heap + (64 << 10));
  }

  std::ptrdiff_t descriptors, threads, mappings;
  std::size_t heap;
};

void limit(decltype(RLIMIT_AS) resource, rlim_t most) {
  const rlimit both{most, most};
  ASSERT_EQ(setrlimit(resource, &both), 0);
}

TEST(Holdings, StayFlatOver2000RoundsOfCreateSplitSumAndEnd) {
  on_processes(3, [](Communicator& world) {
    limit(RLIMIT_NOFILE, 128);
    const Holdings before = Holdings::measure();
    for (unsigned round = 0; round < 2000; ++round) {
      UniqueId id = UniqueId::generate_local();
      world.broadcast(id.bytes, 0);
      Communicator comm(3, world.rank(), id, cpu());
      Communicator part = comm.split(world.rank() / 2, 0);
      exercise_all_reduce(part, {3, round});
      if (round % 2 == 0) continue;
      part.abort();
      comm.abort();
    }
    before.expect_no_growth();
  });
}

TEST(Holdings, StayFlatOverAMillionCallsAndUnusedIds) {
  auto comms = Communicator::create_all(2, cpu());
  const Holdings before = Holdings::measure();
  for (int i = 0; i < 2000; ++i) UniqueId::generate_local();
  std::array<std::array<int, 1>, 2> data{{{1}, {2}}};
  for (int i = 0; i < 1'000'000; ++i) {
    group([&] {
      for (const int rank : {0, 1}) comms[rank].all_reduce(data[rank], Op::max);
    });
  }
  EXPECT_EQ(data[0][0], 2);
  before.expect_no_growth();
}

TEST(Holdings, AreSmallAtFirstAndDoNotGrowWithTheMessage) {
  on_processes(4, [](Communicator& world) {
    const std::size_t before = status_field("VmRSS:");
    world.barrier();
    const double start = now();
    Communicator comm = world.split(0, 0);
    const double seconds = now() - start;
    exercise_everything(comm, {100});
    const std::size_t touched = status_field("VmRSS:") - before;
    if (comm.rank() == 0)
      std::cout << "set-up: " << 1e3 * seconds << " ms, " << (touched >> 10U) << " KiB\n";
    EXPECT_LT(touched, 4U << 20U);

    exercise_all_reduce(comm, {1 << 20});
    const std::size_t scratch = status_field("RssShmem:");
    exercise_all_reduce(comm, {1 << 23});
    EXPECT_LE(status_field("RssShmem:"), scratch + (256 << 10));
  });
}

/// Sets 3 ranks up while `victim`'s k-th call fails. False once k is past the last call.
bool fail_in_set_up(const UniqueId& id, int victim, bool victim_serves, int k) {
  std::atomic<bool> reached = false;
  std::atomic<int> successes = 0;
  in_parallel(3, [&](int rank) {
    if ((rank == victim) != victim_serves) sleep_for(0.002);
    try {
      if (rank == victim) fail_call(k);
      Communicator comm(3, rank, id, cpu(0.1));
      if (rank == victim) reached = stop_failing();
      comm.barrier();
      ++successes;
    } catch (const std::exception&) {
      if (rank == victim) reached = true;
      stop_failing();
    }
  });
  EXPECT_EQ(successes > 0, !reached) << "call " << k;
  return reached;
}

TEST(Refusals, OfAnyCallInSetUpFailAllRanksLeakNothingAndAllowARetry) {
  const UniqueId id = UniqueId::generate_local();
  const auto retry = [&] {
    in_parallel(3, [&](int rank) { Communicator(3, rank, id, cpu()).barrier(); });
  };
  retry();
  const Holdings before = Holdings::measure();
  for (const bool victim_serves : {true, false}) {
    int k = 1;
    for (; fail_in_set_up(id, victim_serves ? 1 : 0, victim_serves, k); ++k) retry();
    EXPECT_GT(k, 50);
  }
  wait_until([&] { return entries_in("/proc/self/task") == before.threads; });
  before.expect_no_growth();
}

TEST(Refusals, AreNotInferredFromAnEndThatOvertakesAMessage) {
  on_processes(3, [](Communicator& world) {
    report_ends_early();
    Communicator comm = world.split(0, 0, cpu(5));
    exercise_all_reduce(comm, {100});
  });
}

TEST(Refusals, OfDescriptorsSayHowManyAreNeeded) {
  for (const int spare : {0, 1, 2}) {
    const UniqueId id = UniqueId::generate_local();
    Child peer(
        [&] { expect_error<Error>([&] { return Communicator(2, 0, id, cpu(0.5)); }, {"rank 1"}); });
    Child starved([&] {
      limit(RLIMIT_NOFILE, 32);
      int last = 0;
      for (int fd = 0; fd >= 0; fd = dup(STDOUT_FILENO)) last = fd;
      for (int i = 0; i < spare; ++i) close(last - i);
      expect_error<ResourceError>([&] { return Communicator(2, 1, id, cpu()); },
                                  {"allows 32 descriptors", "needs up to 12"});
    });
    EXPECT_EQ(starved.join(), 0);
    EXPECT_EQ(peer.join(), 0);
  }
}

TEST(Refusals, OfMemorySayHowMuchIsNeeded) {
  for (const auto resource : {RLIMIT_AS, RLIMIT_FSIZE}) {
    Child starved([&] {
      limit(resource, (resource == RLIMIT_AS ? status_field("VmSize:") : 0) + (200 << 10));
      expect_error<ResourceError>(
          [] { return Communicator(1, 0, UniqueId::generate_local(), cpu()); },
          {"iB of ", "ulimit"});
    });
    EXPECT_EQ(starved.join(), 0);
  }
}

}  // namespace
}  // namespace allfold::test
