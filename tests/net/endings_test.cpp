// However a rank ends, only the calls that still need it fail.
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>

#include "net/hosts.hpp"
#include "support/exercises.hpp"

namespace allfold::test {
namespace {

struct Ending {
  const char* name;
  void (*end)(Communicator& comm);
  ErrorKind kind;
};

const std::array endings{
    Ending{"destroy", [](Communicator& comm) { comm.destroy(); }, ErrorKind::peer_lost},
    Ending{"abort", [](Communicator& comm) { comm.abort(); }, ErrorKind::aborted},
    Ending{"_exit", [](Communicator& /*comm*/) { _exit(0); }, ErrorKind::peer_lost},
    Ending{"kill", [](Communicator& /*comm*/) { raise(SIGKILL); }, ErrorKind::peer_lost},
};

TEST_F(ProcessesAcrossHosts, WhatARankHadFinishedIsDeliveredHoweverItEnds) {
  for (const Layout layout : {"aaaa", "aabb", "abcd"}) {
    for (const Ending& ending : endings) {
      SCOPED_TRACE(ending.name);
      auto ranks = start_on_hosts(layout, [&](Communicator& comm) {
        std::vector<int> data(200, comm.rank());
        exercise_all_reduce(comm, {300'000});
        if (comm.rank() == 0) {
          comm.send(data, 3);
          return ending.end(comm);
        }
        wait_until([&] { return std::ranges::count(comm.lost_ranks(), 0) > 0; });
        comm.recv(data, (comm.rank() + 1) % 4);
        if (comm.rank() > 1) comm.send(data, comm.rank() - 1);
        EXPECT_EQ(data, std::vector<int>(200, 0));
        EXPECT_FALSE(comm.error());
        // Only rank 3 waits for rank 0 itself.
        const Error error = expect_error<Error>([&] { comm.recv(data, (comm.rank() + 1) % 4); });
        EXPECT_EQ(error.kind(), ending.kind) << error.what();
        EXPECT_EQ(error.ranks(), std::vector{0}) << error.what();
      });
      join_all(ranks, {0});
    }
  }
}

TEST_F(ProcessesAcrossHosts, ADeathFailsACollectiveThatAlsoWaitsForALateRank) {
  const auto noticed = shared<std::atomic<int>>();
  auto ranks = start_on_hosts("abcde", [&](Communicator& comm) {
    comm.barrier();
    if (comm.rank() == 4) raise(SIGKILL);
    if (comm.rank() == 0) return wait_until([&] { return *noticed == 3; });
    EXPECT_EQ(expect_error<PeerLostError>([&] { comm.barrier(); }).ranks(), std::vector{4});
    ++*noticed;
  });
  join_all(ranks, {4});
}

TEST_F(ProcessesAcrossHosts, RanksThatLeaveInGoodOrderAreNeverCalledDead) {
  for (int late = 0; late < 12; late += 2) {
    on_hosts("abcdefghijkl", [&](Communicator& comm) {
      if (comm.rank() == late) sleep_for(0.25);
      comm.barrier();
      if (comm.rank() % 5 != 1) return;
      wait_until([&] { return comm.lost_ranks().size() >= 4; });
      const std::array sent{0};
      std::array data{comm.rank()};
      group([&] {
        comm.send(sent, (comm.rank() + 5) % 15);
        comm.recv(data, (comm.rank() + 10) % 15);
      });
      EXPECT_EQ(data[0], 0);
    });
  }
}

TEST_F(ProcessesAcrossHosts, ARankShortOfDescriptorsIsNamedEvenIfItComesLate) {
  for (const double delay : {0.0, 0.3}) {
    on_hosts("abcdef", [&](Communicator& comm) {
      comm.barrier();
      rlimit before{};
      getrlimit(RLIMIT_NOFILE, &before);
      if (comm.rank() == 3) {
        const rlimit none{0, before.rlim_max};
        setrlimit(RLIMIT_NOFILE, &none);
        sleep_for(delay);
      }
      const Error error = expect_error<ResourceError>(
          [&] {
            std::array<int, 6> data{};
            comm.all_to_all(data, data);
            comm.barrier();
          },
          {"rank 3", "`ulimit -n` allows 0"});
      setrlimit(RLIMIT_NOFILE, &before);
      EXPECT_EQ(error.ranks(), std::vector{3});
    });
  }
}

}  // namespace
}  // namespace allfold::test
