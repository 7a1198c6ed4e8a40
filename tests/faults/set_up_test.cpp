// Set-up with ranks that are missing or wrong, and with connections from strangers.
#include <sys/socket.h>

#include "bootstrap/handshake.hpp"
#include "support/exercises.hpp"
#include "support/ranks.hpp"

namespace allfold::test {
namespace {

void expect_that_retry_works(const UniqueId& id) {
  in_parallel(3, [&](int rank) {
    Communicator comm(3, rank, id, cpu());
    exercise_all_reduce(comm, {3});
  });
}

/// A connection of the test's own, to a set-up that the test has started.
bootstrap::Connection connect_to(const UniqueId& id) {
  bootstrap::Connection connection;
  wait_until([&] {
    return static_cast<bool>(connection =
                                 bootstrap::Connection::open(bootstrap::local_address_of(id)));
  });
  return connection;
}

TEST(SetUp, NamesTheRankThatNeverCameWhoeverTimesOutFirst) {
  for (const int impatient : {0, 1}) {
    const UniqueId id = UniqueId::generate_local();
    in_parallel(2, [&](int index) {
      if (index == 1) connect_to(id);
      const Error error = expect_error<TimeoutError>(
          [&] { return Communicator(3, 2 * index, id, cpu(index == impatient ? 1 : 60)); },
          {"rank 1 did not arrive at set-up within 1 s"});
      EXPECT_EQ(error.ranks(), std::vector{1});
    });
    expect_that_retry_works(id);
  }
}

TEST(SetUp, RefusesADuplicateRank) {
  const UniqueId id = UniqueId::generate_local();
  in_parallel(3, [&](int index) {
    expect_error<MismatchError>([&] { return Communicator(3, std::min(index, 1), id, cpu()); },
                                {"two callers claim to be rank 1"});
  });
  expect_that_retry_works(id);
}

TEST(SetUp, RefusesUnequalSizes) {
  const UniqueId id = UniqueId::generate_local();
  in_parallel(2, [&](int rank) {
    expect_error<MismatchError>([&] { return Communicator(2 + rank, rank, id, cpu()); },
                                {"rank 0 passed size 2", "rank 1 passed size 3"});
  });
  expect_that_retry_works(id);
}

TEST(SetUp, RefusesUnequalForcedChoices) {
  const UniqueId id = UniqueId::generate_local();
  in_parallel(2, [&](int rank) {
    Options options = cpu();
    if (rank == 1) options.protocol = Protocol::simple;
    expect_error<MismatchError>([&] { return Communicator(2, rank, id, options); },
                                {"rank 0 has protocol automatic, rank 1 has protocol simple"});
  });
}

TEST(SetUp, OneRankCannotRelaxTheOthers) {
  const UniqueId id = UniqueId::generate_local();
  in_parallel(2, [&](int rank) {
    Options options = cpu();
    options.relaxed = rank == 1;
    expect_error<MismatchError>([&] { return Communicator(2, rank, id, options); },
                                {"rank 0 has exact mode, rank 1 has relaxed mode"});
  });
}

TEST(SetUp, IgnoresStrangers) {
  const UniqueId id = UniqueId::generate_local();
  in_parallel(2, [&](int rank) {
    std::vector<bootstrap::Connection> strangers;
    if (rank == 1) {
      connect_to(id);
      for (const std::string_view words : {"abc", "GET / HTTP/1.1\r\n\r\n"}) {
        send(strangers.emplace_back(connect_to(id)).event().fd, words.data(), words.size(),
             MSG_NOSIGNAL);
      }
      bootstrap::Hello hello = bootstrap::hello_of(id, 2, 1);
      hello.proof = bootstrap::prove(UniqueId::generate_local(), "connector on host", 0);
      strangers.emplace_back(connect_to(id)).send(hello);
      for (int silent = 0; silent < 100; ++silent) strangers.push_back(connect_to(id));
    }
    Communicator comm(2, rank, id, cpu());
    exercise_all_reduce(comm, {3});
    for (bootstrap::Connection& stranger : strangers) {
      while (const auto heard = stranger.receive())
        EXPECT_TRUE(std::holds_alternative<bootstrap::Challenge>(*heard));
      EXPECT_FALSE(stranger.take_file());
    }
  });
}

TEST(SetUp, DoesNotTrustAServerWithoutTheId) {
  const UniqueId id = UniqueId::generate_local();
  const bootstrap::ListeningSocket listener(bootstrap::local_address_of(id));
  in_parallel(2, [&](int index) {
    if (index == 0) {
      expect_error<TimeoutError>([&] { return Communicator(2, 0, id, cpu(1)); });
      return;
    }
    bootstrap::Connection connection;
    wait_until([&] { return static_cast<bool>(connection = listener.accept()); });
    connection.send(bootstrap::Challenge{1});
    connection.send(bootstrap::Admission{{1, 2}});
    wait_until([&] {
      const auto heard = connection.receive();
      EXPECT_FALSE(heard && std::holds_alternative<bootstrap::Data>(*heard));
      return !connection;
    });
  });
}

TEST(SetUp, AChildForkedMeanwhileDoesNotKeepTheSocketsName) {
  const UniqueId id = UniqueId::generate_local();
  auto listener = std::make_unique<bootstrap::ListeningSocket>(bootstrap::local_address_of(id));
  const auto running = shared<std::atomic<bool>>();
  const Child worker([&] {
    *running = true;
    sleep_for(60);
  });
  wait_until([&] { return running->load(); });
  listener.reset();
  EXPECT_FALSE(bootstrap::Connection::open(bootstrap::local_address_of(id)));
  expect_that_retry_works(id);
}

TEST(SetUp, ASplitWithImpossibleOptionsLeavesTheParentUsable) {
  on_threads(2, [](Communicator& comm) {
    const Options impossible{.algorithm = Algorithm::two_shot, .protocol = Protocol::ll};
    expect_error<InvalidArgumentError>([&] { return comm.split(0, 0, impossible); });
    exercise_all_reduce(comm, {3});
  });
}

}  // namespace
}  // namespace allfold::test
