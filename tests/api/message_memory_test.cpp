// The memory that messages travel in: a pool for each rank, whatever the number of its peers.
#include <fstream>
#include <random>

#include "support/ramp.hpp"
#include "support/ranks.hpp"

namespace allfold::test {
namespace {

using Words = std::vector<std::uint32_t>;

Options staged() {
  Options options = cpu();
  options.protocol = Protocol::simple;
  return options;
}

Ramp content_of(int from, int to, std::size_t number = 0) {
  return {static_cast<std::uint32_t>((from * 1000 + to) * 1000 + number), 1};
}

Words message(const Ramp& content, std::size_t count) {
  Words words(count);
  content.write(words);
  return words;
}

/// The resident part of this process's mappings of scratch memory.
std::size_t scratch_kibibytes() {
  std::ifstream maps("/proc/self/smaps");
  std::size_t total = 0;
  bool is_scratch = false;
  for (std::string line; std::getline(maps, line);) {
    is_scratch |= line.find("allfold-scratch") != std::string::npos;
    if (!is_scratch || !line.starts_with("Pss:")) continue;
    total += std::stoul(line.substr(4));
    is_scratch = false;
  }
  return total;
}

TEST(MessageMemory, IsBoundedForEachRankWhenAllPairsExchange) {
  constexpr int ranks = 24;
  constexpr std::size_t count = 256 << 8;
  auto comms = Communicator::create_all(ranks, staged());
  const Words sent = message({1, 1}, count);
  Words received(count);
  for (int distance = 1; distance < ranks; ++distance) {
    group([&] {
      for (Communicator& comm : comms) {
        comm.send(sent, (comm.rank() + distance) % ranks);
        comm.recv(received, (comm.rank() + ranks - distance) % ranks);
      }
    });
  }
  EXPECT_EQ(received, sent);
  // The pairs' messages come to 5.75 MiB for each rank.
  EXPECT_GT(scratch_kibibytes(), 0U);
  EXPECT_LT(scratch_kibibytes(), ranks * 1280U);
}

TEST(MessageMemory, HoldsEightPartsForEachOfManyPeersThatHaveYetToReceive) {
  constexpr int ranks = 32;
  auto comms = Communicator::create_all(ranks, staged());
  comms[0].set_timeout(Seconds{5});
  for (const std::size_t count : {20, 525, 8192}) {
    for (int peer = 1; peer < ranks; ++peer) {
      for (std::size_t number = 0; number < 8; ++number)
        comms[0].send(message(content_of(0, peer, number), count), peer);
    }
    Words received(count);
    for (int peer = 1; peer < ranks; ++peer) {
      for (std::size_t number = 0; number < 8; ++number) {
        comms[peer].recv(received, 0);
        ASSERT_EQ(content_of(0, peer, number).matching(received), count) << peer;
      }
    }
  }
}

TEST(MessageMemory, LetsASendPassPeersThatHoldAllOfIt) {
  // More than a rank has blocks, long or short.
  constexpr int ranks = 130;
  constexpr std::size_t held_count = 16 << 8;
  constexpr std::size_t held_messages = 6;
  auto comms = Communicator::create_all(ranks, staged());
  std::vector<Words> held;
  std::vector<Request> requests;
  for (int peer = 2; peer < ranks; ++peer) {
    for (std::size_t number = 0; number < held_messages; ++number) {
      const Words& words = held.emplace_back(message(content_of(0, peer, number), held_count));
      requests.push_back(async([&] { comms[0].send(words, peer); }));
    }
  }
  wait_until([&] { return comms[ranks - 1].has_message(0); });

  const Words sent = message(content_of(0, 1), 20'000);
  Words received(sent.size());
  const Request request = async([&] { comms[0].send(sent, 1); });
  comms[1].recv(received, 0);
  request.wait();
  EXPECT_EQ(received, sent);

  received.resize(held_count);
  for (int peer = ranks - 1; peer >= 2; --peer) {
    for (std::size_t number = 0; number < held_messages; ++number) {
      comms[peer].recv(received, 0);
      ASSERT_EQ(content_of(0, peer, number).matching(received), held_count) << peer;
    }
  }
  for (const Request& each : requests) each.wait();
}

// Blocks wander between all ranks, since a receiver may keep one and hand back its own.
TEST(MessageMemory, KeepsSeededTrafficAmongManyRanksIntact) {
  constexpr int ranks = 12;
  on_threads(
      ranks,
      [](Communicator& comm) {
        constexpr std::array<std::size_t, 9> counts{0,    24,   25,     512,   513,
                                                    4095, 8193, 33'000, 70'000};
        std::mt19937 random(1);
        for (int round = 0; round < 12; ++round) {
          std::vector<Words> sent;
          std::vector<std::pair<Words, Ramp>> received;
          group([&] {
            for (std::size_t number = 0; number < 200; ++number) {
              // In every other round one rank sends it all, and runs out of blocks.
              const int from = round % 2 == 0 ? round : static_cast<int>(random() % ranks);
              const int to = static_cast<int>(random() % ranks);
              const std::size_t count = counts[random() % counts.size()];
              const Ramp content = content_of(from, to, number);
              if (from == comm.rank()) comm.send(sent.emplace_back(message(content, count)), to);
              if (to == comm.rank())
                comm.recv(received.emplace_back(Words(count), content).first, from);
            }
          });
          for (const auto& [words, content] : received)
            ASSERT_EQ(content.matching(words), words.size()) << "round " << round;
        }
      },
      staged());
}

}  // namespace
}  // namespace allfold::test
