#include <gtest/gtest.h>

#include <thread>

#include "control/session.hpp"

namespace allfold::test {
namespace {

TEST(Timeout, ThatPassesDuringAnInspectionStillNamesEveryLateRank) {
  constexpr std::chrono::milliseconds timeout{50};
  control::Session session(3, 0, 1, Device::cpu(), timeout);
  const control::Wait wait{.since = Clock::now(),
                           .awaits =
                               [&](int rank) {
                                 std::this_thread::sleep_for(timeout);
                                 return rank == 1;
                               },
                           .is_late = [](int rank) { return rank != 0; }};
  while (!session.failed()) session.inspect(wait);
  EXPECT_EQ(session.failure()->ranks(), (std::vector{1, 2}));
}

}  // namespace
}  // namespace allfold::test
