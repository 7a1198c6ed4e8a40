// What programs do with communicators that span hosts: groups, several at once, and their ends.
#include <deque>
#include <filesystem>
#include <fstream>
#include <numeric>

#include "gpu/hosts.hpp"
#include "gpu/script.hpp"

namespace allfold::testing {
namespace {

TEST_P(GpusAcrossHosts, ACallReturnsBeforeItsPeersHaveCalled) {
  const Script script(3, 12, 256 * kib);
  on_hosts({"aab"}, [&](Communicator& comm) {
    const OwnStream stream;
    for (const int early : {0, 2}) {
      Player player(script, comm.rank(), stream.get());
      if (comm.rank() == early) {
        player.call_all(comm);
        EXPECT_EQ(cudaStreamQuery(stream.get()), cudaErrorNotReady);
      }
      meet();
      if (comm.rank() != early) player.call_all(comm);
      player.check(comm);
    }
  });
}

/// Messages of these lengths from every rank to every rank, itself included.
class MessagesToAll {
 public:
  MessagesToAll(Communicator& comm, std::vector<std::size_t> counts, cudaStream_t stream)
      : comm_(comm),
        counts_(std::move(counts)),
        total_(std::reduce(counts_.begin(), counts_.end())),
        stream_(stream),
        input_(values(true), stream),
        output_(std::vector<int>(input_.size()), stream) {}

  /// In a group.
  void call() const {
    for (std::size_t at = 0; at < input_.size();) {
      const int peer = static_cast<int>(at / total_);
      for (const std::size_t count : counts_) {
        comm_.recv({output_.data() + at, count}, peer, stream_);
        comm_.send({input_.data() + at, count}, peer, stream_);
        at += count;
      }
    }
  }
  void check() const {
    comm_.synchronize();
    EXPECT_TRUE(output_.read() == values(false));
  }

 private:
  [[nodiscard]] std::vector<int> values(bool are_sent) const {
    std::vector<int> all(total_ * comm_.size());
    for (int peer = 0; peer < comm_.size(); ++peer) {
      const int pair = are_sent ? comm_.rank() * 8 + peer : peer * 8 + comm_.rank();
      std::iota(&all[peer * total_], &all[peer * total_] + total_, pair << 24);
    }
    return all;
  }

