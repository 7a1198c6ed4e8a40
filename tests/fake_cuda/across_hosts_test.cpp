// Ranks on the GPUs of several hosts. The proxy and UCX are the real ones, over loopback.
#include "fake_cuda/job.hpp"

namespace allfold::fake {
namespace {

/// `layout` has a letter for each rank, which names its host.
void on_hosts(const Machine& machine, const std::string& layout,
              const std::function<void(LocalRanks&)>& body) {
  const auto id = test::shared<UniqueId>();
  const auto has_id = test::shared<std::atomic<bool>>();
  const int size = static_cast<int>(layout.size());
  in_processes(machine, size, [&](int rank) {
    const test::ScopedVariable interface("ALLFOLD_INTERFACE", "lo");
    const test::ScopedVariable host("ALLFOLD_HOST_ID", layout.substr(rank, 1));
    if (rank == 0) {
      *id = UniqueId::generate();
      *has_id = true;
    }
    test::wait_until([&] { return has_id->load(); });
    LocalRanks ranks;
    ranks.emplace_back(Communicator(size, rank, *id, options_on(rank % machine.gpus.size())));
    body(ranks);
  });
}

void run_random_calls(LocalRanks& ranks) {
  LocalRank& own = ranks[0];
  testing::Random random(own.comm.size());
  for (int call = 0; call < 60; ++call) {
    const testing::Recipe recipe =
        testing::random_recipe(own.comm.size(), call % 6 == 0 ? 3 << 20 : 100'000, random);
    SCOPED_TRACE(describe(recipe));
    const testing::Part part = testing::make_scenario(recipe, random)[own.comm.rank()];
    const testing::OnDevice memory(part.memory, own.stream(), own.gpu());
    testing::make_call(own.comm, part, memory.data(), own.stream());
    own.comm.synchronize();
    ASSERT_TRUE(memory.read() == part.expected);
  }
}

TEST(GpusAcrossHosts, RandomCalls) {
  for (const std::string layout : {"ab", "aabb", "aaab", "abab"}) {
    SCOPED_TRACE(layout);
    on_hosts(Machine::of(layout.size(), nvlink), layout, run_random_calls);
  }
}

TEST(GpusAcrossHosts, TimeSliced) { on_hosts(Machine::of(1, nvlink), "aab", run_random_calls); }

}  // namespace
}  // namespace allfold::fake
