// What the CPU ranks of one host do among themselves in a communicator that spans hosts.
#include <csignal>
#include <ctime>
#include <list>
#include <numeric>
#include <set>

#include "multihost/lane_memory.hpp"
#include "net/hosts.hpp"
#include "support/exercises.hpp"

namespace allfold::test {
namespace {

using Ints = std::vector<int>;

template <class Calls>
Request start(const Calls& calls) {
  group_start();
  calls();
  return group_end_async();
}

TEST_F(AcrossHosts, EveryCallIsExactWhenInputsAreReadInPlace) {
  for (const Layout layout : {"aabb", "aaab", "ababa"}) {
    on_hosts(layout, [](Communicator& comm) {
      exercise_everything(comm, {33'001, 1, true, Memory::allocated});
      exercise_everything(comm, {33'001, 2, false, Memory::allocated_on_odd_ranks});
    });
  }
  on_hosts("aab", [](Communicator& comm) {
    exercise_everything(comm, {270'001, 1, false, Memory::allocated});
  });
}

TEST_F(ProcessesAcrossHosts, OnlyALongInputFromTheAllocatorIsReadInPlace) {
  on_hosts("aabb", [](Communicator& comm) {
    const auto protocol = [&](std::size_t count, Memory memory) {
      exercise_all_reduce(comm, {count, 0, false, memory});
      return comm.last_choice().protocol;
    };
    EXPECT_EQ(protocol(100'000, Memory::allocated), Protocol::direct);
    EXPECT_EQ(protocol(100'000, Memory::ordinary), Protocol::simple);
    EXPECT_EQ(protocol(100, Memory::allocated), Protocol::simple);
  });
}

// Ranks 0 and 2 are stopped in the call while rank 1 offers its input, fails and overwrites that.
// Gossip stops with them, so when they go on, only shared memory tells rank 0 of the failure.
TEST_F(ProcessesAcrossHosts, NoRankSucceedsWithAnInputThatAFailedRankHasOverwritten) {
  constexpr std::size_t count = 16384;
  for (const bool broadcasts : {false, true}) {
    SCOPED_TRACE(broadcasts ? "broadcast" : "all_reduce");
    const auto stage = shared<std::atomic<int>>();
    const auto body = [&](Communicator& comm) {
      const auto memory = allocate_array<int>(count, Device::cpu());
      const std::span data(memory.get(), count);
      const auto call = [&] {
        broadcasts ? comm.broadcast(data, 1) : comm.all_reduce(data, Op::sum);
      };
      std::ranges::fill(data, 1);
      call();
      if (comm.rank() == 1) {
        EXPECT_EQ(comm.last_choice().protocol, Protocol::direct);
        wait_until([&] { return *stage == 3; });
      }
      const Request request = start(call);
      sleep_for(0.1);
      if (comm.rank() == 1) comm.abort();
      if (comm.rank() != 1) ++*stage;
      EXPECT_EQ(expect_error<AbortedError>([&] { request.wait(); }).ranks(), std::vector{1});
      std::ranges::fill(data, -1);
      ++*stage;
      wait_until([&] { return *stage == 6; });
    };
    Options options = cpu();
    options.algorithm = Algorithm::one_shot;
    std::vector<Child> ranks = start_on_hosts("aab", body, options);
    wait_until([&] { return *stage == 2; });
    for (const int rank : {0, 2}) ranks[rank].signal(SIGSTOP);
    sleep_for(0.05);
    ++*stage;
    for (const int rank : {0, 2}) {
      wait_until([&] { return *stage == 4 + rank / 2; });
      ranks[rank].signal(SIGCONT);
    }
    join_all(ranks);
  }
}

/// An all-to-all in which only `from` has anything, for `to`, which expects `expected` elements.
void exchange_one_piece(Communicator& comm, int from, int to, std::size_t sent,
                        std::size_t expected) {
  std::vector<std::size_t> outgoing(comm.size());
  std::vector<std::size_t> incoming(comm.size());
  if (comm.rank() == from) outgoing[to] = sent;
  if (comm.rank() == to) incoming[from] = expected;
  Ints input(outgoing[to]);
  Ints output(incoming[from]);
  Ints wanted(incoming[from]);
  std::iota(input.begin(), input.end(), 1);
  std::iota(wanted.begin(), wanted.end(), 1);
  comm.all_to_all(input, Pieces{outgoing}, output, Pieces{incoming});
  EXPECT_TRUE(output == wanted);
}

TEST_F(AcrossHosts, RanksWithNoPiecesKeepUpWithAHostsLongestOne) {
  on_hosts("abaab", [](Communicator& comm) {
    constexpr std::size_t count = 500'003;
    for (const auto& [from, to] : {std::pair{2, 3}, {3, 3}, {0, 4}, {1, 2}}) {
      exchange_one_piece(comm, from, to, count, count);
      exercise_all_reduce(comm, {count});
    }
  });
}

TEST_F(AcrossHosts, APieceOfAnotherLengthFailsEveryRank) {
  for (const int to : {3, 4}) {
    on_hosts("abaab", [&](Communicator& comm) {
      const Error error = expect_error<MismatchError>(
          [&] { exchange_one_piece(comm, 2, to, 500'000, 7); },
          {"rank 2 has 500000 × int32 for rank " + std::to_string(to) + ", which expects 7"});
      EXPECT_EQ(error.ranks(), (std::vector{2, to}));
    });
  }
}

TEST_F(AcrossHosts, OneGroupHoldsMessagesWithinAndBetweenHosts) {
  on_hosts("abab", [](Communicator& comm) {
    for (const std::size_t count : {1, 300'000}) {
      const auto memory = allocate_array<int>(count, Device::cpu());
      const std::span sent(memory.get(), count);
      std::ranges::fill(sent, comm.rank());
      std::vector<Ints> received(comm.size(), Ints(count, -1));
      Ints sum(count, 1);
      group([&] {
        for (int peer = 0; peer < comm.size(); ++peer) comm.send(sent, peer);
        comm.all_reduce(sum, Op::sum);
        for (int peer = 0; peer < comm.size(); ++peer) comm.recv(received[peer], peer);
      });
      for (int peer = 0; peer < comm.size(); ++peer)
        EXPECT_TRUE(received[peer] == Ints(count, peer));
      EXPECT_TRUE(sum == Ints(count, 4));
    }
    Ints data{comm.rank()};
    if (comm.rank() == 3) comm.send(data, 1);
    if (comm.rank() == 1) {
      wait_until([&] { return comm.has_message(3); });
      EXPECT_FALSE(comm.has_message(1));
      comm.recv(data, 3);
      EXPECT_EQ(data[0], 3);
      EXPECT_FALSE(comm.has_message(3));
    }
  });
}

TEST_F(AcrossHosts, AMessageWithinAHostIsComparedWithItsReceive) {
  on_hosts("aba", [](Communicator& comm) {
    Ints data(10 + comm.rank());
    expect_error<MismatchError>(
        [&] {
          if (comm.rank() == 0) comm.send(data, 2);
          if (comm.rank() == 2) comm.recv(data, 0);
          comm.barrier();
        },
        {"rank 0 passed send(10 × int32, to rank 2), rank 2 passed recv(12 × int32, from rank 0)"});
  });
}

TEST_F(AcrossHosts, TransfersMoveWhileARankWaitsForItsHost) {
  on_hosts("aab", [](Communicator& comm) {
    // Rank 1 comes to the barrier only once rank 0's message has gone round by the other host.
    Ints data(2'000'000, comm.rank() == 0 ? 7 : 0);
    if (comm.rank() != 0) comm.recv(data, comm.rank() == 1 ? 2 : 0);
    group([&] {
      comm.barrier();
      if (comm.rank() != 1) comm.send(data, comm.rank() == 0 ? 2 : 1);
    });
    EXPECT_EQ(data.back(), 7);
  });
}

TEST_F(ProcessesAcrossHosts, RanksThatWaitGiveUpTheirCores) {
  on_hosts("aab", [](Communicator& comm) {
    comm.barrier();
    if (comm.rank() == 1) sleep_for(1);
    const std::clock_t before = std::clock();
    comm.barrier();
    EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 4);
  });
}

TEST(LaneMemory, GivesEveryMessageABufferAndRegisteredOnesFirst) {
  plan::MultihostTopology topology{plan::Hosts(std::vector<std::uint64_t>{0, 1})};
  topology.stages_transfers = true;
  multihost::LaneMemory memory(topology);
  const auto address = [](const std::byte* data) { return reinterpret_cast<std::uintptr_t>(data); };
  const std::uintptr_t first = address(memory.network(topology.limits.lanes));
  const std::uintptr_t end = address(memory.for_transfers().data()) + memory.for_transfers().size();
  for (int round = 0; round < 2; ++round) {
    std::list<multihost::LaneMemory::MessageBuffer> buffers;
    std::set<std::uintptr_t> starts;
    for (int index = 0; index < 20; ++index) {
      const std::uintptr_t start = address(buffers.emplace_back(memory).data());
      EXPECT_EQ(start >= first && start + topology.limits.message_bytes <= end, index < 16);
      EXPECT_TRUE(starts.insert(start).second);
    }
  }
}

}  // namespace
}  // namespace allfold::test
