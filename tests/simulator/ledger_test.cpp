#include "gpu/memory/ledger.hpp"

#include <gtest/gtest.h>

#include <thread>
#include <vector>

namespace allfold::gpu {
namespace {

class LedgerOfThree : public ::testing::Test {
 protected:
  static Ledger::Ticket ticket(int mark) { return {static_cast<std::byte>(mark)}; }
  static std::uintptr_t map(const Ledger::Ticket& ticket) {
    return 1000 + static_cast<std::uintptr_t>(ticket[0]);
  }
  static std::vector<std::uintptr_t> give_back(Ledger& ledger, bool all = false) {
    std::vector<std::uintptr_t> unmapped;
    ledger.give_back(
        [&](const auto&, std::uintptr_t address) {
          unmapped.push_back(address);
          return true;
        },
        all);
    return unmapped;
  }

  std::vector<std::byte> memory{Ledger::bytes_for(3)};
  Ledger owner{memory.data(), 0, 3};
  Ledger first{memory.data(), 1, 3};
  Ledger second{memory.data(), 2, 3};
};

TEST_F(LedgerOfThree, EachPeerMapsALoanOnce) {
  const int loan = owner.post(ticket(7)).value_or(-1);
  first.borrow(map);
  EXPECT_FALSE(owner.is_answered(loan));
  second.borrow([](const auto&) { return Ledger::refusal; });
  EXPECT_TRUE(owner.is_answered(loan));
  for (Ledger* ledger : {&owner, &first, &second}) ledger->borrow([](const auto&) { return 5; });
  EXPECT_EQ(owner.answer(loan, 0), 0U);
  EXPECT_EQ(owner.answer(loan, 1), 1007U);
  EXPECT_EQ(owner.answer(loan, 2), Ledger::refusal);
  EXPECT_TRUE(give_back(first).empty());
}

TEST_F(LedgerOfThree, ANumberIsReusedOnlyOnceEveryPeerHasUnmapped) {
  ASSERT_EQ(owner.post(ticket(1)), 0);
  first.borrow(map);
  second.borrow([](const auto&) { return Ledger::refusal; });
  owner.end(0);
  EXPECT_TRUE(give_back(second).empty());
  EXPECT_FALSE(first.give_back([](const auto&, std::uintptr_t) { return false; }));
  EXPECT_FALSE(owner.is_returned(0));
  EXPECT_EQ(owner.post(ticket(2)), 1);
  EXPECT_EQ(give_back(first), std::vector<std::uintptr_t>{1001});
  EXPECT_EQ(owner.post(ticket(3)), 0);
  first.borrow(map);
  EXPECT_EQ(owner.answer(0, 1), 1003U);
}

TEST_F(LedgerOfThree, APeerThatLeavesWithdrawsItsAddresses) {
  ASSERT_EQ(owner.post(ticket(1)), 0);
  first.borrow(map);
  EXPECT_EQ(give_back(first, true).size(), 1U);
  EXPECT_EQ(owner.answer(0, 1), Ledger::refusal);
}

TEST_F(LedgerOfThree, OnlyAPeerThatHasGoneIsWrittenOff) {
  first.attend();
  std::jthread([&] { second.attend(); }).join();
  ASSERT_EQ(owner.post(ticket(1)), 0);
  first.borrow(map);
  owner.write_off_absent();
  EXPECT_EQ(owner.answer(0, 2), Ledger::refusal);
  owner.end(0);
  owner.write_off_absent();
  EXPECT_FALSE(owner.is_returned(0));
  first.leave();
  owner.write_off_absent();
  EXPECT_TRUE(owner.is_returned(0));
}

TEST_F(LedgerOfThree, AFullTableTakesNoMore) {
  for (int loan = 0; loan < Ledger::most_loans; ++loan) ASSERT_EQ(owner.post({}), loan);
  EXPECT_FALSE(owner.post({}));
  EXPECT_EQ(first.post({}), 0);
}

TEST_F(LedgerOfThree, ALoanWakesASleepingPeer) {
  std::jthread peer([&, heard = first.rings()] {
    while (first.rings() == heard) first.sleep(heard);
    first.borrow(map);
  });
  ASSERT_EQ(owner.post(ticket(4)), 0);
  peer.join();
  EXPECT_EQ(owner.answer(0, 1), 1004U);
}

}  // namespace
}  // namespace allfold::gpu
