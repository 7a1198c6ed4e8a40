// Groups, sends and receives, and non-blocking calls.
#include <future>
#include <memory>
#include <numeric>
#include <random>

#include "support/exercises.hpp"
#include "support/ramp.hpp"
#include "support/ranks.hpp"

namespace allfold::test {
namespace {

using Ints = std::vector<int>;
/// More than a channel holds.
constexpr std::size_t large = 300'000;

TEST(Groups, MatchManySendsAndReceivesInOrder) {
  for (const Placement placement : {Placement::threads, Placement::processes}) {
    on_ranks(placement, 3, [](Communicator& comm) {
      constexpr std::array<std::size_t, 5> counts{1, large, 0, 9, 9000};
      const auto message = [&](int from, int to, std::size_t i) {
        return Ints(counts[i], 100 * from + 10 * to + i);
      };
      std::vector<Ints> sent;
      std::vector<Ints> received;
      group([&] {
        for (int peer = 0; peer < 3; ++peer) {
          for (const std::size_t count : counts) comm.recv(received.emplace_back(count, -1), peer);
          for (std::size_t i = 0; i < counts.size(); ++i)
            comm.send(sent.emplace_back(message(comm.rank(), peer, i)), peer);
        }
      });
      for (std::size_t i = 0; i < received.size(); ++i) {
        EXPECT_EQ(received[i], message(i / counts.size(), comm.rank(), i % counts.size()));
      }
    });
  }
}

// Two ranks trade the blocks that their messages lie in, so each direction affects the other.
TEST(Messages, StayIntactUnderSeededTrafficInBothDirections) {
  Options staged = cpu();
  staged.protocol = Protocol::simple;
  const auto traffic = [](Communicator& comm) {
    constexpr std::array<std::size_t, 8> counts{0, 8, 9, 100, 8192, 8193, 30'000, 90'000};
    const int peer = 1 - comm.rank();
    std::mt19937 random(1);
    for (int round = 0; round < 400; ++round) {
      std::vector<std::unique_ptr<std::uint32_t[]>> buffers;
      std::vector<std::pair<std::span<std::uint32_t>, Ramp>> expected;
      // For stretches of rounds only one of the two sends.
      const int quiet = round / 20 % 3;
      group([&] {
        for (auto left = random() % 12; left > 0; --left) {
          const int sender = quiet == 2 ? static_cast<int>(random() % 2) : 1 - quiet;
          const std::size_t count = counts[random() % counts.size()];
          const Ramp content{static_cast<std::uint32_t>(random() / 4), 1};
          buffers.push_back(std::make_unique_for_overwrite<std::uint32_t[]>(count));
          const std::span message(buffers.back().get(), count);
          if (sender == peer) {
            Ramp{~0U}.write(message);
            comm.recv(message, peer);
            expected.emplace_back(message, content);
          } else {
            content.write(message);
            comm.send(message, peer);
          }
        }
      });
      for (const auto& [message, content] : expected)
        ASSERT_EQ(content.matching(message), message.size()) << "round " << round;
    }
  };
  on_threads(2, traffic, staged);
  on_processes(2, traffic, staged);
}

TEST(Messages, ShowUntilTheyAreReceived) {
  auto comms = Communicator::create_all(2, cpu());
  Ints data{7};
  for (int round = 0; round < 20; ++round) {
    EXPECT_FALSE(comms[1].has_message(0));
    comms[0].send(data, 1);
    EXPECT_TRUE(comms[1].has_message(0));
    EXPECT_FALSE(comms[0].has_message(1));
    comms[1].recv(data, 0);
  }
  expect_error<InvalidArgumentError>([&] { return comms[0].has_message(2); }, {"peer is 2"});
  comms[0].abort();
  expect_error<AbortedError>([&] { return comms[1].has_message(0); });
}

TEST(Timeouts, ChangeForPendingCalls) {
  auto comms = Communicator::create_all(2, cpu());
  const Request request = async([&] { comms[0].barrier(); });
  expect_error<InvalidArgumentError>([&] { comms[0].set_timeout(Seconds{0}); }, {"positive"});
  comms[0].set_timeout(Seconds{0.05});
  EXPECT_EQ(comms[0].options().timeout, Seconds{0.05});
  expect_error<TimeoutError>([&] { request.wait(); }, {"rank 1", "0.05 s"});
}

TEST(Groups, LetOneThreadDriveEveryRank) {
  auto comms = Communicator::create_all(4, cpu());
  for (const std::size_t count : {std::size_t{3}, large}) {
    std::vector<Ints> data(4, Ints(count, 2));
    group([&] {
      for (Communicator& comm : comms) {
        comm.all_reduce(data[comm.rank()], Op::sum);
        comm.all_reduce(data[comm.rank()], Op::prod);
      }
    });
    EXPECT_EQ(data, std::vector(4, Ints(count, 4096)));
  }
}

TEST(Groups, SpanCommunicatorsInAnyOrder) {
  on_processes(2, [](Communicator& first) {
    Communicator second = first.split(0, 0);
    Ints a(large, 1);
    Ints b(large, 10);
    group([&] {
      if (first.rank() == 0) first.all_reduce(a, Op::sum);
      second.all_reduce(b, Op::sum);
      if (first.rank() == 1) first.all_reduce(a, Op::sum);
    });
    EXPECT_EQ(a, Ints(large, 2));
    EXPECT_EQ(b, Ints(large, 20));
  });
}

TEST(Groups, RunOnlyAtTheOutermostEndAndForgetWhatThrew) {
  Communicator comm(1, 0, UniqueId::generate_local(), cpu());
  const Ints one{1};
  Ints kept{0};
  Ints dropped{0};
  group([&] {
    group([&] { comm.all_gather(one, kept); });
    EXPECT_EQ(group_depth(), 1);
    EXPECT_EQ(kept, Ints{0});
    expect_error<InvalidArgumentError>([&] {
      group([&] {
        comm.all_gather(one, dropped);
        comm.send(one, 7);
      });
    });
  });
  EXPECT_EQ(kept, one);
  EXPECT_EQ(dropped, Ints{0});
  expect_error<UsageError>(group_end, {"no group open"});
}

TEST(Groups, SetUpAndSplitSeveralRanksFromOneThread) {
  const UniqueId id = UniqueId::generate_local();
  std::vector<Communicator> comms;
  group([&] {
    for (int rank = 0; rank < 4; ++rank) comms.emplace_back(4, rank, id, cpu());
    expect_error<UsageError>([&] { comms[0].barrier(); }, {"until its group ends"});
  });
  std::vector<Communicator> halves;
  group([&] {
    for (Communicator& comm : comms) halves.push_back(comm.split(comm.rank() / 2, 0));
  });
  in_parallel(4, [&](int rank) {
    EXPECT_EQ(halves[rank].rank(), rank % 2);
    exercise_all_reduce(halves[rank], {10});
  });
}

TEST(Sends, OfModestSizeNeedNoGroup) {
  on_processes(2, [](Communicator& comm) {
    Ints got(100);
    for (int i = 0; i < 50; ++i) {
      comm.send(Ints(100, i + comm.rank()), 1 - comm.rank());
      comm.recv(got, 1 - comm.rank());
      EXPECT_EQ(got, Ints(100, i + 1 - comm.rank()));
    }
  });
}

TEST(NonBlockingCalls, ReturnBeforeThePeerArrives) {
  auto comms = Communicator::create_all(2, cpu());
  Ints a(large, 1);
  Ints b(large, 2);
  const Request request = async([&] { comms[0].all_reduce(a, Op::sum); });
  EXPECT_FALSE(request.wait_for(Seconds{0.03}));
  EXPECT_FALSE(request.done());
  comms[1].all_reduce(b, Op::sum);
  request.wait();
  EXPECT_TRUE(request.done());
  EXPECT_EQ(a, Ints(large, 3));
}

TEST(NonBlockingCalls, ProgressTogetherAndKeepTheirOrder) {
  on_processes(3, [](Communicator& comm) {
    const Ints mine(large, comm.rank());
    Ints theirs(large);
    Ints sum(10, 1);
    const Request sent = async([&] { comm.send(mine, (comm.rank() + 1) % 3); });
    const Request received = async([&] { comm.recv(theirs, (comm.rank() + 2) % 3); });
    for (int i = 0; i < 4; ++i) static_cast<void>(async([&] { comm.all_reduce(sum, Op::sum); }));
    comm.all_reduce(sum, Op::sum);
    EXPECT_EQ(sum, Ints(10, 243));
    comm.synchronize();
    EXPECT_TRUE(sent.done() && received.done());
    EXPECT_EQ(theirs, Ints(large, (comm.rank() + 2) % 3));
  });
}

TEST(NonBlockingCalls, CallBackAndMayBeChained) {
  auto comms = Communicator::create_all(2, cpu());
  Ints a{1};
  Ints b{1};
  std::promise<Request> second;
  async([&] { comms[0].all_reduce(a, Op::sum); }).on_done([&](const std::exception_ptr& failure) {
    EXPECT_FALSE(failure);
    second.set_value(async([&] { comms[0].all_reduce(a, Op::sum); }));
  });
  comms[1].all_reduce(b, Op::sum);
  comms[1].all_reduce(b, Op::sum);
  second.get_future().get().wait();
  EXPECT_EQ(a, Ints{4});
}

TEST(NonBlockingCalls, AreFinishedByDestroy) {
  on_threads(2, [](Communicator& comm) {
    Ints data(large, 1);
    const Request request = async([&] { comm.all_reduce(data, Op::sum); });
    comm.destroy();
    EXPECT_TRUE(request.done());
    EXPECT_EQ(data, Ints(large, 2));
  });
}

}  // namespace
}  // namespace allfold::test
