// Every failure is an error that names the rank, and leaves the CUDA context working.
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <thread>

#include "gpu/ranks.hpp"

namespace allfold::testing {
namespace {

using namespace std::chrono_literals;

Options with_timeout(std::chrono::duration<double> timeout) {
  Options options = gpu_options();
  options.timeout = timeout;
  return options;
}

void disagree(Communicator& parent) {
  const OwnStream stream;
  const std::vector<float> ones(1 << 22, 1);
  const OnDevice input(ones, stream.get());
  const OnDevice output(ones, stream.get());
  const auto pick = [&](auto first, auto second) { return parent.rank() == 0 ? first : second; };
  const auto expect = [&](const std::string& words,
                          const std::function<void(Communicator&)>& call) {
    Communicator comm = parent.split(0, 0);
    expect_failure(comm, ErrorKind::mismatch, {0, 1}, words, [&] {
      call(comm);
      comm.barrier(stream.get());
    });
  };
  const auto reduce = [&](std::size_t count, Op op) {
    return [&, count, op](Communicator& comm) {
      comm.all_reduce({input.data(), count}, {output.data(), count}, op, stream.get());
    };
  };
  expect("call 1: rank 0 passed all_reduce(1000 × float32, sum), rank 1 passed all_reduce(998 × ",
         reduce(pick(1000, 998), Op::sum));
  expect("4194304", reduce(pick(8, 1 << 22), Op::sum));
  expect("(0 × ", reduce(pick(0, 8), Op::sum));
  expect("max", reduce(8, pick(Op::sum, Op::max)));
  expect("root 1", [&](Communicator& comm) { comm.broadcast(output, comm.rank(), stream.get()); });
  expect("recv(4 × ", [&](Communicator& comm) {
    if (comm.rank() == 0) comm.send({input.data(), 3}, 1, stream.get());
    if (comm.rank() == 1) comm.recv({output.data(), 4}, 0, stream.get());
  });
  expect("rank 0 has 5 × float32 for rank 1, which expects 2", [&](Communicator& comm) {
    const std::vector<std::size_t> sent{2, pick(5U, 2U)};
    const std::vector<std::size_t> received{2, 2};
    comm.all_to_all({input.data(), sent[0] + sent[1]}, {sent}, {output.data(), 4}, {received},
                    stream.get());
  });

  expect_working(parent);
}

/// Rank 1 makes no call. The others' kernels, or their threads, are left waiting.
void leave_out_rank_1(Communicator& parent, bool in_graph) {
  const OwnStream stream;
  const OnDevice values(std::vector<float>(1 << 18), stream.get());
  const auto expect = [&](Communicator comm, ErrorKind kind, const std::string& words,
                          const std::function<void(Communicator&)>& instead) {
    const auto calls = [&] {
      for (int i = 0; i < 20; ++i) comm.all_reduce(values, Op::sum, stream.get());
    };
    std::optional<Graph> graph;
    if (in_graph && comm.rank() != 1) graph.emplace(stream.get(), calls);
    parent.barrier(stream.get());
    if (comm.rank() == 1) {
      instead(comm);
    } else {
      expect_failure(comm, kind, {1}, words, [&] {
        in_graph ? graph->launch() : calls();
        EXPECT_CUDA(cudaStreamSynchronize(stream.get()));
      });
    }
    parent.barrier(stream.get());
    parent.synchronize();
  };
  expect(parent.split(0, 0, with_timeout(700ms)), ErrorKind::timeout, "rank 1 did not arrive",
         [](Communicator& comm) {
           while (!comm.error()) std::this_thread::sleep_for(10ms);
         });
  expect(parent.split(0, 0), ErrorKind::aborted, "rank 1", [](Communicator& comm) {
    std::this_thread::sleep_for(100ms);
    comm.abort();
  });
  expect(parent.split(0, 0), ErrorKind::peer_lost, "rank 1",
         [](Communicator& comm) { comm.destroy(); });
  expect_working(parent);
}

void abort_while_stuck_twice(Communicator& parent) {
  std::array comms{parent.split(0, 0), parent.split(0, 0)};
  Communicator host = on_host(parent);
  if (parent.rank() == 0) {
    const OwnStream stream;
    const std::jthread rescuer([&] {
      std::this_thread::sleep_for(100ms);
      comms[1].abort();
      comms[0].abort();
    });
    expect_failure(comms[0], ErrorKind::aborted, {0}, "abort", [&] {
      group([&] {
        for (Communicator& comm : comms) comm.barrier(stream.get());
      });
    });
    EXPECT_CUDA(cudaStreamSynchronize(stream.get()));
  }
  host.barrier();
  expect_working(parent);
}

/// Freeing or allocating GPU memory can wait for every kernel, such as one that waits for a peer.
void come_and_go_while_stuck(Communicator& parent) {
  Communicator stuck = parent.split(0, 0);
  Communicator idle = parent.split(0, 0);
  Communicator host = on_host(parent);
  expect_working(idle);
  if (parent.rank() == 0) {
    const OwnStream stream;
    const Graph graph(stream.get(), [&] { stuck.barrier(stream.get()); });
    expect_failure(stuck, ErrorKind::aborted, {0}, "abort", [&] {
      graph.launch();
      idle.destroy();
      Communicator(1, 0, UniqueId::generate_local(), gpu_options()).destroy();
      stuck.abort();
      EXPECT_CUDA(cudaStreamSynchronize(stream.get()));
    });
  }
  host.barrier();
}

void survive_everything(Communicator& comm) {
  Communicator pair = comm.split(comm.rank() / 2, 0);
  disagree(pair);
  abort_while_stuck_twice(pair);
  leave_out_rank_1(comm, false);
  leave_out_rank_1(comm, true);
}

/// Rank 1 gets `signal` in a loop of sums, and SIGKILL later if that was SIGSTOP.
void lose_rank_1(Communicator& parent, int signal, ErrorKind kind) {
  const OwnStream stream;
  const OnDevice values(std::vector<float>(1 << 18), stream.get());
  Communicator comm = parent.split(0, 0, with_timeout(signal == SIGSTOP ? 1s : 15s));
  const OnDevice pid(std::vector<int>{getpid()}, stream.get());
  comm.broadcast(pid, 1, stream.get());
  const pid_t victim = pid.read()[0];
  expect_failure(comm, kind, {1}, "rank 1", [&] {
    for (int i = 0;; ++i) {
      comm.all_reduce(values, Op::sum, stream.get());
      if (i == 40 && comm.rank() == 1) raise(signal);
    }
  });
  // They may have failed in different calls, and all begin a new step.
  Communicator survivors = comm.shrink({}, {}, {.check_retry = false});
  EXPECT_EQ(survivors.size(), 2);
  expect_working(survivors);
  if (signal == SIGSTOP && comm.rank() == 0) kill(victim, SIGKILL);
}

using Faults = GpuTest;

TEST_F(Faults, AmongThreads) { on_ranks({.threads = 4}, survive_everything); }
TEST_F(Faults, AmongProcesses) { on_ranks({.processes = 4}, survive_everything); }

TEST_F(Faults, AStuckCommunicatorHoldsUpNoOther) {
  on_ranks({.processes = 2}, come_and_go_while_stuck);
}

TEST_F(Faults, AStoppedProcessIsNamedAndTheOthersShrink) {
  on_ranks({.processes = 3, .victim = 1},
           [](Communicator& comm) { lose_rank_1(comm, SIGSTOP, ErrorKind::timeout); });
}

TEST_F(Faults, AKilledProcessIsNamedAndTheOthersShrink) {
  on_ranks({.processes = 3, .victim = 1},
           [](Communicator& comm) { lose_rank_1(comm, SIGKILL, ErrorKind::peer_lost); });
}

}  // namespace
}  // namespace allfold::testing
