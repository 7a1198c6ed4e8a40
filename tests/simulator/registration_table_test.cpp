#include "gpu/memory/registration_table.hpp"

#include <gtest/gtest.h>

#include <thread>
#include <vector>

namespace allfold::gpu {
namespace {

class RegistrationTableOfThree : public ::testing::Test {
 protected:
  static RegistrationTable::OpaqueHandle handle(int mark) { return {static_cast<std::byte>(mark)}; }
  static std::uintptr_t map(const RegistrationTable::OpaqueHandle& handle) {
    return 1000 + static_cast<std::uintptr_t>(handle[0]);
  }
  static std::vector<std::uintptr_t> unmap_ended(RegistrationTable& table, bool all = false) {
    std::vector<std::uintptr_t> unmapped;
    table.unmap_ended(
        [&](const auto&, std::uintptr_t address) {
          unmapped.push_back(address);
          return true;
        },
        all);
    return unmapped;
  }

  std::vector<std::byte> memory{RegistrationTable::bytes_for(3)};
  RegistrationTable owner{memory.data(), 0, 3};
  RegistrationTable first{memory.data(), 1, 3};
  RegistrationTable second{memory.data(), 2, 3};
};

TEST_F(RegistrationTableOfThree, EachPeerImportsAnEntryOnce) {
  const int index = owner.post(handle(7)).value_or(-1);
  first.import_new(map);
  EXPECT_FALSE(owner.is_answered(index));
  second.import_new([](const auto&) { return RegistrationTable::refusal; });
  EXPECT_TRUE(owner.is_answered(index));
  for (RegistrationTable* table : {&owner, &first, &second})
    table->import_new([](const auto&) { return 5; });
  EXPECT_EQ(owner.answer(index, 0), 0U);
  EXPECT_EQ(owner.answer(index, 1), 1007U);
  EXPECT_EQ(owner.answer(index, 2), RegistrationTable::refusal);
  EXPECT_TRUE(unmap_ended(first).empty());
}

TEST_F(RegistrationTableOfThree, ANumberIsReusedOnlyOnceEveryPeerHasUnmapped) {
  ASSERT_EQ(owner.post(handle(1)), 0);
  first.import_new(map);
  second.import_new([](const auto&) { return RegistrationTable::refusal; });
  owner.end(0);
  EXPECT_TRUE(unmap_ended(second).empty());
  EXPECT_FALSE(first.unmap_ended([](const auto&, std::uintptr_t) { return false; }));
  EXPECT_FALSE(owner.is_returned(0));
  EXPECT_EQ(owner.post(handle(2)), 1);
  EXPECT_EQ(unmap_ended(first), std::vector<std::uintptr_t>{1001});
  EXPECT_EQ(owner.post(handle(3)), 0);
  first.import_new(map);
  EXPECT_EQ(owner.answer(0, 1), 1003U);
}

TEST_F(RegistrationTableOfThree, APeerThatLeavesWithdrawsItsAddresses) {
  ASSERT_EQ(owner.post(handle(1)), 0);
  first.import_new(map);
  EXPECT_EQ(unmap_ended(first, true).size(), 1U);
  EXPECT_EQ(owner.answer(0, 1), RegistrationTable::refusal);
}

TEST_F(RegistrationTableOfThree, OnlyADeadPeerIsAnsweredFor) {
  first.mark_alive();
  std::jthread([&] { second.mark_alive(); }).join();
  ASSERT_EQ(owner.post(handle(1)), 0);
  first.import_new(map);
  owner.answer_for_dead_peers();
  EXPECT_EQ(owner.answer(0, 2), RegistrationTable::refusal);
  owner.end(0);
  owner.answer_for_dead_peers();
  EXPECT_FALSE(owner.is_returned(0));
  first.mark_gone();
  owner.answer_for_dead_peers();
  EXPECT_TRUE(owner.is_returned(0));
}

TEST_F(RegistrationTableOfThree, AFullTableTakesNoMore) {
  for (int index = 0; index < RegistrationTable::most_exports; ++index)
    ASSERT_EQ(owner.post({}), index);
  EXPECT_FALSE(owner.post({}));
  EXPECT_EQ(first.post({}), 0);
}

TEST_F(RegistrationTableOfThree, ANewEntryWakesASleepingPeer) {
  std::jthread peer([&, seen = first.notifications()] {
    while (first.notifications() == seen) first.sleep(seen);
    first.import_new(map);
  });
  ASSERT_EQ(owner.post(handle(4)), 0);
  peer.join();
  EXPECT_EQ(owner.answer(0, 1), 1004U);
}

}  // namespace
}  // namespace allfold::gpu
