// Groups with more calls than CUDA's queue takes launches.
#include <numeric>

#include "gpu/ranks.hpp"

namespace allfold::testing {
namespace {

using LongGroups = GpuTest;

/// Time-sliced processes spend a time slice on each call.
std::size_t calls_for(const Crowd& crowd) {
  return crowd.processes == 0 || gpu_info(0).under_mps ? 50'000 : 1200;
}

/// Each rank starts only once the one before has returned from `issue`.
void one_after_another(Communicator& host, const std::function<void()>& issue) {
  for (int rank = 0; rank < host.size(); ++rank) {
    if (rank == host.rank()) issue();
    host.barrier();
  }
}

/// Each sum reads what the one before wrote, on any channel. The two communicators take turns.
TEST_F(LongGroups, ProcessesEndAGroupOfCollectivesWithoutAPeer) {
  const Crowd crowd{.processes = 3};
  on_ranks(crowd, [&](Communicator& parent) {
    Communicator host = on_host(parent);
    const OwnStream stream;
    const std::size_t calls = calls_for(crowd);
    for (const bool in_graph : {false, true}) {
      std::array comms{parent.split(0, 0), parent.split(0, 0)};
      const std::vector<std::uint32_t> ones(100'000, 1);
      const std::array values{OnDevice(ones, stream.get()), OnDevice(ones, stream.get())};
      std::array expected{ones, ones};
      const auto count_of = [](std::size_t call) -> std::size_t {
        return call % 500 < 2 ? 100'000 : 1 + call % 9;
      };
      for (std::size_t call = 0; call < calls; ++call) {
        for (std::size_t i = ones.size() - count_of(call); i < ones.size(); ++i)
          expected[call % 2][i] *= 3;
      }
      const auto issue = [&] {
        group([&] {
          for (std::size_t call = 0; call < calls; ++call) {
            std::uint32_t* const end = values[call % 2].data() + ones.size();
            comms[call % 2].all_reduce({end - count_of(call), count_of(call)}, Op::sum,
                                       stream.get());
          }
        });
      };
      std::optional<Graph> graph;
      if (in_graph) graph.emplace(stream.get(), issue);
      one_after_another(host, [&] { in_graph ? graph->launch() : issue(); });
      for (int i = 0; i < 2; ++i) {
        comms[i].synchronize();
        EXPECT_TRUE(values[i].read() == expected[i]) << in_graph;
      }
    }
  });
}

/// Every other message is to the next rank, and a few need several queues.
void exchange_many(Communicator& comm, std::size_t calls, bool meets_on_host) {
  Communicator host = on_host(comm);
  const OwnStream stream;
  const auto count_of = [](std::size_t i) -> std::size_t { return i % 500 == 3 ? 20'000 : i % 5; };
  std::size_t total = 0;
  for (std::size_t i = 0; i < calls / 2; ++i) total += count_of(i);
  const int next = (comm.rank() + 1) % comm.size();
  const int previous = (comm.rank() + comm.size() - 1) % comm.size();
  std::vector<int> ramp(total);
  std::iota(ramp.begin(), ramp.end(), comm.rank());
  const OnDevice input(ramp, stream.get());
  std::iota(ramp.begin(), ramp.end(), previous);
  for (int round = 0; round < 2; ++round) {
    const OnDevice output(std::vector<int>(total), stream.get());
    const auto issue = [&] {
      group([&] {
        for (std::size_t i = 0, at = 0; i < calls / 2; at += count_of(i++)) {
          comm.recv({output.data() + at, count_of(i)}, previous, stream.get());
          comm.send({input.data() + at, count_of(i)}, next, stream.get());
        }
      });
    };
    meets_on_host ? issue() : one_after_another(host, issue);
    comm.synchronize();
    EXPECT_TRUE(output.read() == ramp);
  }
}

TEST_F(LongGroups, ProcessesEndAGroupOfMessagesWithoutAPeer) {
  const Crowd crowd{.processes = 3};
  on_ranks(crowd, [&](Communicator& comm) { exchange_many(comm, calls_for(crowd), false); });
}

TEST_F(LongGroups, ThreadsExchangeManyMessages) {
  const Crowd crowd{.threads = 3};
  on_ranks(crowd, [&](Communicator& comm) { exchange_many(comm, calls_for(crowd), true); });
}

TEST_F(LongGroups, OneThreadDrivesEveryRank) {
  for (const char* link : {"automatic", "peer"}) {
    const Variable variable("ALLFOLD_GPU_LINK", link);
    std::vector<Communicator> comms = Communicator::create_all(3, gpu_options());
    const OnDevice values(std::vector<std::uint32_t>(3, 1), nullptr);
    std::uint32_t expected = 1;
    group([&] {
      for (int call = 0; call < 17'000; ++call, expected *= 3) {
        for (int rank = 0; rank < 3; ++rank)
          comms[rank].all_reduce({values.data() + rank, 1}, Op::sum);
      }
    });
    EXPECT_EQ(values.read(), std::vector<std::uint32_t>(3, expected)) << link;
  }
}

TEST_F(LongGroups, ProcessesDrainAGroupThatFails) {
  on_ranks({.processes = 2}, [](Communicator& comm) {
    Communicator host = on_host(comm);
    const OwnStream stream;
    const OnDevice values(std::vector<int>(5000), stream.get());
    if (comm.rank() == 0) {
      group([&] {
        for (std::size_t i = 0; i < values.size(); ++i)
          comm.all_reduce({values.data() + i, 1}, Op::sum, stream.get());
      });
    }
    host.barrier();
    if (comm.rank() == 1) return comm.destroy();
    expect_failure(comm, ErrorKind::peer_lost, {1}, "rank 1", [] {});
    EXPECT_EQ(values.read(), std::vector<int>(5000, -1));
  });
}

}  // namespace
}  // namespace allfold::testing
