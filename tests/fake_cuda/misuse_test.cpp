// The fake catches the mistakes that it is there to catch.
#include <cuda.h>

#include "fake_cuda/job.hpp"

namespace allfold::fake {
namespace {

void expect_caught(const std::vector<std::string>& words, const std::function<void(int)>& body,
                   int processes = 1) {
  Machine machine = Machine::of(2, nvlink);
  machine.queue_entries = 16;
  // Another process may be slow for any length of time.
  if (processes == 1) machine.stall_limit_milliseconds = 300;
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

TEST(TheFakeCatches, ThreadsThatGrantAccessToOneRangeAtOnce) {
  expect_caught({"cuMemSetAccess: another thread is granting access"}, [](int) {
    constexpr std::size_t bytes = 2 << 20;
    const auto address = reinterpret_cast<CUdeviceptr>(allocate_exportable(bytes, Device::cuda(0)));
    test::in_parallel(2, [&](int gpu) {
      CUmemAccessDesc access{{}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
      access.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
      access.location.id = gpu;
      test::wait_until([&] { return cuMemSetAccess(address, bytes, &access, 1) != CUDA_SUCCESS; });
    });
  });
}

TEST(TheFakeCatches, ALeakOfPinnedMemoryOrOfAnExportedDescriptor) {
  expect_caught({"leaked 1 × exported descriptor, 1 × pinned allocation"}, [](int) {
    cudaSetDevice(0);
    void* pinned = nullptr;
    cudaMallocHost(&pinned, 8);
    CUmemAllocationProp properties{};
    properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    CUmemGenericAllocationHandle handle = 0;
    int descriptor = -1;
    cuMemCreate(&handle, 2 << 20, &properties, 0);
    cuMemExportToShareableHandle(&descriptor, handle, properties.requestedHandleTypes, 0);
    cuMemRelease(handle);
  });
}

TEST(TheFakeCatches, ALeak) {
  expect_caught({"leaked 1 × allocation"},
                [](int) { static_cast<void>(allocate(8, Device::cuda(0))); });
}

}  // namespace
}  // namespace allfold::fake
