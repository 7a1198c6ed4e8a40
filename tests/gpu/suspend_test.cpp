// Freeing a communicator's GPU memory, and getting it back.
#include <csignal>

#include "gpu/ranks.hpp"

namespace allfold::testing {
namespace {

using Suspend = GpuTest;

void free_and_replay(Communicator& comm) {
  Communicator host = on_host(comm);
  const OwnStream stream;
  const int ranks = comm.size();
  const OnDevice few(std::vector<int>(8), stream.get());
  const OnDevice many(std::vector<int>(4 * mib), stream.get());
  const OnDevice received(std::vector<int>(8), stream.get());
  const Graph graph(stream.get(), [&] {
    comm.all_reduce(few, Op::sum, stream.get());
    comm.all_reduce(many, Op::sum, stream.get());
    group([&] {
      comm.send(few, (comm.rank() + 1) % ranks, stream.get());
      comm.recv(received, (comm.rank() + ranks - 1) % ranks, stream.get());
    });
  });
  const auto replay = [&](int value) {
    few.write(std::vector<int>(few.size(), value));
    many.write(std::vector<int>(many.size(), value));
    host.barrier();
    graph.launch();
    comm.synchronize();
    host.barrier();
    EXPECT_TRUE(many.read() == std::vector<int>(many.size(), ranks * value));
    EXPECT_EQ(received.read(), std::vector<int>(8, ranks * value));
  };
  const auto free_on_all = [&] {
    host.barrier();
    const auto bytes = static_cast<double>(free_bytes());
    host.barrier();
    return bytes;
  };
  const auto held = static_cast<double>(ranks * comm.gpu_memory_bytes());
  EXPECT_GT(held, 0);
  for (int round = 1; round <= 3; ++round) {
    replay(round);
    const double before = free_on_all();
    comm.suspend();
    // The driver's own tables come and go too.
    EXPECT_NEAR(free_on_all() - before, held, held / 4);
    EXPECT_THROW(comm.all_reduce(few, Op::sum, stream.get()), UsageError);
    comm.resume();
    EXPECT_NEAR(free_on_all(), before, held / 4);
    replay(-round);
  }
  expect_working(comm);
}

TEST_F(Suspend, ProcessesFreeTheirMemoryAndKeepTheirGraphs) {
  on_ranks({.processes = 3}, free_and_replay);
}

TEST_F(Suspend, ThreadsFreeTheirMemoryAndKeepTheirGraphs) {
  on_ranks({.threads = 2}, free_and_replay);
}

TEST_F(Suspend, ProcessesOfSeveralRanksFinishPendingCallsFirst) {
  on_ranks({.processes = 2, .threads = 2}, [](Communicator& comm) {
    const OwnStream stream;
    const OnDevice values(std::vector<int>(mib, 1), stream.get());
    comm.all_reduce(values, Op::sum, stream.get());
    comm.suspend();
    comm.resume();
    comm.all_reduce(values, Op::sum, stream.get());
    EXPECT_TRUE(values.read() == std::vector<int>(mib, 16));
  });
}

TEST_F(Suspend, ProcessesKeepAMessageThatWaitsForItsReceive) {
  on_ranks({.processes = 2}, [](Communicator& comm) {
    const OwnStream stream;
    const OnDevice values(std::vector<int>(8, 7 - comm.rank()), stream.get());
    if (comm.rank() == 0) comm.send(values, 1, stream.get());
    comm.suspend();
    comm.resume();
    if (comm.rank() == 1) comm.recv(values, 0, stream.get());
    EXPECT_EQ(values.read(), std::vector<int>(8, 7));
  });
}

TEST_F(Suspend, ProcessesMayResumeAgainAfterTheGpuWasFull) {
  on_ranks({.processes = 2}, [](Communicator& comm) {
    Communicator host = on_host(comm);
    comm.suspend();
    std::vector<void*> filling;
    for (std::size_t bytes = std::size_t{1} << 40U; comm.rank() == 0 && bytes >= 2 * mib;) {
      void* memory = nullptr;
      cudaMalloc(&memory, bytes) == cudaSuccess ? filling.push_back(memory) : void(bytes /= 2);
    }
    host.barrier();
    EXPECT_THROW(comm.resume(), ResourceError);
    EXPECT_TRUE(comm.is_suspended() && !comm.error());
    for (void* memory : filling) EXPECT_CUDA(cudaFree(memory));
    comm.resume();
    expect_working(comm);
  });
}

TEST_F(Suspend, ProcessesThatDisagreeAreTold) {
  on_ranks({.processes = 2}, [](Communicator& parent) {
    Communicator comm = parent.split(0, 0);
    expect_failure(comm, ErrorKind::mismatch, {0, 1},
                   "rank 0 passed suspend(), rank 1 passed barrier()",
                   [&] { comm.rank() == 0 ? comm.suspend() : comm.barrier(); });
    expect_failure(parent, ErrorKind::mismatch, {0, 1},
                   "rank 0 passed suspend(), rank 1 passed split()",
                   [&] { parent.rank() == 0 ? parent.suspend() : void(parent.split(0, 0)); });
  });
}

TEST_F(Suspend, ProcessesShrinkAfterOneDiesWhileSuspended) {
  on_ranks({.processes = 3, .victim = 1}, [](Communicator& comm) {
    Communicator host = on_host(comm);
    expect_working(comm);
    comm.suspend();
    host.barrier();
    if (comm.rank() == 1) raise(SIGKILL);
    expect_failure(comm, ErrorKind::peer_lost, {1}, "resume(): rank 1 died",
                   [&] { comm.resume(); });
    Communicator survivors = comm.shrink();
    expect_working(survivors);
  });
}

}  // namespace
}  // namespace allfold::testing
