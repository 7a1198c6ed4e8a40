// `run_job` checks each rank's sums, whom it blames for a death, and its shrink.
#include <gtest/gtest.h>

#include "scale/job.hpp"

namespace allfold::scale {
namespace {

TEST(LargeJobs, Of512RanksOnOneHostNeedOnlyAFewDescriptors) {
  for (const StepCost& step : run_job({.ranks = 512, .descriptor_limit = 256}))
    EXPECT_LE(step.descriptors, 5) << step.name;
}

TEST(LargeJobs, On64HostsWorkUnderTheUsualLimitOfDescriptors) {
  EXPECT_NO_THROW(run_job({.ranks = 64, .hosts = 64, .descriptor_limit = 1024}));
}

TEST(LargeJobs, Of128RanksOn8HostsSplitAndShrink) {
  EXPECT_NO_THROW(run_job({.ranks = 128, .hosts = 8, .descriptor_limit = 1024}));
}

TEST(LargeJobs, Of48RanksOn2HostsWorkUnderTheUsualLimitOfDescriptors) {
  EXPECT_NO_THROW(run_job({.ranks = 48, .hosts = 2, .descriptor_limit = 1024}));
}

}  // namespace
}  // namespace allfold::scale
