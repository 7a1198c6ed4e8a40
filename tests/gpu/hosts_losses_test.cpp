// Ranks on several hosts end or are late, in eager calls and in replays. Every survivor names them.
#include <atomic>

#include "gpu/hosts.hpp"

namespace allfold::testing {
namespace {

using Content = InPlaceSums::Content;

/// Makes every call, since one that throws fills its output too.
void call_each(Communicator& comm, const InPlaceSums& sums, int first, int end) {
  for (int buffer = first; buffer < end; ++buffer) {
    try {
      sums.call(comm, buffer);
    } catch (const Error&) {
      EXPECT_TRUE(comm.error());
    }
  }
}

/// Expects some sums, and only ones after them. Returns how many sums there are.
int count_sums(const InPlaceSums& sums, int buffers) {
  int right = 0;
  while (right < buffers && sums.content(right) == Content::sum) ++right;
  for (int buffer = right; buffer < buffers; ++buffer)
    EXPECT_EQ(sums.content(buffer), Content::all_ones) << "buffer " << buffer;
  return right;
}

void expect_shrinks(Communicator& comm, const std::vector<int>& lost, std::uint64_t finished) {
  Communicator rest = comm.shrink({}, {}, {.check_retry = false});
  std::vector<int> old_ranks;
  for (int rank = 0; rank < comm.size(); ++rank) {
    if (std::ranges::count(lost, rank) == 0) old_ranks.push_back(rank);
  }
  ASSERT_EQ(rest.survivors().size(), old_ranks.size());
  for (int rank = 0; rank < rest.size(); ++rank)
    EXPECT_EQ(rest.survivors()[rank].old_rank, old_ranks[rank]);
  EXPECT_EQ(rest.survivors()[rest.rank()].finished_collectives, finished);
  expect_working(rest, 100'000);
}

/// The victims die with their third call under way, and never make the fourth.
test::RankBody kill_in_third_call(const std::vector<int>& victims, std::size_t count,
                                  bool in_graph) {
  return [=](Communicator& comm) {
    const OwnStream stream;
    const InPlaceSums sums(comm, count, 5, stream.get());
    const bool is_victim = std::ranges::count(victims, comm.rank()) != 0;
    const IssuedCalls before(in_graph, stream.get(), [&] { call_each(comm, sums, 0, 2); });
    comm.synchronize();
    const IssuedCalls calls(in_graph, stream.get(),
                            [&] { call_each(comm, sums, 2, is_victim ? 3 : 5); });
    // MPS would fail every client's context along with a kernel that is running.
    if (is_victim && gpu_info(0).under_mps) comm.synchronize();
    if (is_victim) die();
    const Error error = await_failure(comm, ErrorKind::peer_lost, {"died"});
    EXPECT_FALSE(error.ranks().empty());
    EXPECT_TRUE(std::ranges::includes(victims, error.ranks())) << error.what();
    const int finished = count_sums(sums, 5);
    EXPECT_TRUE(finished == 2 || finished == 3) << finished;
    expect_shrinks(comm, victims, finished);
  };
}

TEST_P(GpusAcrossHosts, AKilledRankOnARailIsNamed) {
  for (const bool in_graph : {false, true})
    on_hosts({.layout = "aabb", .victims = {2}}, kill_in_third_call({2}, 256 * kib, in_graph));
}

/// In a short call, only the first rank of each host uses the network.
TEST_P(GpusAcrossHosts, AKilledRankOffTheRailsIsNamed) {
  for (const bool in_graph : {false, true})
    on_hosts({.layout = "aabb", .victims = {3}}, kill_in_third_call({3}, 8, in_graph));
}

TEST_P(GpusAcrossHosts, AKilledHostIsNamed) {
  for (const bool in_graph : {false, true}) {
    on_hosts({.layout = "aabcc", .victims = {0, 1}}, kill_in_third_call({0, 1}, 100'000, in_graph));
  }
}

TEST_P(GpusAcrossHosts, AKilledRanksSendIsDeliveredAndOthersMessagesGoOn) {
  for (const bool in_graph : {false, true}) {
    on_hosts({.layout = "aabb", .victims = {3}}, [&](Communicator& comm) {
      const OwnStream stream;
      const int rank = comm.rank();
      const OnDevice values(std::vector<int>(1000, rank), stream.get());
      const OnDevice more(std::vector<int>(1000), stream.get());
      const IssuedCalls sent(in_graph, stream.get(), [&] {
        if (rank == 3) comm.send(values, 0, stream.get());
      });
      comm.synchronize();
      if (rank == 3) die();
      test::wait_until([&] { return !comm.lost_ranks().empty(); });
      const IssuedCalls passed_on(in_graph, stream.get(), [&] {
        comm.recv(values, std::array{3, 2, 0}[rank], stream.get());
        if (rank != 1) comm.send(values, rank == 0 ? 2 : 1, stream.get());
      });
      comm.synchronize();
      EXPECT_EQ(values.read(), std::vector<int>(1000, 3));
      const IssuedCalls in_vain(in_graph, stream.get(), [&] { comm.recv(more, 3, stream.get()); });
      EXPECT_EQ(await_failure(comm, ErrorKind::peer_lost, {"rank 3 died"}).ranks(), std::vector{3});
      EXPECT_EQ(more.read(), std::vector<int>(1000, -1));
      meet();
    });
  }
}

/// After one call, rank `absent` does something `instead` of the next three.
void expect_absence_named(Communicator& parent, int absent, ErrorKind kind,
                          const std::string& words,
                          const std::function<void(Communicator&)>& instead) {
  const OwnStream stream;
  for (const bool in_graph : {false, true}) {
    SCOPED_TRACE(words + (in_graph ? ", in a graph" : ""));
    Communicator comm = twin_of(parent);
    const bool is_absent = comm.rank() == absent;
    const InPlaceSums sums(comm, in_graph ? 8 : 100'000, 4, stream.get());
    sums.call(comm, 0);
    comm.synchronize();
    const IssuedCalls calls(in_graph, stream.get(),
                            [&] { call_each(comm, sums, 1, is_absent ? 1 : 4); });
    meet();
    if (is_absent) {
      instead(comm);
    } else {
      if (kind == ErrorKind::timeout) comm.set_timeout(std::chrono::seconds{1});
      // The GPU drains with no help from the program.
      EXPECT_CUDA(cudaStreamSynchronize(stream.get()));
      EXPECT_EQ(await_failure(comm, kind, {words}).ranks(), std::vector{absent});
      EXPECT_EQ(count_sums(sums, 4), 1);
      comm.set_timeout(std::chrono::seconds{30});
      expect_shrinks(comm, {absent}, 1);
    }
    meet();
  }
}

TEST_P(GpusAcrossHosts, ARankThatAbortsOrLeavesIsNamed) {
  on_hosts({"aabb"}, [](Communicator& parent) {
    expect_absence_named(parent, 3, ErrorKind::aborted, "rank 3", [](Communicator& comm) {
      comm.abort();
      comm.destroy();
    });
    expect_absence_named(parent, 2, ErrorKind::peer_lost, "rank 2 exited or destroyed",
                         [](Communicator& comm) { comm.destroy(); });
  });
}

TEST_P(GpusAcrossHosts, ALateRankIsNamedAtTheTimeout) {
  on_hosts({"aabb"}, [](Communicator& parent) {
    expect_absence_named(
        parent, 3, ErrorKind::timeout, "rank 3 did not arrive",
        [](Communicator& comm) { test::wait_until([&] { return comm.error().has_value(); }); });
  });
}

TEST_P(GpusAcrossHosts, AbortEndsItsOwnCallsWithNoPeer) {
  on_hosts({"aab"}, [](Communicator& parent) {
    const OwnStream stream;
    for (const bool in_graph : {false, true}) {
      Communicator comm = twin_of(parent);
      const InPlaceSums sums(comm, 100'000, 8, stream.get());
      // One of them waits on its host, and the other for the network.
      const bool calls_in_vain = comm.rank() != 1;
      const IssuedCalls calls(in_graph, stream.get(),
                              [&] { call_each(comm, sums, 0, calls_in_vain ? 8 : 0); });
      meet();
      if (calls_in_vain) {
        comm.abort();
        EXPECT_EQ(count_sums(sums, 8), 0);
        await_failure(comm, ErrorKind::aborted, {"abort"});
      }
      meet();
    }
    expect_working(parent);
  });
}

TEST_P(GpusAcrossHosts, AReplayedSendToARankThatHasLeftFails) {
  on_hosts({"ab"}, [](Communicator& comm) {
    const OwnStream stream;
    const OnDevice values(std::vector<int>(8), stream.get());
    const Graph graph(stream.get(), [&] {
      comm.rank() == 0 ? comm.send(values, 1, stream.get()) : comm.recv(values, 0, stream.get());
    });
    graph.launch();
    comm.synchronize();
    meet();
    if (comm.rank() == 1) return comm.destroy();
    test::wait_until([&] { return !comm.lost_ranks().empty(); });
    graph.launch();
    EXPECT_EQ(await_failure(comm, ErrorKind::peer_lost, {"rank 1"}).ranks(), std::vector{1});
  });
}

/// The rank fills inputs that the other rank of its host may be reading in place.
TEST_P(GpusAcrossHosts, AnAbortAtAnyMomentMisleadsNoRank) {
  on_hosts({"aabb"}, [](Communicator& parent) {
    constexpr int buffers = 6;
    const OwnStream stream;
    const InPlaceSums sums(parent, 64 * kib, buffers, stream.get());
    Random random(1);
    for (int round = 0; round < 6; ++round) {
      Communicator comm = twin_of(parent);
      // The peers map the buffers, and the ranks learn how long the calls take.
      const double start = test::now();
      call_each(comm, sums, 0, buffers);
      comm.synchronize();
      const double delay = (test::now() - start) * static_cast<double>(random() % 100) / 200;
      sums.reset();
      const IssuedCalls calls(round % 2 == 1, stream.get(),
                              [&] { call_each(comm, sums, 0, buffers); });
      if (comm.rank() == round % 4) {
        test::sleep_for(delay);
        comm.abort();
      }
      if (count_sums(sums, buffers) < buffers) {
        EXPECT_EQ(await_failure(comm, ErrorKind::aborted, {}).ranks(), std::vector{round % 4});
      }
      meet();
    }
  });
}

TEST_P(GpusAcrossHosts, AFailedCallHoldsItsStreamUntilItIsDealtWith) {
  on_hosts({"aab"}, [](Communicator& parent) {
    const OwnStream stream;
    for (const bool in_graph : {false, true}) {
      std::atomic<int> looks = 0;
      Communicator comm = twin_of(parent);
      const InPlaceSums sums(comm, in_graph ? 100'000 : 8, 1, stream.get());
      comm.hold_failed_calls([&](const Hold& hold) {
        EXPECT_EQ(hold.error.ranks(), std::vector{2});
        ++looks;
        return true;
      });
      const IssuedCalls calls(in_graph, stream.get(), [&] {
        if (comm.rank() != 2) sums.call(comm);
      });
      meet();
      if (comm.rank() == 2) {
        comm.destroy();
      } else {
        test::wait_until([&] { return looks >= 3; });
        EXPECT_EQ(cudaStreamQuery(stream.get()), cudaErrorNotReady);
        if (comm.rank() == 0) comm.abort();
        await_failure(comm, ErrorKind::peer_lost, {"rank 2"});
        EXPECT_EQ(sums.content(), Content::all_ones);
      }
    }
  });
}

TEST_P(GpusAcrossHosts, ACutLinkNamesTheOtherHost) {
  const Variable heartbeat("ALLFOLD_HEARTBEAT", "1");
  on_hosts({.layout = "ab", .has_own_network = true}, [](Communicator& eager) {
    Communicator replayed = twin_of(eager);
    const std::array<OwnStream, 2> streams;
    const InPlaceSums first(eager, 100'000, 1, streams[0].get());
    const InPlaceSums second(eager, 100'000, 1, streams[1].get());
    const Graph graph(streams[1].get(), [&] { second.call(replayed); });
    expect_working(eager, 100'000);
    expect_working(replayed, 100'000);
    meet();
    if (eager.rank() == 0) cut_network();
    meet();
    call_each(eager, first, 0, 1);
    graph.launch();
    for (Communicator* comm : {&eager, &replayed}) {
      EXPECT_EQ(await_failure(*comm, ErrorKind::peer_lost, {}).ranks(),
                std::vector{1 - comm->rank()});
    }
    EXPECT_EQ(first.content(), Content::all_ones);
    EXPECT_EQ(second.content(), Content::all_ones);
    // The side with the lowest rank wins a tie.
    if (eager.rank() == 0) expect_shrinks(eager, {1}, 1);
    if (eager.rank() == 1) test::expect_error<PeerLostError>([&] { void(eager.shrink()); });
    meet();
  });
}

}  // namespace
}  // namespace allfold::testing
