// What programs do around their calls: graphs, groups, kinds of memory, teardown.
#include <chrono>
#include <cstdlib>
#include <thread>

#include "gpu/ranks.hpp"
#include "gpu/runtime/driver.hpp"

namespace allfold::testing {
namespace {

using namespace std::chrono_literals;
using Usage = GpuTest;

/// Every call changes the input of the next, so a stale or skipped one shows at the end.
void replay_graphs(Communicator& comm, int replays) {
  const OwnStream stream;
  const OnDevice values(std::vector<std::uint32_t>(40'000, 1), stream.get());
  std::vector<std::uint32_t> expected(values.size(), 1);
  const auto sum = [&](std::size_t count) {
    comm.all_reduce({values.data(), count}, Op::sum, stream.get());
  };
  const std::array<std::size_t, 3> counts{100, values.size(), 5000};
  for (std::size_t calls = 1; calls <= counts.size(); ++calls) {
    const Graph graph(stream.get(), [&] { std::for_each_n(counts.begin(), calls, sum); });
    comm.barrier(stream.get());
    std::array<std::uint32_t, 2> factors{1, 1};
    for (int replay = 0; replay < replays; ++replay) {
      if (replay % 500 == 7 && comm.rank() == 1) std::this_thread::sleep_for(3ms);
      graph.launch();
      factors[0] *= comm.size();
      if (replay % 10 != 0) continue;
      sum(10);
      factors[1] *= comm.size();
    }
    for (std::size_t i = 0; i < expected.size(); ++i) {
      for (std::size_t call = 0; call < calls; ++call)
        expected[i] *= i < counts[call] ? factors[0] : 1;
      expected[i] *= i < 10 ? factors[1] : 1;
    }
    EXPECT_TRUE(values.read() == expected);
    comm.barrier(stream.get());
  }
  comm.synchronize();
}

TEST_F(Usage, ThreadsReplayGraphsBetweenEagerCalls) {
  on_ranks({.threads = 3}, [](Communicator& comm) { replay_graphs(comm, 10'000); });
}

TEST_F(Usage, ProcessesReplayGraphsBetweenEagerCalls) {
  on_ranks({.processes = 3},
           [](Communicator& comm) { replay_graphs(comm, gpu_info(0).under_mps ? 10'000 : 200); });
}

/// Two sends to every rank, oneself too, and two sums that odd ranks issue in the other order.
void exchange_in_one_group(Communicator& comm) {
  constexpr std::size_t count = 700'001;
  std::array others{comm.split(0, 0), comm.split(0, 0)};
  const OwnStream stream;
  const int messages = 2 * comm.size();
  std::vector<int> sent(messages * count);
  std::vector<int> expected(sent.size());
  for (int i = 0; i < messages; ++i) {
    std::fill_n(&sent[i * count], count, comm.rank() * 100 + i);
    std::fill_n(&expected[i * count], count, i / 2 * 100 + comm.rank() * 2 + i % 2);
  }
  const OnDevice input(sent, stream.get());
  const OnDevice output(std::vector<int>(sent.size()), stream.get());
  const OnDevice sums(std::vector<int>{1, 2}, stream.get());
  group([&] {
    for (int i = 0; i < messages; ++i)
      comm.send({input.data() + i * count, count}, i / 2, stream.get());
    for (const int i : {comm.rank() % 2, 1 - comm.rank() % 2}) {
      others[i].all_reduce({sums.data() + i, 1}, Op::sum, stream.get());
    }
    for (int i = 0; i < messages; ++i)
      comm.recv({output.data() + i * count, count}, i / 2, stream.get());
  });
  EXPECT_TRUE(output.read() == expected);
  EXPECT_EQ(sums.read(), (std::vector{comm.size(), 2 * comm.size()}));
  comm.synchronize();
}

TEST_F(Usage, ThreadsGroupCallsAcrossCommunicators) {
  on_ranks({.threads = 4}, exchange_in_one_group);
}

TEST_F(Usage, ProcessesGroupMoreCallsThanTheyHaveBlocks) {
  const Variable blocks("ALLFOLD_GPU_BLOCKS", "4");
  on_ranks({.processes = 4}, exchange_in_one_group);
}

TEST_F(Usage, CallsOnDifferentStreamsKeepTheirOrder) {
  on_ranks({.threads = 3}, [](Communicator& parent) {
    Communicator comm = parent.split(0, 0, gpu_options({.protocol = Protocol::simple}));
    const std::array<OwnStream, 2> streams;
    const OnDevice values(std::vector<int>(mib, 1), streams[1].get());
    for (int i = 0; i < 10; ++i) comm.all_reduce(values, Op::sum, streams[i % 2].get());
    EXPECT_TRUE(values.read() == std::vector<int>(mib, 59'049));
  });
}

TEST_F(Usage, AThreadMayAllocateAndFreeWhileAnotherWaits) {
  on_ranks({.threads = 2}, [](Communicator& comm) {
    if (comm.rank() == 1) {
      std::this_thread::sleep_for(100ms);
      deallocate(allocate(64 * mib, Device::cuda(0)));
      EXPECT_CUDA(cudaDeviceSynchronize());
    }
    expect_working(comm);
  });
}

bool reaches_pageable_memory() {
  int reaches = 0;
  EXPECT_CUDA(cudaDeviceGetAttribute(&reaches, cudaDevAttrPageableMemoryAccess, 0));
  return reaches != 0;
}

/// Memory that is mapped by hand, as PyTorch's expandable segments are.
std::shared_ptr<void> map_memory(std::size_t bytes, void* near = nullptr) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  const gpu::Driver& driver = gpu::driver();
  CUdeviceptr address = 0;
  gpu::check(driver.reserve_addresses(&address, bytes, 0, reinterpret_cast<CUdeviceptr>(near), 0),
             "reserve");
  for (const std::size_t half : {std::size_t{0}, bytes / 2}) {
    CUmemGenericAllocationHandle memory = 0;
    gpu::check(driver.create_memory(&memory, bytes / 2, &properties, 0), "create");
    gpu::check(driver.map(address + half, bytes / 2, 0, memory, 0), "map");
    driver.release_memory(memory);
  }
  gpu::check(driver.set_access(address, bytes, &access, 1), "open");
  return {reinterpret_cast<void*>(address), [&driver, address, bytes](void*) {
            driver.unmap(address, bytes);
            driver.free_addresses(address, bytes);
          }};
}

std::shared_ptr<void> memory_of_kind(int kind, std::size_t bytes, cudaStream_t stream) {
  void* memory = nullptr;
  switch (kind) {
    case 0: EXPECT_CUDA(cudaMalloc(&memory, bytes)); return {memory, cudaFree};
    case 1: EXPECT_CUDA(cudaMallocHost(&memory, bytes)); return {memory, cudaFreeHost};
    case 2:
      EXPECT_CUDA(cudaMallocAsync(&memory, bytes, stream));
      return {memory, [stream](void* address) { cudaFreeAsync(address, stream); }};
    default: return map_memory(bytes);
  }
}

void mix_kinds_of_memory(Communicator& comm) {
  const OwnStream stream;
  for (int round = 0; round < 8; ++round) {
    std::vector<int> values(mib, round + comm.rank());
    const auto memory = memory_of_kind((comm.rank() + round / 2) % 4, 4 * mib, stream.get());
    copy(memory.get(), values.data(), 4 * mib, stream.get());
    comm.all_reduce({static_cast<int*>(memory.get()), mib}, Op::sum, stream.get());
    comm.synchronize();
    copy(values.data(), memory.get(), 4 * mib, stream.get());
    EXPECT_TRUE(values == std::vector<int>(mib, 4 * round + 6));
  }
}

TEST_F(Usage, ThreadsMixKindsOfMemory) { on_ranks({.threads = 4}, mix_kinds_of_memory); }
TEST_F(Usage, ProcessesMixKindsOfMemory) { on_ranks({.processes = 4}, mix_kinds_of_memory); }

TEST_F(Usage, ProcessesUseMemoryThatAGraphAllocates) {
  on_ranks({.processes = 2}, [](Communicator& comm) {
    const OwnStream stream;
    std::vector<int> on_host(8);
    // A later graph may get an earlier one's addresses.
    for (const std::size_t count : {kib, 12 * mib, 20 * mib}) {
      const OnDevice values(std::vector<int>(count, 3), stream.get());
      const Graph graph(stream.get(), [&] {
        void* fresh = nullptr;
        EXPECT_CUDA(cudaMallocAsync(&fresh, count * sizeof(int), stream.get()));
        const Buffer sum{fresh, count, DataType::int32};
        comm.all_reduce(values, sum, Op::sum, stream.get());
        comm.all_reduce(sum, values, Op::sum, stream.get());
        EXPECT_CUDA(cudaFreeAsync(fresh, stream.get()));
        if (!reaches_pageable_memory()) {
          EXPECT_THROW(comm.all_reduce(on_host, Op::sum, stream.get()), InvalidArgumentError);
        }
      });
      graph.launch();
      graph.launch();
      EXPECT_TRUE(values.read() == std::vector<int>(count, 48));
    }
  });
}

TEST_F(Usage, ABufferMaySpanRangesThatAdjoin) {
  Communicator comm(1, 0, UniqueId::generate_local(), gpu_options());
  EXPECT_CUDA(cudaSetDevice(0));
  constexpr std::size_t bytes = 64 * mib;
  const auto first = map_memory(bytes);
  auto* const data = static_cast<std::byte*>(first.get());
  EXPECT_THROW(comm.check_buffer({data, 2 * bytes}), InvalidArgumentError);
  const auto second = map_memory(bytes, data + bytes);
  if (second.get() != data + bytes) GTEST_SKIP() << "the driver put the second range elsewhere";
  EXPECT_NO_THROW(comm.check_buffer({data, 2 * bytes}));
  EXPECT_THROW(comm.check_buffer({data, 3 * bytes}), InvalidArgumentError);
}

TEST_F(Usage, UnreachableMemoryAndUnservableChoicesAreRefused) {
  on_ranks({.processes = 2}, [](Communicator& comm) {
    std::vector<float> on_host(8);
    const OnDevice on_gpu(on_host, nullptr);
    if (!reaches_pageable_memory()) {
      EXPECT_THROW(comm.all_reduce(on_host, Op::sum), InvalidArgumentError);
    }
    EXPECT_THROW(comm.all_reduce({reinterpret_cast<int*>(4096), 1}, Op::sum), InvalidArgumentError);
    EXPECT_THROW(comm.all_reduce({on_gpu.data(), 64 * mib}, Op::sum), InvalidArgumentError);
    expect_working(comm);
    EXPECT_THROW((void)comm.split(0, 0, gpu_options({.protocol = Protocol::direct})),
                 InvalidArgumentError);
  });
}

TEST_F(Usage, RelaxedModeWorksWithoutMulticast) {
  const Variable link("ALLFOLD_GPU_LINK", "peer");
  on_ranks({.threads = 2}, [](Communicator& parent) {
    Options options = gpu_options();
    options.relaxed = true;
    Communicator comm = parent.split(0, 0, options);
    expect_working(comm, 1024);
    EXPECT_EQ(comm.last_choice().algorithm, Algorithm::one_shot);
    expect_working(comm, 5 * mib);
    EXPECT_EQ(comm.last_choice().algorithm, Algorithm::general);
    options.algorithm = Algorithm::multimem_one_shot;
    Communicator forced = parent.split(0, 0, options);
    expect_working(forced, 1024);
    EXPECT_EQ(forced.last_choice().algorithm, Algorithm::one_shot);
  });
}

TEST_F(Usage, TeardownNeedsNoPeer) {
  on_ranks({.processes = 3}, [](Communicator& comm) {
    const OwnStream stream;
    const Graph graph(stream.get(), [&] { comm.barrier(stream.get()); });
    expect_working(comm);
    if (comm.rank() == 0) std::exit(HasFailure() ? 1 : 0);
    std::this_thread::sleep_for(comm.rank() * 200ms);
    comm.destroy();
  });
}

TEST_F(Usage, ScratchIsBoundedAndGivenBack) {
  Communicator::create_all(1, gpu_options());
  const std::size_t before = free_bytes();
  for (const int ranks : {1, 2, 4, 8, 64}) {
    const std::vector<Communicator> comms = Communicator::create_all(ranks, gpu_options());
    EXPECT_GT(free_bytes(), before - ranks * 64 * mib);
  }
  EXPECT_GT(free_bytes(), before - 8 * mib);
}

TEST_F(Usage, AThreadWithNoContextIsLeftWithNone) {
  std::jthread([] {
    Communicator comm(1, 0, UniqueId::generate_local(), gpu_options());
    comm.barrier();
    comm.destroy();
    CUcontext context = nullptr;
    gpu::driver().current_context(&context);
    EXPECT_EQ(context, nullptr);
  });
}

TEST_F(Usage, ProcessesLeaveNoContextOnAThreadThatEndsThings) {
  on_ranks({.processes = 2}, [](Communicator& comm) {
    const auto on_fresh_thread = [](const std::function<void()>& body) {
      std::jthread([&] {
        body();
        CUcontext context = nullptr;
        gpu::driver().current_context(&context);
        EXPECT_EQ(context, nullptr);
      });
    };
    Allocation<int> memory;
    Registration registration;
    const auto ordinary = memory_of_kind(0, 8 * mib, nullptr);
    on_fresh_thread([&] {
      memory = allocate_array<int>(2 * mib, default_device());
      registration = comm.register_buffer({ordinary.get(), 8 * mib, DataType::uint8}, ordinary);
      comm.all_reduce({ordinary.get(), 2 * mib, DataType::int32}, {memory.get(), 2 * mib}, Op::sum);
      comm.synchronize();
    });
    on_fresh_thread([&] { registration.reset(); });
    on_fresh_thread([&] { comm.destroy(); });
    on_fresh_thread([&] { memory.reset(); });
  });
}

}  // namespace
}  // namespace allfold::testing
