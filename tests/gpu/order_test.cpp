// Eager calls and replays meet in the order in which the host issued them, or the ranks are told.
#include <chrono>
#include <thread>

#include "gpu/ranks.hpp"

namespace allfold::testing {
namespace {

using Order = GpuTest;

/// Stands for computing. It is not a host function, since those of all streams share a thread.
class Delay {
 public:
  explicit Delay(cudaStream_t stream) : memory_(allocate_array<char>(bytes, Device::cuda(0))) {
    add_to(stream, 1);
    EXPECT_CUDA(cudaStreamSynchronize(stream));
  }
  void add_to(cudaStream_t stream, int rounds = 200) const {
    for (int i = 0; i < rounds; ++i) EXPECT_CUDA(cudaMemsetAsync(memory_.get(), i, bytes, stream));
  }

 private:
  static constexpr std::size_t bytes = 256 * mib;
  Allocation<char> memory_;
};

/// Three calls of one shape, on a stream each. Each rank delays another one.
void mix_on_streams(Communicator& comm) {
  Communicator host = on_host(comm);
  const std::array<OwnStream, 3> streams;
  const Delay delay(streams[0].get());
  const std::vector<int> zeroes(1024);
  const std::array values{OnDevice(zeroes, streams[0].get()), OnDevice(zeroes, streams[1].get()),
                          OnDevice(zeroes, streams[2].get())};
  const auto sum = [&](int i) { comm.all_reduce(values[i], Op::sum, streams[i].get()); };
  // The capture is the first that the communicator sees, and comes while a call is unfinished.
  delay.add_to(streams[0].get());
  sum(0);
  const Graph first(streams[1].get(), [&] { sum(1); });
  const Graph second(streams[2].get(), [&] { sum(2); });
  host.barrier();
  first.launch();
  comm.synchronize();
  for (int round = 0; round < 3; ++round) {
    for (int i = 0; i < 3; ++i) values[i].write(std::vector<int>(1024, 1 << 8 * i));
    host.barrier();
    for (int step = 0; step < 3; ++step) {
      const int i = (round + step) % 3;
      if (step == comm.rank() % 3) delay.add_to(streams[i].get());
      i == 0 ? sum(0) : (i == 1 ? first : second).launch();
    }
    comm.synchronize();
    for (int i = 0; i < 3; ++i) {
      EXPECT_EQ(values[i].read(), std::vector<int>(1024, comm.size() << 8 * i)) << round;
    }
  }
  host.barrier();
}

TEST_F(Order, ProcessesMixCallsAndReplaysOnAnyStreams) {
  on_ranks({.processes = 3}, mix_on_streams);
}

TEST_F(Order, ThreadsMixCallsAndReplaysOnAnyStreams) { on_ranks({.threads = 2}, mix_on_streams); }

TEST_F(Order, ProcessesWaitForAReplayInSynchronize) {
  on_ranks({.processes = 2}, [](Communicator& comm) {
    const OwnStream stream;
    const OwnStream other;
    const OnDevice values(std::vector<int>(8, 1), other.get());
    const Graph graph(stream.get(), [&] { comm.all_reduce(values, Op::sum, stream.get()); });
    if (comm.rank() == 1) std::this_thread::sleep_for(std::chrono::milliseconds{200});
    graph.launch();
    comm.synchronize();
    EXPECT_EQ(values.read(), std::vector<int>(8, 2));
  });
}

TEST_F(Order, ProcessesThatSwapCallsOfOneShapeAreTold) {
  on_ranks({.processes = 2}, [](Communicator& parent) {
    const OwnStream stream;
    const OnDevice input(std::vector<int>(mib, 1), stream.get());
    const OnDevice output(std::vector<int>(mib, 1), stream.get());
    const std::vector<std::size_t> counts{3, 5};
    const std::vector<std::function<void(Communicator&)>> calls{
        [&](Communicator& comm) {
          comm.all_reduce({output.data(), 8}, Op::sum, stream.get());
        },
        [&](Communicator& comm) { comm.all_reduce(output, Op::sum, stream.get()); },
        [&](Communicator& comm) {
          comm.all_gather({input.data(), counts[comm.rank()]}, {output.data(), 8}, {counts},
                          stream.get());
        },
        [&](Communicator& comm) {
          group([&] {
            comm.send({input.data(), 8}, 1 - comm.rank(), stream.get());
            comm.recv({output.data(), 8}, 1 - comm.rank(), stream.get());
          });
        }};
    for (const auto& call : calls) {
      for (const bool two_graphs : {false, true}) {
        Communicator comm = parent.split(0, 0);
        const Graph graph(stream.get(), [&] { call(comm); });
        const Graph other(stream.get(), [&] { call(comm); });
        const std::string noun = &call == &calls.back() ? "message " : "collective ";
        expect_failure(comm, ErrorKind::mismatch, {0, 1},
                       "rank 0 is in its captured " + noun + "1, rank 1 is in its " +
                           (two_graphs ? "captured " + noun + "2" : "eager " + noun + "1"),
                       [&] {
                         if (comm.rank() == 0) return graph.launch();
                         two_graphs ? other.launch() : call(comm);
                       });
      }
    }
  });
}

TEST_F(Order, ProcessesMayCaptureInAnyOrderWithoutTheCheck) {
  on_ranks({.processes = 2}, [](Communicator& parent) {
    Communicator comm = parent.split(0, 0, {.check_capture_order = false});
    const OwnStream stream;
    const OnDevice values(std::vector<int>(8, 1), stream.get());
    const auto sum = [&] { comm.all_reduce(values, Op::sum, stream.get()); };
    if (comm.rank() == 1) {
      const Graph unused(stream.get(), [&] { comm.barrier(stream.get()); });
      const Graph grouped(stream.get(), [&] { group(sum); });
    }
    const Graph first(stream.get(), sum);
    // A rank that waits compares its history with the other's.
    for (const int late : {0, 1}) {
      if (comm.rank() == late) std::this_thread::sleep_for(std::chrono::milliseconds{100});
      first.launch();
      comm.broadcast(values, 0, stream.get());
      comm.synchronize();
    }
    EXPECT_EQ(values.read(), std::vector<int>(8, 4));
    expect_failure(comm, ErrorKind::mismatch, {0, 1},
                   "rank 0 is in a graph, rank 1 is in its eager collective 3",
                   [&] { comm.rank() == 0 ? first.launch() : sum(); });
  });
}

TEST_F(Order, ProcessesMayLeaveEventNodesOutOfTheirGraphs) {
  const Variable order("ALLFOLD_GPU_GRAPH_ORDER", "0");
  on_ranks({.processes = 2}, [](Communicator& comm) {
    const OwnStream stream;
    const OnDevice values(std::vector<int>(8, 1), stream.get());
    const Graph graph(stream.get(), [&] { comm.all_reduce(values, Op::sum, stream.get()); });
    EXPECT_EQ(graph.nodes(), gpu_info(0).under_mps ? 1 : 3);
    graph.launch();
    EXPECT_EQ(values.read(), std::vector<int>(8, 2));
  });
}

}  // namespace
}  // namespace allfold::testing
