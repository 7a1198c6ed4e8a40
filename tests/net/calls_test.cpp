#include <numeric>

#include "net/hosts.hpp"
#include "support/exercises.hpp"

namespace allfold::test {
namespace {

TEST_F(AcrossHosts, EveryCallInEveryLayout) {
  for (const Layout layout : {"ab", "aabb", "abc", "aaabcc", "abab", "abcabca"}) {
    on_hosts(layout, [](Communicator& comm) {
      unsigned iteration = 0;
      for (const std::size_t count : {0, 1, 7, 5000}) {
        for (const bool in_place : {false, true})
          exercise_everything(comm, {count, ++iteration, in_place});
      }
    });
  }
}

TEST_F(AcrossHosts, CallsOfSeveralChunks) {
  on_hosts("aab", [](Communicator& comm) {
    exercise_everything(comm, {270'001, 1, true});
    exercise_all_reduce(comm, {800'003, 2});
  });
}

TEST_F(AcrossHosts, ASenderRunsAheadOnlySoFarAndOrderHolds) {
  on_hosts("ab", [](Communicator& comm) {
    if (comm.rank() == 1) wait_until([&] { return comm.has_message(0); });
    for (int index = 0; index < 200; ++index) {
      std::vector<int> data(index % 50 == 49 ? 100'000 : 1, comm.rank() == 0 ? index : -1);
      if (comm.rank() == 0) {
        comm.send(data, 1);
      } else {
        comm.recv(data, 0);
      }
      ASSERT_EQ(data.back(), index);
    }
    EXPECT_FALSE(comm.has_message(0));
  });
}

TEST_F(AcrossHosts, MessagesEndOnlyOnceAllThatAPeerSentIsReceived) {
  for (const Layout layout : {"aaa", "aab", "abb"}) {
    on_hosts(layout, [](Communicator& comm) {
      std::array<int, 1> data{comm.rank()};
      if (comm.rank() == 2) {
        comm.send(data, 0);
        return comm.destroy();
      }
      if (comm.rank() == 1) return comm.recv(data, 0);
      wait_until([&] { return !comm.lost_ranks().empty(); });
      EXPECT_FALSE(comm.end_of_messages(1));
      EXPECT_FALSE(comm.end_of_messages(2));
      comm.recv(data, 2);
      wait_until([&] { return comm.end_of_messages(2).has_value(); });
      EXPECT_EQ(comm.end_of_messages(2)->ranks(), std::vector{2});
      comm.send(data, 1);
    });
  }
}

TEST_F(ProcessesAcrossHosts, TheEndOfAMessageLeavesAFullSocket) {
  const ScopedVariable sending("UCX_TCP_SNDBUF", "8k");
  const ScopedVariable receiving("UCX_TCP_RCVBUF", "8k");
  on_hosts(
      "ab",
      [](Communicator& comm) {
        std::vector<int> data(4000, comm.rank());
        for (int burst = 1; burst < 8; ++burst) {
          if (comm.rank() == 1) sleep_for(0.02);
          for (int index = 0; index < burst; ++index)
            comm.rank() == 0 ? comm.send(data, 1) : comm.recv(data, 0);
          comm.rank() == 1 ? comm.send(data, 0) : comm.recv(data, 1);
        }
        EXPECT_EQ(data.back(), 0);
      },
      cpu(10));
}

TEST_F(AcrossHosts, SplitsAndGroupsOfAllKindsOfCommunicator) {
  on_hosts("aabb", [](Communicator& world) {
    const int rank = world.rank();
    Communicator host = world.split(rank / 2, 0);
    Communicator rail = world.split(rank % 2, -rank);
    EXPECT_EQ(rail.rank(), 1 - rank / 2);
    EXPECT_EQ(static_cast<bool>(world.split(rank == 0 ? Communicator::no_color : 1, 0)), rank != 0);
    for (const bool blocking : {true, false}) {
      std::array<std::vector<int>, 3> sums{{{rank}, {rank}, {rank}}};
      std::array comms{&world, &host, &rail};
      group_start();
      for (int turn = 0; turn < 3; ++turn)
        comms[(turn + rank) % 3]->all_reduce(sums[(turn + rank) % 3], Op::sum);
      if (blocking) {
        group_end();
      } else {
        group_end_async().wait();
      }
      EXPECT_EQ(sums[0][0], 6);
      EXPECT_EQ(sums[1][0], rank < 2 ? 1 : 5);
      EXPECT_EQ(sums[2][0], rank % 2 == 0 ? 2 : 4);
    }
  });
}

TEST_F(AcrossHosts, WhatARankSentArrivesAfterItHasLeft) {
  on_hosts("ab", [](Communicator& comm) {
    std::vector<int> data(1000, comm.rank() == 0 ? 7 : 0);
    if (comm.rank() == 0) return comm.send(data, 1);
    sleep_for(0.2);
    comm.recv(data, 0);
    EXPECT_EQ(data.back(), 7);
    expect_error<PeerLostError>([&] { comm.recv(data, 0); }, {"rank 0 exited or destroyed"});
  });
}

}  // namespace
}  // namespace allfold::test
