// The GPU's reducer, through which ranks on several hosts copy and reduce.
#include "fake_cuda/job.hpp"

namespace allfold::fake {
namespace {

/// Ranks 0 and 1 share a host, and rank 2 has another. They talk over loopback.
void on_two_hosts(const std::function<void(LocalRanks&)>& body) {
  const auto id = test::shared<UniqueId>();
  const auto has_id = test::shared<std::atomic<bool>>();
  in_processes(Machine::of(3, nvlink), 3, [&](int rank) {
    const test::ScopedVariable interface("ALLFOLD_INTERFACE", "lo");
    const test::ScopedVariable host("ALLFOLD_HOST_ID", rank < 2 ? "a" : "b");
    if (rank == 0) {
      *id = UniqueId::generate();
      *has_id = true;
    }
    test::wait_until([&] { return has_id->load(); });
    LocalRanks ranks;
    ranks.emplace_back(Communicator(3, rank, *id, options_on(rank)));
    ASSERT_NE(ranks[0].comm.host_of(0), ranks[0].comm.host_of(2));
    body(ranks);
  });
}

TEST(GpusAcrossHosts, SumInOneChunkAndInSeveral) {
  on_two_hosts([](LocalRanks& ranks) {
    EXPECT_EQ(Sums(ranks, 100).run().algorithm, Algorithm::one_shot);
    EXPECT_EQ(Sums(ranks, 700'000).run().algorithm, Algorithm::two_shot);
  });
}

TEST(GpusAcrossHosts, ReadAScalarFromTheGpu) {
  on_two_hosts([](LocalRanks& ranks) {
    LocalRank& own = ranks[0];
    const float weight = own.comm.rank() + 1;
    const testing::OnDevice scalar(std::vector{weight}, own.stream(), own.gpu());
    const testing::OnDevice values(std::vector{1.0F, weight}, own.stream(), own.gpu());
    own.comm.all_reduce({values.data(), 2}, ReduceOp::premul_sum_at(scalar.data()), own.stream());
    EXPECT_EQ(values.read(), (std::vector{6.0F, 14.0F}));
  });
}

}  // namespace
}  // namespace allfold::fake
