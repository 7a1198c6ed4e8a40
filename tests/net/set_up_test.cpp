#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <thread>

#include "bootstrap/bootstrap.hpp"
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
  const auto connect_strangers = [&](const UniqueId& id) {
    const std::uint16_t port = bootstrap::server_address_of(id).port;
    for (const std::string_view words : {"", "abc", "GET / HTTP/1.0\r\n\r\n"}) {
      pollfd event =
          strangers.emplace_back(bootstrap::Connection::open({bootstrap::loopback, port})).event();
      ASSERT_EQ(poll(&event, 1, 10'000), 1);
      ASSERT_EQ(write(event.fd, words.data(), words.size()), std::ssize(words));
    }
    bootstrap::Connection::open({bootstrap::loopback, port});
    for (int silent = 0; silent < 300; ++silent)
      strangers.push_back(bootstrap::Connection::open({bootstrap::loopback, port}));
    const UniqueId other_id = UniqueId::generate_local();
    other_job.emplace(other_id, bootstrap::hello_of(other_id, 2, 0),
                      std::vector{bootstrap::loopback}, port, Seconds{10});
    wait_until([&] { return other_job->advance() || other_job->was_refused(); });
    EXPECT_TRUE(other_job->was_refused());
  };
  with_outside_maker(
      2, [](int rank, const UniqueId& id) { join("ab", rank, id, cpu(5)).barrier(); },
      connect_strangers);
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

/// Runs `body` on a thread for each letter, which is that rank's host.
void with_bootstrap(const Layout& layout, const std::function<void(bootstrap::Bootstrap&)>& body) {
  const UniqueId id = UniqueId::generate();
  const auto size = static_cast<int>(layout.size());
  in_parallel(size, [&](int rank) {
    Settings settings;
    settings.host_id = layout.substr(rank, 1);
    bootstrap::Bootstrap all({id, size, rank}, Seconds{60}, nullptr, settings);
    body(all);
    all.finish();
  });
}

TEST(Bootstrap, GathersListsOfAnyLengthOverEitherSocket) {
  for (const char* layout : {"aaa", "aba"}) {
    with_bootstrap(layout, [&](bootstrap::Bootstrap& all) {
      EXPECT_EQ(all.spans_hosts(), layout[1] == 'b');
      // With their three lengths, the second lists fill one message exactly.
      for (const std::size_t step : {1UL, (bootstrap::max_data_bytes - 12) / 4, 5000UL}) {
        const auto list_of = [&](int rank) {
          return std::vector(std::array{0, 1, 3}[rank] * step, static_cast<char>('0' + rank));
        };
        EXPECT_EQ(all.all_gather_lists(list_of(all.rank())),
                  (std::vector{list_of(0), list_of(1), list_of(2)}));
      }
    });
  }
}

TEST(Bootstrap, OfOneHostSharesMemoryAmongThatHostsRanks) {
  with_bootstrap("abab", [](bootstrap::Bootstrap& all) {
    all.on_this_host([&](bootstrap::Bootstrap& host) {
      const int first = all.rank() % 2;
      EXPECT_EQ(host.members(), (std::vector{first, first + 2}));
      EXPECT_EQ(host.rank(), all.rank() / 2);
      const auto memory = host.share_memory("test", 4096);
      if (host.rank() == 0) *memory->data() = static_cast<std::byte>(10 + first);
      host.barrier();
      EXPECT_EQ(*memory->data(), static_cast<std::byte>(10 + first));
    });
  });
}

TEST(Bootstrap, OfOneHostNamesALostRankAsTheCommunicatorDoes) {
  with_bootstrap("abab", [](bootstrap::Bootstrap& all) {
    const auto take_steps = [&] {
      all.on_this_host([&](bootstrap::Bootstrap& host) {
        if (all.rank() == 3) throw ResourceError("no memory");
        host.barrier();
      });
    };
    if (all.rank() == 3) {
      expect_error<ResourceError>(take_steps);
    } else if (all.rank() == 1) {
      EXPECT_EQ(expect_error<PeerLostError>(take_steps, {"rank 3"}).ranks(), std::vector{3});
    } else {
      take_steps();
    }
  });
}

TEST(Bootstrap, NamesALateRankThatIsTheFirstToTimeOut) {
  const UniqueId id = UniqueId::generate();
  in_parallel(2, [&](int rank) {
    Settings settings;
    settings.host_id = std::to_string(rank);
    bootstrap::Bootstrap all({id, 2, rank}, Seconds{rank == 1 ? 2 : 60}, nullptr, settings);
    const auto take_step = [&] {
      if (rank == 0) return all.barrier();
      for (;; sleep_for(0.01)) all.check();
    };
    expect_error<TimeoutError>([&] { all.run(take_step); }, {"rank 1 did not arrive"});
  });
}

TEST(Bootstrap, ReportsAFailureAtOnceWhenALaunchersNodesAreOneHost) {
  const UniqueId id = UniqueId::generate();
  in_parallel(2, [&](int rank) {
    bootstrap::Bootstrap all({.id = id, .size = 2, .rank = rank, .spans_hosts = true}, Seconds{10},
                             nullptr);
    EXPECT_FALSE(all.spans_hosts());
    const auto take_step = [&] {
      if (rank == 1) throw InvalidArgumentError("no tuning file");
      all.barrier();
    };
    expect_error<InvalidArgumentError>([&] { all.run(take_step); }, {"no tuning file"});
  });
}

TEST(Bootstrap, TellsARankOfAnotherReleaseInMessagesThatEveryReleaseReads) {
  const UniqueId id = UniqueId::generate();
  auto other =
      bootstrap::Connection::open({bootstrap::loopback, bootstrap::server_address_of(id).port});
  const auto receive = [&](std::uint8_t index, std::size_t size) {
    std::optional<bootstrap::Message> message;
    wait_until([&] { return (message = other.receive()) || !other; });
    std::vector<std::byte> bytes = bootstrap::encode(message.value());
    EXPECT_EQ(bytes.front(), std::byte{index});
    bytes.erase(bytes.begin());
    EXPECT_EQ(bytes.size(), size);
    return bytes;
  };
  const auto challenge = ByteReader(receive(0, 8)).get<std::uint64_t>();
  std::vector<std::byte> hello{std::byte{6}};
  // Version 4, size 2, rank 1, and its host and process.
  put(hello, bootstrap::prove(id, "office", 0), bootstrap::prove(id, "caller", challenge), 77UL,
      4UL, 2, 1, 8UL, 9UL);
  other.send_frame(hello);
  EXPECT_EQ(ByteReader(receive(2, 24)).get<bootstrap::Digest>(),
            bootstrap::prove(id, "office", 77));
  receive(7, 8);

  const Error error = expect_error<MismatchError>(
      [&] {
        bootstrap::Bootstrap({id, 2, 0}, Seconds{60}, nullptr);
      },
      {"rank 1 runs an Allfold with protocol 4"});
  EXPECT_EQ(ByteReader(receive(7, 8)).get<std::int32_t>(), 1);
  std::vector<std::byte> failure;
  put(failure, static_cast<std::uint32_t>(ErrorKind::mismatch), 2U, 0UL, 0, 1);
  put_items(failure, std::string_view{error.what()});
  EXPECT_EQ(receive(5, failure.size()), failure);
}

TEST(Bootstrap, OfALaunchersJobFindsAnEarlierReleaseOnItsHost) {
  bootstrap::Rendezvous rendezvous{.id = UniqueId::generate_local(), .size = 2};
  rendezvous.public_id = UniqueId::generate_local();
  const auto set_up = [&](double timeout) {
    bootstrap::Bootstrap(rendezvous, Seconds{timeout}, nullptr);
  };
  expect_error<TimeoutError>([&] { set_up(1.2); });

  const Descriptor earlier{socket(AF_UNIX, SOCK_SEQPACKET, 0)};
  bootstrap::SocketAddress address = bootstrap::local_address_of(rendezvous.id);
  ASSERT_EQ(bind(earlier.get(), address.get(), address.size), 0);
  ASSERT_EQ(listen(earlier.get(), 1), 0);
  expect_error<MismatchError>([&] { set_up(60); }, {"an earlier release"});
}

TEST_F(AcrossHosts, AnUnknownInterfaceIsRefusedWithThoseThatExist) {
  const ScopedVariable interface("ALLFOLD_INTERFACE", "nowhere0");
  expect_error<InvalidArgumentError>(UniqueId::generate,
                                     {"ALLFOLD_INTERFACE=nowhere0", "lo (127.0.0.1)"});
}

}  // namespace
}  // namespace allfold::test
