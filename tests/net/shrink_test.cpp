// At most one group carries on, and a retry never meets another step's data. One letter for all
// ranks is one host.
#include <csignal>

#include "net/hosts.hpp"
#include "support/exercises.hpp"

namespace allfold::test {
namespace {

int sum_of(Communicator& comm, int value) {
  std::array data{value};
  comm.all_reduce(data, Op::sum);
  return data[0];
}

/// Rank 0 finishes a step that fails on rank 1, and fails in the next. Rank 2 has left by then.
void fail_in_different_steps(Communicator& comm, std::atomic<bool>& first_has_finished) {
  std::array data{1};
  if (comm.rank() == 1) {
    std::array more{0};
    expect_error<PeerLostError>([&] {
      group([&] {
        comm.all_reduce(data, Op::sum);
        comm.recv(more, 2);
      });
    });
    return;
  }
  EXPECT_EQ(sum_of(comm, 1), 3);
  if (comm.rank() == 2)
    return wait_until([&] { return first_has_finished.load(); }), comm.destroy();
  first_has_finished = true;
  expect_error<PeerLostError>([&] { sum_of(comm, 2); });
}

TEST_F(AcrossHosts, ARetryOfDifferentStepsIsAMismatchAlsoAfterABarrierOrAnotherShrink) {
  for (const Layout layout : {"aaa", "abc"}) {
    const auto finished = shared<std::atomic<bool>>();
    on_hosts(layout, [&](Communicator& comm) {
      fail_in_different_steps(comm, *finished);
      if (!comm) return;
      Communicator rest = comm.shrink();
      EXPECT_EQ(rest.survivors(), (std::vector<Survivor>{{0, 1, 1}, {1, 0, 0}}));
      for (int shrinks = 1; shrinks <= 2; ++shrinks, rest = rest.shrink()) {
        expect_error<MismatchError>(
            [&] {
              rest.barrier();
              sum_of(rest, 1);
            },
            {"different steps", "rank 1) failed in call 1, all_reduce(1 × int32, sum)",
             "rank 0) failed in call 2, all_reduce(1 × int32, sum)"});
      }
    });
  }
}

TEST_F(AcrossHosts, ARetryIsAlsoRefusedOnASplitAndWithACountThatFollowsTheRanks) {
  const auto finished = shared<std::atomic<bool>>();
  on_hosts("aab", [&](Communicator& comm) {
    fail_in_different_steps(comm, *finished);
    if (!comm) return;
    Communicator rest = comm.shrink();
    Communicator part = rest.split(0, 0);
    std::vector<int> data(part.size());
    expect_error<MismatchError>([&] { part.all_reduce(data, Op::sum); }, {"different steps"});
  });
}

TEST_F(AcrossHosts, ARetryIsRefusedIfTheStepsRanOnASplitOfWhatShrinks) {
  for (const bool is_kept : {false, true}) {
    const auto finished = shared<std::atomic<bool>>();
    on_hosts("aab", [&](Communicator& world) {
      Communicator comm = world.split(0, 0);
      fail_in_different_steps(comm, *finished);
      if (!comm) return;
      if (!is_kept) comm = {};
      Communicator part = world.shrink().split(0, 0);
      expect_error<MismatchError>([&] { sum_of(part, 1); }, {"split from the old one"});
    });
  }
}

TEST_F(AcrossHosts, ARetryIsRefusedIfOneRankFailedInAMessageAndOneInTheNextCollective) {
  on_hosts("aaa", [&](Communicator& comm) {
    std::array data{0};
    sum_of(comm, 1);
    if (comm.rank() == 2) return;
    expect_error<PeerLostError>(
        [&] { comm.rank() == 0 ? comm.recv(data, 2) : comm.all_reduce(data, Op::sum); });
    Communicator rest = comm.shrink();
    expect_error<MismatchError>([&] { sum_of(rest, 1); }, {"a message", "all_reduce"});
  });
}

TEST_F(AcrossHosts, SurvivorsThatCatchUpOrSaySoMayRepeatTheStep) {
  for (const bool says_so : {false, true}) {
    const auto finished = shared<std::atomic<bool>>();
    on_hosts("aab", [&](Communicator& comm) {
      fail_in_different_steps(comm, *finished);
      if (!comm) return;
      Communicator rest = comm.shrink({}, {}, {.check_retry = !says_so});
      std::array step{rest.rank()};
      if (!says_so) rest.all_reduce(step, Op::max);
      EXPECT_EQ(sum_of(rest, 2), 4);
    });
  }
}

TEST_F(AcrossHosts, SurvivorsThatFailedInTheSameCallMayRepeatIt) {
  for (const Layout layout : {"aaa", "abc"}) {
    on_hosts(layout, [&](Communicator& comm) {
      EXPECT_EQ(sum_of(comm, 1), 3);
      if (comm.rank() == 1) return;
      expect_error<PeerLostError>([&] { sum_of(comm, 1); });
      Communicator rest = comm.shrink();
      EXPECT_EQ(rest.survivors(), (std::vector<Survivor>{{0, 1, 1}, {2, 1, 1}}));
      EXPECT_EQ(sum_of(rest, 1), 2);
    });
  }
}

TEST_F(AcrossHosts, AReceiveAfterAMessageWasLostInShrinkIsAMismatch) {
  for (const Layout layout : {"aaa", "abc"}) {
    on_hosts(layout, [&](Communicator& comm) {
      std::array data{0};
      if (comm.rank() == 2) return;
      if (comm.rank() == 0) comm.send(data, 1);
      if (comm.rank() == 1) wait_until([&] { return comm.has_message(0); });
      expect_error<PeerLostError>([&] { comm.recv(data, 2); });
      Communicator rest = comm.shrink();
      expect_error<MismatchError>(
          [&] {
            comm.rank() == 0 ? rest.send(data, 1) : rest.recv(data, 0);
            rest.barrier();
          },
          {"failed in call 2, a message", "messages were on their way"});
    });
  }
}

TEST_F(AcrossHosts, OfTwoSidesThatExcludeEachOtherAfterAFailureOneCarriesOn) {
  for (const Layout layout : {"aaaa", "aabb", "abab"}) {
    for (const double delay : {0.0, 0.002, 0.1}) {
      const auto groups = shared<std::array<std::atomic<int>, 3>>();
      on_hosts(layout, [&](Communicator& comm) {
        comm.abort();
        const int side = comm.rank() / 2;
        if (side == 0) sleep_for(delay);
        try {
          Communicator half = comm.shrink(std::array{2 - 2 * side, 3 - 2 * side});
          (*groups)[side] += sum_of(half, 1) / 2;
        } catch (const PeerLostError& error) {
          expect_mentions(error.what(), {"majority"});
        }
        ++(*groups)[2];
        wait_until([&] { return (*groups)[2] == 4; });
      });
      EXPECT_EQ(std::max((*groups)[0].load(), (*groups)[1].load()), 2) << layout << delay;
      EXPECT_EQ((*groups)[0] + (*groups)[1], 2) << layout << delay;
    }
  }
}

TEST_F(AcrossHosts, AMinorityMayDropRanksThatAnswer) {
  for (const bool after_failure : {false, true}) {
    const auto done = shared<std::atomic<bool>>();
    on_hosts("abbc", [&](Communicator& comm) {
      if (comm.rank() < 3) {
        wait_until([&] { return done->load(); });
        if (after_failure)
          expect_error<PeerLostError>([&] { return comm.shrink(); }, {"carried on"});
        return;
      }
      if (after_failure) comm.abort();
      EXPECT_EQ(comm.shrink(std::array{0, 1, 2}).size(), 1);
      *done = true;
    });
  }
}

TEST_F(ProcessesAcrossHosts, AMinorityDropsSilentRanksOnlyIfItIsToldTo) {
  const auto stopped = shared<std::atomic<bool>>();
  const auto ready = shared<std::atomic<int>>();
  auto ranks = start_on_hosts("aab", [&](Communicator& comm) {
    ++*ready;
    wait_until([&] { return stopped->load(); });
    comm.set_timeout(Seconds{0.5});
    expect_error<TimeoutError>([&] { comm.barrier(); });
    const Error error = expect_error<PeerLostError>([&] { return comm.shrink({}, cpu()); },
                                                    {"no majority", "require_majority"});
    EXPECT_EQ(error.ranks(), (std::vector{0, 1}));
    EXPECT_EQ(comm.shrink({}, cpu(), {.require_majority = false}).size(), 1);
  });
  wait_until([&] { return *ready == 3; });
  ranks[0].signal(SIGSTOP);
  ranks[1].signal(SIGSTOP);
  sleep_for(0.1);
  *stopped = true;
  join_all(ranks, {0, 1});
}

TEST_F(ProcessesAcrossHosts, ARankThatShrinksEndsTheWaitOfOneThatNeedsOnlyIt) {
  for (const Layout layout : {"aaa", "abc"}) {
    auto ranks = start_on_hosts(layout, [&](Communicator& comm) {
      comm.barrier();
      std::array data{0};
      if (comm.rank() == 2) raise(SIGKILL);
      if (comm.rank() == 1)
        expect_error<PeerLostError>([&] { comm.recv(data, 0); }, {"rank 2 died"});
      EXPECT_EQ(comm.shrink().size(), 2);
    });
    join_all(ranks, {2});
  }
}

}  // namespace
}  // namespace allfold::test