  Communicator& comm_;
  std::vector<std::size_t> counts_;
  std::size_t total_;
  cudaStream_t stream_;
  OnDevice<int> input_, output_;
};

void exchange_in_groups(Communicator& comm) {
  const OwnStream stream;
  for (const bool in_graph : {false, true}) {
    for (const auto& counts : {std::vector<std::size_t>{1000}, {7, 0, 200'000, 1000}}) {
      const MessagesToAll messages(comm, counts, stream.get());
      const IssuedCalls calls(in_graph, stream.get(), [&] { group([&] { messages.call(); }); });
      messages.check();
    }
  }
}

TEST_P(GpusAcrossHosts, GroupsExchangeMessagesWithinAndBetweenHosts) {
  on_hosts({.layout = "aabb", .multiprocessors = 12}, exchange_in_groups);
}

TEST_P(GpusAcrossHosts, GroupsHaveMoreChainsThanBlocks) {
  const Variable blocks("ALLFOLD_GPU_BLOCKS", "2");
  on_hosts({"aabc"}, exchange_in_groups);
}

TEST_P(GpusAcrossHosts, GroupsMixCollectivesMessagesAndCommunicators) {
  const Script script(4, 10, 128 * kib);
  on_hosts({.layout = "aabb", .multiprocessors = 8}, [&](Communicator& comm) {
    Communicator within = comm.split(comm.rank() / 2, 0);
    Communicator between = comm.split(comm.rank() % 2, 0);
    EXPECT_EQ(within.host_of(1), 0);
    EXPECT_EQ(between.host_of(1), 1);
    const OwnStream stream;
    for (const bool in_graph : {false, true}) {
      Player player(script, comm.rank(), stream.get());
      const InPlaceSums near(within, 100'000, 1, stream.get());
      const InPlaceSums far(between, 100'000, 1, stream.get());
      const MessagesToAll messages(between, {50'000, 3}, stream.get());
      const IssuedCalls calls(in_graph, stream.get(), [&] {
        group([&] {
          if (comm.rank() % 2 == 0) near.call(within);
          far.call(between);
          player.call_all(comm);
          messages.call();
          if (comm.rank() % 2 == 1) near.call(within);
        });
      });
      player.check(comm);
      messages.check();
      EXPECT_EQ(near.content(), InPlaceSums::Content::sum);
      EXPECT_EQ(far.content(), InPlaceSums::Content::sum);
    }
  });
}

/// The group's collective has to share its rank's blocks, and the other ranks' has them all.
void group_on_one_rank(Communicator& comm, std::size_t count) {
  const OwnStream stream;
  for (const bool in_graph : {false, true}) {
    const InPlaceSums sums(comm, count, 1, stream.get());
    const OnDevice values(std::vector<int>(256 * kib, comm.rank()), stream.get());
    const IssuedCalls calls(in_graph, stream.get(), [&] {
      if (comm.rank() == 0) group_start();
      sums.call(comm);
      if (comm.rank() == 0) comm.send(values, 2, stream.get());
      if (comm.rank() == 2) comm.recv(values, 0, stream.get());
      if (comm.rank() == 0) group_end();
    });
    comm.synchronize();
    EXPECT_EQ(sums.content(), InPlaceSums::Content::sum);
    EXPECT_TRUE(values.read() == std::vector(values.size(), comm.rank() == 2 ? 0 : comm.rank()));
  }
}

TEST_P(GpusAcrossHosts, GroupsOnOneRankMeetLoneCallsOnTheOthers) {
  const Variable blocks("ALLFOLD_GPU_BLOCKS", "4");
  on_hosts({"aabb"}, [](Communicator& comm) { group_on_one_rank(comm, 512 * kib); });
  on_hosts({"aaa"}, [](Communicator& comm) { group_on_one_rank(comm, 2 * mib); });
}

/// More transfers than a proxy's queue has entries.
TEST_P(GpusAcrossHosts, GroupsMayBeLong) {
  on_hosts({"ab"}, [](Communicator& comm) {
    const OwnStream stream;
    // Time-sliced processes spend a time slice on each call.
    const int length = is_time_sliced() ? 60 : 400;
    for (const bool in_graph : {false, true}) {
      const InPlaceSums sums(comm, 5, length, stream.get());
      const MessagesToAll messages(comm, std::vector<std::size_t>(length / 2, 3), stream.get());
      const IssuedCalls calls(in_graph, stream.get(), [&] {
        group([&] {
          for (int call = 0; call < length; ++call) sums.call(comm, call);
          messages.call();
        });
      });
      messages.check();
      for (int call = 0; call < length; ++call)
        ASSERT_EQ(sums.content(call), InPlaceSums::Content::sum) << call;
    }
  });
}

/// For each of this process's proxy threads, how often it has left its core.
std::vector<std::uint64_t> proxy_switches() {
  std::vector<std::uint64_t> switches;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::ifstream status(task.path() / "status");
    std::string word;
    if (!(status >> word >> word) || word != "allfold-proxy") continue;
    switches.push_back(0);
    for (std::uint64_t count = 0; status >> word;) {
      if (word == "State:" && status >> word && word == "R") switches.back() = UINT64_MAX / 2;
      if (word.ends_with("ctxt_switches:") && status >> count) switches.back() += count;
    }
  }
  return switches;
}

TEST_P(GpusAcrossHosts, CommunicatorsShareTheProxyThreadsWhichSleepWhenIdle) {
  on_hosts({"ab"}, [](Communicator& comm) {
    const std::size_t threads = proxy_switches().size();
    EXPECT_GT(threads, 0U);
    std::array comms{twin_of(comm), twin_of(comm), twin_of(comm)};
    EXPECT_EQ(proxy_switches().size(), threads);
    const std::array<OwnStream, 3> streams;
    std::deque<InPlaceSums> sums;
    for (const OwnStream& stream : streams) sums.emplace_back(comm, 100'000, 4, stream.get());
    for (int call = 0; call < 12; ++call) sums[call % 3].call(comms[call % 3], call / 3);
    for (int call = 0; call < 12; ++call)
      EXPECT_EQ(sums[call % 3].content(call / 3), InPlaceSums::Content::sum) << call;

    test::wait_until([] {
      const std::vector<std::uint64_t> before = proxy_switches();
      test::sleep_for(0.2);
      return proxy_switches() == before && std::ranges::max(before) < UINT64_MAX / 2;
    });
    expect_working(comms[0], 100'000);
  });
}

TEST_P(GpusAcrossHosts, SuspendKeepsGraphsAndMessages) {
  on_hosts({"aab"}, [](Communicator& comm) {
    const OwnStream stream;
    const InPlaceSums sums(comm, 100'000, 2, stream.get());
    const OnDevice values(std::vector<int>(8, comm.rank()), stream.get());
    const Graph graph(stream.get(), [&] { sums.call(comm, 0); });
    EXPECT_GT(comm.gpu_memory_bytes(), 0U);
    EXPECT_LT(comm.gpu_memory_bytes(), 128 * mib);
    for (const int sender : {0, 1}) {
      sums.call(comm, 1);
      if (comm.rank() == sender) comm.send(values, 2, stream.get());
      comm.suspend();
      EXPECT_THROW(comm.barrier(stream.get()), UsageError);
      comm.resume();
      if (comm.rank() == 2) comm.recv(values, sender, stream.get());
      graph.launch();
      comm.synchronize();
      EXPECT_EQ(sums.content(0), InPlaceSums::Content::sum);
      EXPECT_EQ(sums.content(1), InPlaceSums::Content::sum);
      EXPECT_EQ(values.read(), std::vector(8, comm.rank() == 2 ? sender : comm.rank()));
      sums.reset();
    }
  });
}

TEST_P(GpusAcrossHosts, SplitAndDestroyFinishPendingCalls) {
  on_hosts({"aabb"}, [](Communicator& parent) {
    const OwnStream stream;
    for (const bool in_graph : {false, true}) {
      const InPlaceSums before(parent, 200'000, 1, stream.get());
      before.call(parent);
      Communicator comm = parent.split(0, -parent.rank());
      EXPECT_EQ(comm.rank(), 3 - parent.rank());
      const InPlaceSums sums(comm, 200'000, 1, stream.get());
      const OnDevice values(std::vector<int>(1000, comm.rank()), stream.get());
      const int rank = comm.rank();
      const IssuedCalls calls(in_graph, stream.get(), [&] {
        sums.call(comm);
        if (rank == 0) comm.send(values, 3, stream.get());
      });
      if (rank == 3) {
        // The sender has gone by then.
        test::wait_until([&] { return std::ranges::count(comm.lost_ranks(), 0) != 0; });
        if (in_graph) Graph(stream.get(), [&] { comm.recv(values, 0, stream.get()); }).launch();
        if (!in_graph) comm.recv(values, 0, stream.get());
      }
      comm.destroy();
      EXPECT_EQ(before.content(), InPlaceSums::Content::sum);
      EXPECT_EQ(sums.content(), InPlaceSums::Content::sum);
      EXPECT_EQ(values.read(), std::vector(1000, rank == 3 ? 0 : rank));
    }
  });
}

/// The calls of a process that exits may or may not finish, and nothing hangs or crashes.
TEST_P(GpusAcrossHosts, AProcessMayExitWithCallsPending) {
  on_hosts({"aab"}, [](Communicator& comm) {
    const OwnStream stream;
    const InPlaceSums sums(comm, 200'000, 2, stream.get());
    meet();
    sums.call(comm, 0);
    if (comm.rank() == 2) std::exit(HasFailure() ? 1 : 0);
    EXPECT_NE(sums.content(0), InPlaceSums::Content::other);
    const Error error = test::expect_error<PeerLostError>([&] {
      sums.call(comm, 1);
      comm.synchronize();
    });
    EXPECT_EQ(error.ranks(), std::vector{2}) << error.what();
    EXPECT_EQ(sums.content(1), InPlaceSums::Content::all_ones);
  });
}

}  // namespace
}  // namespace allfold::testing
