// Ranks that make different calls all get one error, which shows both sides.
#include "support/exercises.hpp"
#include "support/ranks.hpp"

namespace allfold::test {
namespace {

using Floats = std::vector<float>;
using Call = std::function<void(Communicator&, Floats& memory)>;

/// After 16 good calls, rank 2 makes `odd` where the others make `usual`.
void expect_disagreement(const Call& usual, const Call& odd, const std::vector<std::string>& parts,
                         std::size_t memory = 3000) {
  for (const Placement placement : {Placement::threads, Placement::processes}) {
    on_ranks(placement, 3, [&](Communicator& comm) {
      for (int i = 0; i < 16; ++i) comm.barrier();
      Floats data(memory, 1);
      const Error error =
          expect_error<MismatchError>([&] { (comm.rank() == 2 ? odd : usual)(comm, data); }, parts);
      EXPECT_EQ(error.call(), 17U);
      EXPECT_EQ(error.ranks().back(), 2);
      EXPECT_EQ(data, Floats(memory, 1));
      expect_error<MismatchError>([&] { comm.barrier(); }, {error.what()});
    });
  }
}

Call all_reduce(std::size_t count, DataType type = DataType::float32, Op op = Op::sum) {
  return [=](Communicator& comm, Floats& memory) {
    comm.all_reduce({memory.data(), count, type}, op);
  };
}

TEST(Disagreement, OnTheCount) {
  expect_disagreement(all_reduce(1000), all_reduce(998),
                      {"call 17: rank 0 passed all_reduce(1000 × float32, sum), rank 2 passed "
                       "all_reduce(998 × float32, sum)"});
  expect_disagreement(all_reduce(8), all_reduce(1 << 22), {"(8 ×", "(4194304 ×"}, 1 << 22);
  expect_disagreement(all_reduce(0), all_reduce(8), {"(0 ×", "(8 ×"});
}

TEST(Disagreement, OnTheTypeOrOperator) {
  expect_disagreement(all_reduce(8, DataType::float16), all_reduce(8, DataType::bfloat16),
                      {" float16", " bfloat16"});
  expect_disagreement(all_reduce(8, DataType::int32), all_reduce(8), {"int32", "float32"});
  expect_disagreement(all_reduce(8), all_reduce(8, DataType::float32, Op::max), {"sum", "max"});
}

TEST(Disagreement, OnTheRoot) {
  const auto from = [](int root) -> Call {
    return [=](Communicator& comm, Floats& memory) { comm.broadcast(memory, root); };
  };
  expect_disagreement(from(0), from(2), {"root 0", "root 2"});
  on_threads(3, [](Communicator& comm) {
    Floats data(4);
    expect_error<MismatchError>([&] { comm.reduce(data, data, Op::sum, comm.rank()); },
                                {"root 0", "sum, root "});
  });
}

TEST(Disagreement, OnTheOperation) {
  expect_disagreement(all_reduce(8), [](Communicator& comm, Floats&) { comm.barrier(); },
                      {"all_reduce(", "barrier()"});
  expect_disagreement(all_reduce(8),
                      [](Communicator& comm, Floats&) { static_cast<void>(comm.split(0, 0)); },
                      {"all_reduce(", "split()"});
  expect_disagreement(all_reduce(8),
                      [](Communicator& comm, Floats& memory) { comm.recv(memory, 0); },
                      {"all_reduce(", "recv(3000 × float32, from rank 0)"});
}

TEST(Disagreement, OnUnevenPiecesWithEqualTotals) {
  const auto gather = [](const std::vector<std::size_t>& counts) -> Call {
    return [=](Communicator& comm, Floats& memory) {
      comm.all_gather(Floats(counts[comm.rank()]), {memory.data(), 6}, Pieces{counts});
    };
  };
  expect_disagreement(gather({1, 2, 3}), gather({2, 1, 3}), {"uneven pieces"});
}

TEST(Disagreement, OnOnePieceOfAnAllToAllFailsEveryRank) {
  on_threads(3, [](Communicator& comm) {
    const std::vector<std::size_t> sent{2, 2, 2};
    const std::vector<std::size_t> expected{2, comm.rank() == 2 ? 3U : 2U, 2};
    Floats received(4 + expected[1]);
    const Error error = expect_error<MismatchError>(
        [&] { comm.all_to_all(Floats(6), {sent}, received, {expected}); },
        {"rank 1 has 2 × float32 for rank 2, which expects 3"});
    EXPECT_EQ(error.ranks(), (std::vector{1, 2}));
  });
}

TEST(Disagreement, IsFoundWhileAThirdRankIsStillAway) {
  auto comms = Communicator::create_all(3, cpu());
  in_parallel(2, [&](int rank) {
    Floats data(1 + rank);
    expect_error<MismatchError>([&] { comms[rank].all_reduce(data, Op::sum); }, {"(1 ×", "(2 ×"});
  });
}

TEST(Disagreement, OfASendAndItsReceive) {
  const std::vector<std::pair<std::size_t, std::size_t>> cases{
      {3, 0}, {3, 2}, {3, 4}, {3, 5}, {1 << 20, (1 << 20) + 1}};
  for (const auto& sizes : cases) {
    for (const Placement placement : {Placement::threads, Placement::processes}) {
      on_ranks(placement, 2, [&](Communicator& comm) {
        const std::vector<std::string> parts{"send(" + std::to_string(sizes.first) + " ×",
                                             "recv(" + std::to_string(sizes.second) + " ×"};
        Floats data(comm.rank() == 0 ? sizes.first : sizes.second, comm.rank());
        expect_error<MismatchError>(
            [&] {
              comm.rank() == 0 ? comm.send(data, 1) : comm.recv(data, 0);
              comm.barrier();
            },
            parts);
        EXPECT_EQ(data, Floats(data.size(), comm.rank()));
        expect_error<MismatchError>([&] { comm.recv(data, 1 - comm.rank()); }, parts);
      });
    }
  }
}

TEST(Disagreement, ARingThatAllReceiveFirstIsNamed) {
  for (const int size : {1, 2, 4}) {
    on_threads(size, [&](Communicator& comm) {
      Floats data(1);
      const Error error = expect_error<MismatchError>(
          [&] { comm.recv(data, (comm.rank() + 1) % size); }, {"rank 0 passed recv(", "group"});
      EXPECT_EQ(std::ssize(error.ranks()), size);
    });
  }
}

TEST(Disagreement, AChainOfWaitsIsNoDeadlock) {
  on_threads(3, [](Communicator& comm) {
    Floats data{static_cast<float>(comm.rank())};
    comm.rank() == 0 ? sleep_for(0.3) : comm.recv(data, comm.rank() - 1);
    if (comm.rank() < 2) comm.send(data, comm.rank() + 1);
    EXPECT_EQ(data, Floats{0});
  });
}

TEST(Disagreement, ReachesANonBlockingCallAndLeavesRoomToShrink) {
  on_threads(2, [](Communicator& comm) {
    Floats data(1 + comm.rank());
    const Request request = async([&] { comm.all_reduce(data, Op::sum); });
    expect_error<MismatchError>([&] { request.wait(); });
    expect_error<MismatchError>([&] { comm.synchronize(); });
    Communicator fresh = comm.shrink();
    EXPECT_EQ(fresh.size(), 2);
    exercise_all_reduce(fresh, {3});
  });
}

TEST(Disagreement, OfAGroupWithACollectiveIsNamed) {
  on_threads(2, [](Communicator& comm) {
    Floats out(1), in(1);
    const auto exchange = [&] {
      for (int i = 0; i < 100; ++i) comm.send(out, 1);
      comm.recv(in, 1);
    };
    const Error error = expect_error<MismatchError>(
        [&] { comm.rank() == 0 ? group(exchange) : comm.all_reduce(out, Op::sum); },
        {"rank 1 passed all_reduce(", "each waits for another"});
    EXPECT_EQ(error.ranks(), (std::vector{0, 1}));
  });
}

TEST(Disagreement, AGroupThatALateRankFreesIsNoDeadlock) {
  on_threads(3, [](Communicator& comm) {
    Floats data{static_cast<float>(comm.rank())}, later(1);
    if (comm.rank() == 0) {
      group([&] {
        comm.recv(later, 1);
        comm.recv(data, 2);
      });
      EXPECT_EQ(later, Floats{2});
    } else if (comm.rank() == 1) {
      comm.recv(data, 2);
      comm.send(data, 0);
    } else {
      sleep_for(0.4);
      comm.send(data, 0);
      comm.send(data, 1);
    }
    EXPECT_EQ(data, Floats{2});
  });
}

}  // namespace
}  // namespace allfold::test
