// The ranks of hosts.hpp on a real GPU, where a forked process cannot use CUDA.
#include "gpu/hosts.hpp"

namespace allfold::testing {

bool GpusAcrossHosts::has_gpu() { return gpu_count() != 0; }

void GpusAcrossHosts::enter_process(const Cluster& /*cluster*/, int /*process*/,
                                    const std::function<void()>& /*run*/) {
  exec_current_test();
}

INSTANTIATE_TEST_SUITE_P(, GpusAcrossHosts, ::testing::Values(GpuSharing::one_gpu),
                         ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, ObservedCalls, ::testing::Values(GpuSharing::one_gpu),
                         ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, PartsCalls, ::testing::Values(GpuSharing::one_gpu),
                         ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, FusedCalls, ::testing::Values(GpuSharing::one_gpu),
                         ::testing::PrintToStringParamName());

}  // namespace allfold::testing
