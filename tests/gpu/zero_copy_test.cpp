// Buffers that other processes use in place. Time-sliced processes have no zero-copy, so
// without MPS these check only the results.
#include <unistd.h>

#include <chrono>
#include <thread>

#include "gpu/ranks.hpp"

namespace allfold::testing {
namespace {

using namespace std::chrono_literals;
using ZeroCopy = GpuTest;

constexpr std::size_t length = 2 * mib;

/// From `cudaMalloc`, so that Allfold knows nothing of it.
class Ordinary {
 public:
  explicit Ordinary(std::size_t bytes = length * sizeof(int)) {
    void* address = nullptr;
    EXPECT_CUDA(cudaMalloc(&address, bytes));
    memory_ = {address, cudaFree};
  }
  [[nodiscard]] int* data() const { return static_cast<int*>(memory_.get()); }
  [[nodiscard]] Registration register_with(Communicator& comm) const {
    return comm.register_buffer({data(), length}, memory_);
  }
  [[nodiscard]] std::weak_ptr<void> watch() const { return memory_; }

 private:
  std::shared_ptr<void> memory_;
};

/// `run` sums `length` elements at `data` in place.
void expect_sum(Communicator& comm, int* data, cudaStream_t stream, bool in_place_on_peers,
                const std::function<void()>& run) {
  static thread_local int round = 0;
  std::vector<int> values(length, ++round + comm.rank());
  copy(data, values.data(), length * sizeof(int), stream);
  run();
  copy(values.data(), data, length * sizeof(int), stream);
  comm.synchronize();
  const int ranks = comm.size();
  EXPECT_TRUE(values == std::vector<int>(length, ranks * round + ranks * (ranks - 1) / 2));
  EXPECT_EQ(comm.last_choice().protocol,
            in_place_on_peers && gpu_info(0).under_mps ? Protocol::direct : Protocol::simple)
      << "round " << round;
}

void expect_sum(Communicator& comm, int* data, cudaStream_t stream, bool in_place_on_peers) {
  expect_sum(comm, data, stream, in_place_on_peers, [&] {
    comm.all_reduce({data, length}, Op::sum, stream);
  });
}

/// It makes no call of the library. A hang ends at the process's deadline.
void wait_until(const std::function<bool()>& condition) {
  while (!condition()) std::this_thread::sleep_for(5ms);
}

TEST_F(ZeroCopy, ProcessesExportOnlyWhatTheyCanKeepFromBeingFreed) {
  on_ranks({.processes = 3}, [](Communicator& comm) {
    const OwnStream stream;
    const Ordinary ordinary;
    expect_sum(comm, ordinary.data(), stream.get(), false);
    Registration registration = comm.register_buffer({ordinary.data(), length});
    expect_sum(comm, ordinary.data(), stream.get(), false);
    registration = ordinary.register_with(comm);
    expect_sum(comm, ordinary.data(), stream.get(), true);
    if (comm.rank() == 1) registration.reset();
    expect_sum(comm, ordinary.data(), stream.get(), false);
    const auto allocated = allocate_array<int>(length, Device::cuda(0));
    const Ordinary unregistered;
    for (int* const data : {allocated.get(), unregistered.data()}) {
      // The others have made their last call by the time that this one captures.
      if (comm.rank() == 2) std::this_thread::sleep_for(200ms);
      const Graph graph(stream.get(), [&] {
        EXPECT_CUDA(cudaMemsetAsync(ordinary.data(), 0, 4, stream.get()));
        comm.all_reduce({data, length}, Op::sum, stream.get());
      });
      for (int replay = 0; replay < 2; ++replay)
        expect_sum(comm, data, stream.get(), data == allocated.get(), [&] { graph.launch(); });
    }
    expect_sum(comm, allocated.get(), stream.get(), true);
  });
}

TEST_F(ZeroCopy, ProcessesNeverUseAStaleMapping) {
  on_ranks({.processes = 2}, [](Communicator& comm) {
    const OwnStream stream;
    for (int round = 0; round < 6; ++round) {
      const Ordinary buffer;
      expect_sum(comm, buffer.data(), stream.get(), false);
      const Registration registration = buffer.register_with(comm);
      expect_sum(comm, buffer.data(), stream.get(), true);
    }
  });
}

TEST_F(ZeroCopy, ProcessesMayDropARegistrationBeforeALatePeerComes) {
  on_ranks({.processes = 2}, [](Communicator& comm) {
    const OwnStream stream;
    const Ordinary buffer;
    Registration registration = buffer.register_with(comm);
    expect_sum(comm, buffer.data(), stream.get(), true, [&] {
      if (comm.rank() == 1) std::this_thread::sleep_for(300ms);
      comm.all_reduce({buffer.data(), length}, Op::sum, stream.get());
      registration.reset();
    });
  });
}

TEST_F(ZeroCopy, ProcessesGetBackTheMemoryThatTheyFree) {
  on_ranks({.processes = 2}, [](Communicator& comm) {
    const OwnStream stream;
    expect_working(comm);
    const std::size_t before = free_bytes();
    // The wait for peers is short, so the ranks meet before they free.
    const auto meet = [&] {
      comm.barrier(stream.get());
      comm.synchronize();
    };
    for (const bool registered : {true, false, true}) {
      meet();
      {
        const Ordinary ordinary(registered ? 2048 * mib : mib);
        const auto allocated = allocate_array<int>(registered ? 1 : 512 * mib, Device::cuda(0));
        int* const data = registered ? ordinary.data() : allocated.get();
        const Registration registration = registered ? ordinary.register_with(comm) : nullptr;
        expect_sum(comm, data, stream.get(), true);
        meet();
      }
      meet();
      wait_until([&] { return free_bytes() >= before - 512 * mib; });
    }
  });
}

TEST_F(ZeroCopy, ProcessesShareExportableMemoryAndGetItBack) {
  on_ranks({.processes = 3}, [](Communicator& comm) {
    const OwnStream stream;
    expect_working(comm);
    const std::size_t before = free_bytes();
    for (int round = 0; round < 3; ++round) {
      Allocation<int> memory(static_cast<int*>(allocate_exportable(1024 * mib, Device::cuda(0))));
      int* const data = memory.get() + 3 * mib * comm.rank();
      // The others' kernels are waiting by the time that they have to map this one's memory.
      if (comm.rank() == round) std::this_thread::sleep_for(100ms);
      expect_sum(comm, data, stream.get(), true);
      const Graph graph(stream.get(), [&] {
        comm.all_reduce({data, length}, Op::sum, stream.get());
      });
      expect_sum(comm, data, stream.get(), true, [&] { graph.launch(); });
      memory.reset();
      wait_until([&] { return free_bytes() >= before - 512 * mib; });
      comm.barrier(stream.get());
      comm.synchronize();
    }
  });
}

/// Rank 1 cannot unmap while its kernel waits for rank 0, which gives up the memory meanwhile.
TEST_F(ZeroCopy, ProcessesFreeNothingThatAPeerHasMapped) {
  on_ranks({.processes = 2}, [](Communicator& parent) {
    Communicator host = on_host(parent);
    const OwnStream stream;
    for (const bool destroys : {false, true}) {
      Communicator comm = parent.split(0, 0);
      std::optional<Ordinary> buffer(std::in_place);
      const std::weak_ptr<void> owner = buffer->watch();
      Registration registration = buffer->register_with(comm);
      expect_sum(comm, buffer->data(), stream.get(), true);
      if (comm.rank() == 1) parent.barrier(stream.get());
      host.barrier();
      if (comm.rank() == 0) {
        if (destroys) comm.destroy();
        registration.reset();
        buffer.reset();
        EXPECT_EQ(owner.expired(), !gpu_info(0).under_mps);
        parent.barrier(stream.get());
        wait_until([&] { return owner.expired(); });
      }
      host.barrier();
    }
  });
}

TEST_F(ZeroCopy, ProcessesGetBackWhatTheyFreedWhileAPeerWasBusy) {
  on_ranks({.processes = 2}, [](Communicator& comm) {
    Communicator host = on_host(comm);
    const OwnStream stream;
    auto allocated = allocate_array<int>(1024 * mib, Device::cuda(0));
    const Graph graph(stream.get(), [&] { comm.barrier(stream.get()); });
    expect_sum(comm, allocated.get(), stream.get(), true);
    if (comm.rank() == 1) graph.launch();
    host.barrier();
    if (comm.rank() == 0) {
      const std::size_t before = free_bytes();
      allocated.reset();
      graph.launch();
      wait_until([&] { return free_bytes() > before + 3072 * mib; });
    }
    host.barrier();
    comm.synchronize();
  });
}

TEST_F(ZeroCopy, ProcessesGetBackWhatTheyExportedToAPeerThatHasExited) {
  on_ranks({.processes = 2}, [](Communicator& comm) {
    const OwnStream stream;
    std::optional<Ordinary> buffer(std::in_place);
    const std::weak_ptr<void> owner = buffer->watch();
    Registration registration = buffer->register_with(comm);
    expect_sum(comm, buffer->data(), stream.get(), true);
    if (comm.rank() == 1) _exit(HasFailure() ? 1 : 0);
    expect_failure(comm, ErrorKind::peer_lost, {1}, "rank 1", [&] { comm.barrier(stream.get()); });
    registration.reset();
    buffer.reset();
    wait_until([&] { return owner.expired(); });
  });
}

TEST_F(ZeroCopy, ProcessesKeepAnExportForAsLongAsItsGraph) {
  on_ranks({.processes = 2}, [](Communicator& comm) {
    const OwnStream stream;
    std::weak_ptr<void> owner;
    {
      const Ordinary buffer(2048 * mib);
      owner = buffer.watch();
      Registration registration = buffer.register_with(comm);
      const Graph graph(stream.get(), [&] {
        comm.all_reduce({buffer.data(), length}, Op::sum, stream.get());
      });
      registration.reset();
      for (int replay = 0; replay < 3; ++replay) {
        deallocate(allocate(mib, Device::cuda(0)));
        expect_sum(comm, buffer.data(), stream.get(), true, [&] { graph.launch(); });
      }
    }
    wait_until([&] { return owner.expired(); });
  });
}

TEST_F(ZeroCopy, ProcessesLeaveAloneTheBuffersOfACallThatFailed) {
  on_ranks({.processes = 2}, [](Communicator& parent) {
    const OwnStream stream;
    const OnDevice values(std::vector<int>(length, 1), stream.get());
    Communicator comm = parent.split(0, 0);
    const Graph graph(stream.get(), [&] { comm.all_reduce(values, Op::sum, stream.get()); });
    parent.barrier(stream.get());
    parent.synchronize();
    if (comm.rank() == 0) {
      graph.launch();
      std::this_thread::sleep_for(100ms);
      comm.abort();
    }
    parent.barrier(stream.get());
    if (comm.rank() == 1) graph.launch();
    parent.barrier(stream.get());
    EXPECT_TRUE(values.read() == std::vector<int>(length, -1) || comm.rank() == 1);
  });
}

}  // namespace
}  // namespace allfold::testing
