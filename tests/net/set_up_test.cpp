#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <thread>

#include "bootstrap/handshake.hpp"
#include "net/hosts.hpp"
#include "support/exercises.hpp"

namespace allfold::test {
namespace {

std::ptrdiff_t entries_in(const char* folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

/// Runs `body(rank, id)` in a process each, with an id from yet another.
void with_outside_maker(int size, const std::function<void(int, const UniqueId&)>& body,
                        const std::function<void(const UniqueId&)>& first = nullptr) {
  const auto id = shared<UniqueId>();
  const auto posted = shared<std::atomic<bool>>();
  const Child maker([&] {
    *id = UniqueId::generate();
    *posted = true;
    sleep_for(60);
  });
  wait_until([&] { return posted->load(); });
  if (first) first(*id);
  std::vector<Child> ranks;
  ranks.reserve(size);
  for (int rank = 0; rank < size; ++rank) ranks.emplace_back([&] { body(rank, *id); });
  join_all(ranks);
}

TEST_F(ProcessesAcrossHosts, StrangersDelayNothing) {
  std::vector<bootstrap::Connection> strangers;
  std::optional<bootstrap::Connector> other_job;
  const auto call_in = [&](const UniqueId& id) {
    const std::uint16_t port = bootstrap::server_address_of(id).port;
    for (const std::string_view words : {"", "abc", "GET / HTTP/1.0\r\n\r\n"}) {
      pollfd event =
          strangers.emplace_back(bootstrap::Connection::open(bootstrap::loopback, port)).event();
      ASSERT_EQ(poll(&event, 1, 10'000), 1);
      ASSERT_EQ(write(event.fd, words.data(), words.size()), std::ssize(words));
    }
    bootstrap::Connection::open(bootstrap::loopback, port);
    for (int silent = 0; silent < 300; ++silent)
      strangers.push_back(bootstrap::Connection::open(bootstrap::loopback, port));
    other_job.emplace(UniqueId::generate_local(), std::vector{bootstrap::loopback}, port,
                      bootstrap::Caller{2, 0, 0}, Seconds{10});
    wait_until([&] { return other_job->advance() || other_job->was_refused(); });
    EXPECT_TRUE(other_job->was_refused());
  };
  with_outside_maker(
      2, [](int rank, const UniqueId& id) { join("ab", rank, id, cpu(5)).barrier(); }, call_in);
}

TEST_F(ProcessesAcrossHosts, SetUpNamesTheRanksThatNeverCame) {
  with_outside_maker(3, [](int rank, const UniqueId& id) {
    EXPECT_EQ(expect_error<TimeoutError>([&] { join("aabb", rank, id, cpu(1)); }).ranks(),
              std::vector{3});
  });
}

TEST_F(ProcessesAcrossHosts, SetUpNamesRanksThatDisagree) {
  with_outside_maker(2, [](int rank, const UniqueId& id) {
    expect_error<MismatchError>([&] { join(rank == 0 ? "ab" : "abb", rank, id); },
                                {"passed size 3"});
  });
  with_outside_maker(2, [](int rank, const UniqueId& id) {
    Options options = cpu();
    if (rank == 1) options.algorithm = Algorithm::two_shot;
    expect_error<MismatchError>([&] { join("ab", rank, id, options); },
                                {"rank 1 has algorithm two_shot"});
  });
}

TEST_F(ProcessesAcrossHosts, SetUpNamesARankThatDiesInIt) {
  for (const int victim : {0, 1}) {
    const auto id = shared<UniqueId>();
    const auto posted = shared<std::atomic<bool>>();
    std::vector<Child> ranks;
    ranks.reserve(3);
    for (int rank = 0; rank < 3; ++rank) {
      ranks.emplace_back([&] {
        if (rank == 0) *id = UniqueId::generate();
        if (rank == 0) *posted = true;
        wait_until([&] { return posted->load(); });
        EXPECT_EQ(expect_error<PeerLostError>([&] { join("abcc", rank, *id); }).ranks(),
                  std::vector{victim});
      });
    }
    sleep_for(1);
    ranks[victim].signal(SIGKILL);
    join_all(ranks, {victim});
  }
}

TEST_F(ProcessesAcrossHosts, AnIdOnOneHostLeavesNoThreadOrPortAndOutlivesItsMaker) {
  Child process([] {
    Communicator(1, 0, UniqueId::generate(), cpu()).barrier();
    const auto descriptors = entries_in("/proc/self/fd");
    const UniqueId id = UniqueId::generate();
    EXPECT_EQ(entries_in("/proc/self/task"), 2);
    for (int use = 0; use < 2; ++use) {
      in_parallel(2, [&](int rank) {
        sleep_for(0.1 * rank);
        Communicator(2, rank, id, cpu()).barrier();
      });
    }
    wait_until([] { return entries_in("/proc/self/task") == 1; });
    EXPECT_EQ(entries_in("/proc/self/fd"), descriptors);
  });
  EXPECT_EQ(process.join(), 0);
}

TEST_F(ProcessesAcrossHosts, SetUpWithTheIdOfAKilledMakerCanBeAborted) {
  const auto id = shared<UniqueId>();
  Child maker([&] {
    *id = UniqueId::generate();
    raise(SIGKILL);
  });
  ASSERT_EQ(maker.join(), -SIGKILL);
  Communicator comm;
  std::thread aborter;
  expect_error<AbortedError>([&] {
    group([&] {
      comm = Communicator(2, 1, *id, cpu());
      aborter = std::thread([&] {
        sleep_for(0.2);
        comm.abort();
      });
    });
  });
  aborter.join();
}

TEST_F(ProcessesAcrossHosts, UcxInstallsNoSignalHandlerAndLeavesNoVariable) {
  const auto handlers = [] {
    std::vector<sighandler_t> all;
    for (int number = 1; number < 32; ++number) {
      struct sigaction action {};
      sigaction(number, nullptr, &action);
      all.push_back(action.sa_handler);
    }
    return all;
  };
  on_hosts("ab", [&, before = handlers()](Communicator& comm) {
    comm.barrier();
    EXPECT_EQ(handlers(), before);
    EXPECT_EQ(getenv("UCX_HANDLE_ERRORS"), nullptr);
  });
}

TEST_F(AcrossHosts, AnUnknownInterfaceIsRefusedWithThoseThatExist) {
  const ScopedVariable interface("ALLFOLD_INTERFACE", "nowhere0");
  expect_error<InvalidArgumentError>(UniqueId::generate,
                                     {"ALLFOLD_INTERFACE=nowhere0", "lo (127.0.0.1)"});
}

}  // namespace
}  // namespace allfold::test
