// The fake catches the mistakes that it is there to catch.
#include <cuda.h>

#include "fake_cuda/job.hpp"

namespace allfold::fake {
namespace {

void expect_caught(const std::vector<std::string>& words, const std::function<void(int)>& body,
                   int processes = 1) {
  Machine machine = Machine::of(2, nvlink);
  machine.queue_entries = 16;
  machine.stall_limit_milliseconds = 300;
  test::expect_mentions(in_processes(machine, processes, body, misuse_exit_code), words);
}

LocalRanks ranks_on_both_gpus() {
  LocalRanks ranks;
  const std::array devices{Device::cuda(0), Device::cuda(1)};
  for (Communicator& comm : Communicator::create_all(devices, options_on(0)))
    ranks.emplace_back(std::move(comm));
  return ranks;
}

TEST(TheFakeCatches, AStreamOfAnotherContext) {
  expect_caught({"wrong context: GPU 0 is current, but the stream is on GPU 1"}, [](int) {
    LocalRanks ranks = ranks_on_both_gpus();
    ranks[0].comm.barrier(ranks[1].stream());
  });
}

TEST(TheFakeCatches, AnEventOfAnotherContext) {
  expect_caught({"cudaEventRecord: wrong context", "the event is on GPU 0"}, [](int) {
    cudaEvent_t event = nullptr;
    cudaSetDevice(0);
    cudaEventCreateWithFlags(&event, 0);
    cudaSetDevice(1);
    cudaEventRecord(event, nullptr);
  });
}

TEST(TheFakeCatches, ACallThatWouldMakeAContext) {
  expect_caught({"the thread has no context"}, [](int) { cudaStreamSynchronize(nullptr); });
}

TEST(TheFakeCatches, AFreeWhileImported) {
  const UniqueId id = UniqueId::generate_local();
  const auto body = [&](int rank) {
    LocalRanks ranks;
    ranks.emplace_back(Communicator(2, rank, id, options_on(rank)));
    const Sums sums(ranks, 64 * testing::kib, Sums::Source::allocate);
    ASSERT_EQ(sums.run().protocol, Protocol::direct);
    if (rank == 1) test::sleep_for(60);
    cudaSetDevice(0);
    cudaFree(sums.memory(0).get());
  };
  expect_caught({"cudaFree: freed while imported"}, body, 2);
}

TEST(TheFakeCatches, MemoryThatIsGoneOrOutOfReach) {
  for (const bool frees : {false, true}) {
    expect_caught({frees ? "have been freed" : "has no access to that memory of GPU 0"}, [&](int) {
      void* memory = nullptr;
      cudaSetDevice(0);
      cudaMalloc(&memory, 8);
      frees ? cudaFree(memory) : cudaSetDevice(1);
      cudaMemsetAsync(memory, 0, 8, nullptr);
      cudaStreamSynchronize(nullptr);
    });
  }
}

TEST(TheFakeCatches, ALaunchOrderThatFillsOneQueueFirst) {
  expect_caught({"deadlock", "with 16 in its queue", "blocked in cudaLaunchKernel"}, [](int) {
    LocalRanks ranks = ranks_on_both_gpus();
    for (LocalRank& rank : ranks) {
      for (int call = 0; call < 20; ++call) rank.comm.barrier(rank.stream());
    }
  });
}

TEST(TheFakeCatches, AFreeBehindAKernelThatWaitsForTheNextLaunch) {
  expect_caught({"deadlock", "GPU 0 is stuck in run_", "blocked in cudaFree"}, [](int) {
    LocalRanks ranks = ranks_on_both_gpus();
    std::optional<Sums> sums(std::in_place, ranks, 4);
    ranks[0].comm.barrier(ranks[0].stream());
    sums.reset();
    ranks[1].comm.barrier(ranks[1].stream());
  });
}

TEST(TheFakeCatches, AnAllocationDuringACapture) {
  expect_caught({"cudaMalloc: this call would invalidate a capture"}, [](int) {
    cudaSetDevice(0);
    const testing::OwnStream stream;
    void* memory = nullptr;
    const testing::Graph graph(stream.get(), [&] { cudaMalloc(&memory, 8); });
  });
}

TEST(TheFakeCatches, ALeak) {
  expect_caught({"leaked 1 × allocation"},
                [](int) { static_cast<void>(allocate(8, Device::cuda(0))); });
}

}  // namespace
}  // namespace allfold::fake
