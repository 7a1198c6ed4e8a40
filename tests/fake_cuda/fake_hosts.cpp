// The ranks of gpu/hosts.hpp on the fake. The proxy and UCX are the real ones.
#include "fake_cuda/fake.hpp"
#include "gpu/hosts.hpp"

namespace allfold::testing {

bool GpusAcrossHosts::has_gpu() { return true; }

void GpusAcrossHosts::enter_process(const Cluster& cluster, int process,
                                    const std::function<void()>& run) {
  const bool has_own = GetParam() == GpuSharing::own_gpus;
  fake::Machine machine = fake::Machine::of(has_own ? cluster.processes() : 1, fake::nvlink);
  machine.one_gpu_per_process = has_own;
  machine.under_mps = GetParam() == GpuSharing::one_gpu_under_mps;
  machine.multiprocessors =
      cluster.multiprocessors * (machine.under_mps ? cluster.ranks() : cluster.threads);
  fake::install(machine, process);
  run();
  fake::check_for_leaks();
}

INSTANTIATE_TEST_SUITE_P(, GpusAcrossHosts,
                         ::testing::Values(GpuSharing::own_gpus, GpuSharing::one_gpu,
                                           GpuSharing::one_gpu_under_mps),
                         ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, ObservedCalls,
                         ::testing::Values(GpuSharing::own_gpus, GpuSharing::one_gpu),
                         ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, PartsCalls, ::testing::Values(GpuSharing::own_gpus, GpuSharing::one_gpu),
                         ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, FusedCalls,
                         ::testing::Values(GpuSharing::own_gpus, GpuSharing::one_gpu,
                                           GpuSharing::one_gpu_under_mps),
                         ::testing::PrintToStringParamName());

}  // namespace allfold::testing
