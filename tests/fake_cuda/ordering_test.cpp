// A call must not overtake the work that it has to follow. Each test stalls that work's stream.
#include <cuda.h>

#include <thread>

#include "fake_cuda/job.hpp"

namespace allfold::fake {
namespace {

/// One rank with two streams, of which the first is stalled until `release`.
class StalledRank {
 public:
  StalledRank() {
    EXPECT_CUDA(cudaMallocHost(reinterpret_cast<void**>(&word_), sizeof *word_));
    *word_ = 0;
    EXPECT_EQ(cuStreamWaitValue32(stalled.get(), reinterpret_cast<CUdeviceptr>(word_), 1,
                                  CU_STREAM_WAIT_VALUE_EQ),
              CUDA_SUCCESS);
  }
  StalledRank(const StalledRank&) = delete;
  StalledRank& operator=(const StalledRank&) = delete;
  ~StalledRank() {
    release();
    cudaFreeHost(word_);
  }

  void release() const { std::atomic_ref{*word_}.store(1); }

  void call(const testing::OwnStream& stream, int* data = nullptr) {
    if (data == nullptr) data = values_.data();
    comm.all_reduce({data, 4}, {data + 4, 4}, Op::sum, stream.get());
  }

  /// The fake gives all work that can run its turn, so `free` would drain before later work does.
  void expect_free_stream_to_wait() const {
    const testing::OwnStream later;
    for (int i = 0; i < 8; ++i) EXPECT_CUDA(cudaMemsetAsync(values_.data(), 0, 1, later.get()));
    EXPECT_CUDA(cudaStreamSynchronize(later.get()));
    EXPECT_EQ(cudaStreamQuery(free.get()), cudaErrorNotReady);
    release();
    EXPECT_CUDA(cudaStreamSynchronize(free.get()));
  }

  const testing::OwnStream stalled, free;
  Communicator comm{1, 0, UniqueId::generate_local(), options_on(0)};

 private:
  const testing::OnDevice<int> values_{std::vector<int>(8), free.get()};
  std::uint32_t* word_ = nullptr;
};

void with_stalled_rank(const std::function<void(StalledRank&)>& body) {
  in_processes(Machine::of(1, {}), 1, [&](int) {
    EXPECT_CUDA(cudaSetDevice(0));
    StalledRank rank;
    body(rank);
  });
}

TEST(ACall, FollowsAnEarlierOneOnAnotherStream) {
  with_stalled_rank([](StalledRank& rank) {
    rank.call(rank.stalled);
    rank.call(rank.free);
    rank.expect_free_stream_to_wait();
  });
}

TEST(AGroup, FollowsTheWorkOnAllOfItsStreams) {
  with_stalled_rank([](StalledRank& rank) {
    group([&] {
      rank.call(rank.free);
      rank.call(rank.stalled);
    });
    rank.expect_free_stream_to_wait();
  });
}

TEST(AReplay, FollowsAnEarlierCallOnAnotherStream) {
  with_stalled_rank([](StalledRank& rank) {
    const testing::Graph graph(rank.free.get(), [&] { rank.call(rank.free); });
    rank.call(rank.stalled);
    graph.launch();
    rank.expect_free_stream_to_wait();
  });
}

TEST(ExportableMemory, IsFreedOnlyAfterTheCallsThatUseIt) {
  with_stalled_rank([](StalledRank& rank) {
    void* memory = allocate_exportable(32, Device::cuda(0));
    rank.call(rank.stalled, static_cast<int*>(memory));
    const std::jthread releaser([&] {
      test::wait_until([] { return calls_of("cudaFree") + calls_of("cuMemUnmap") > 0; });
      rank.release();
    });
    deallocate(memory);
    EXPECT_EQ(cudaStreamQuery(rank.stalled.get()), cudaSuccess);
  });
}

}  // namespace
}  // namespace allfold::fake
