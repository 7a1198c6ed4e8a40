#include <gtest/gtest.h>

#include <cmath>
#include <thread>

#include "health/monitor.hpp"
#include "support/ranks.hpp"

namespace allfold::test {
namespace {

TEST(Timeout, ThatPassesDuringAnInspectionStillNamesEveryLateRank) {
  constexpr std::chrono::milliseconds timeout{50};
  health::Monitor monitor(3, 0, 1, Device::cpu(), timeout);
  const health::Wait wait{.since = Clock::now(),
                          .awaits =
                              [&](int rank) {
                                std::this_thread::sleep_for(timeout);
                                return rank == 1;
                              },
                          .is_late = [](int rank) { return rank != 0; }};
  while (!monitor.failed()) monitor.inspect(wait);
  EXPECT_EQ(monitor.failure()->ranks(), (std::vector{1, 2}));
}

TEST(Timeout, ThatIsChangedDuringAWaitWarnsOnlyOnceItIsInfinite) {
  const ScopedVariable delay("ALLFOLD_WARN_AFTER", "1e-9");
  health::Monitor monitor(2, 0, 1, Device::cpu(), Seconds{1e9});
  const health::Wait wait{.since = Clock::now(), .awaits = [](int rank) { return rank == 1; }};
  const auto printed_with = [&](double timeout) {
    testing::internal::CaptureStderr();
    monitor.set_timeout(Seconds{timeout});
    monitor.inspect(wait);
    return testing::internal::GetCapturedStderr();
  };
  EXPECT_EQ(printed_with(1e9), "");
  EXPECT_EQ(printed_with(1e300), "");
  EXPECT_NE(printed_with(INFINITY).find("rank 0 has waited 1e-09 s for rank 1"), std::string::npos);
  EXPECT_EQ(printed_with(INFINITY), "");
  EXPECT_FALSE(monitor.failed());
  printed_with(1e-9);
  EXPECT_TRUE(monitor.failed());
}

}  // namespace
}  // namespace allfold::test
