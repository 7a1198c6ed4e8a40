// Every participant hears of a conflict, a timeout or the manager's end, and other keys carry on.
#include <array>
#include <memory>

#include "keyed/fixture.hpp"

namespace allfold::test {
namespace {

/// One participant's arguments, to be spoilt.
struct Entry {
  Collective collective;
  Participant self;
  ReduceOp op = Op::sum;
  enum class As : std::uint8_t {
    all_reduce,
    reduce,
    all_to_all,
    sender,
    receiver
  } as = As::all_reduce;
};
using As = Entry::As;

struct Conflict {
  /// Changes the entry of that rank, of 4.
  void (*spoil)(Entry&, int rank);
  const char* text;
  ErrorKind kind = ErrorKind::mismatch;
};

// Those of one node show on two as well.
const std::array conflicts{
    Conflict{[](Entry& e, int r) { e.as = r == 2 ? As::all_to_all : e.as; },
             "rank 2 passed all_to_all(2 × float32)"},
    Conflict{[](Entry& e, int r) {
               if (r >= 2) e.self.input.type = e.self.output.type = DataType::int32;
             },
             "differ in type: rank 0 passed all_reduce(8 × float32, sum), rank 2 passed "
             "all_reduce(8 × int32, sum)"},
    Conflict{[](Entry& e, int r) { e.self.input.count = e.self.output.count = r >= 2 ? 7 : 8; },
             "differ in count: rank 0 passed all_reduce(8 × float32, sum), rank 2 passed "
             "all_reduce(7 × float32, sum)"},
    Conflict{[](Entry& e, int r) { e.op = r == 1 ? Op::max : Op::sum; },
             "differ in operator: rank 0 passed all_reduce(8 × float32, sum), rank 1 passed "
             "all_reduce(8 × float32, max)"},
    Conflict{[](Entry& e, int r) { e.collective.size = r == 1 ? 5 : 4; },
             "differ in participant count: rank 0 expects 4, rank 1 expects 5"},
    Conflict{[](Entry& e, int r) {
               e.collective.local_size = *e.collective.local_size - r % 2 * (r < 2);
             },
             "differ in local participant count: rank 0 expects"},
    Conflict{[](Entry& e, int r) { e.self.rank = r == 1 ? 0 : r; }, "rank 0 is duplicated"},
    Conflict{[](Entry& e, int r) { e.self.rank = r == 2 ? 1 : r; }, "rank 1 is duplicated"},
    Conflict{[](Entry& e, int r) { e.self.rank = r == 3 ? 4 : r; },
             "rank 4 is out of range: the ranks are 0 to 3", ErrorKind::invalid_argument},
    Conflict{[](Entry& e, int r) { e.self.rank = r - (r == 0); }, "rank -1 is out of range",
             ErrorKind::invalid_argument},
    Conflict{[](Entry& e, int) { e.as = As::receiver; }, "the broadcast has no source"},
    Conflict{[](Entry& e, int r) { e.as = r % 2 == 0 ? As::sender : As::receiver; },
             "the broadcast has two senders"},
    Conflict{[](Entry& e, int r) {
               e.as = r == 0 ? As::sender : As::receiver;
               if (r == 2) e.collective.root = 1;
             },
             "differ in source rank: rank 0 has 0, rank 2 has 1"},
    Conflict{[](Entry& e, int r) {
               e.as = r == 0 ? As::sender : As::receiver;
               e.collective.root = 3;
             },
             "broadcast of rank 0: it sends, but has the source rank 3"},
    Conflict{[](Entry& e, int r) {
               e.as = As::reduce;
               e.collective.root = r / 2;
             },
             "differ in root: rank 0 has 0, rank 2 has 1"},
    Conflict{[](Entry& e, int) { e.as = As::reduce; }, "needs a root", ErrorKind::invalid_argument},
    Conflict{[](Entry& e, int r) { e.self.output.count -= r == 3 ? 1 : 0; },
             "all_reduce of rank 3: output has 7 elements, but needs 8",
             ErrorKind::invalid_argument},
    Conflict{[](Entry& e, int r) { e.self.input.data = r == 1 ? nullptr : e.self.input.data; },
             "input is null", ErrorKind::invalid_argument},
    Conflict{[](Entry& e, int) { e.self.input.data = static_cast<float*>(e.self.output.data) + 1; },
             "overlap, but not in place", ErrorKind::invalid_argument},
    Conflict{[](Entry& e, int) { e.op = Op::bit_or; }, "not defined on float32",
             ErrorKind::invalid_argument},
    Conflict{[](Entry& e, int r) { e.op = r == 2 ? Op::premul_sum : ReduceOp::premul_sum(2); },
             "premul_sum with no scalar", ErrorKind::invalid_argument},
};

class KeyedErrors : public OnEachDevice {
 protected:
  void start(int nodes, double timeout = 50) {
    managers.clear();
    for (int node = 0; node < nodes; ++node)
      managers.push_back(std::make_unique<Manager>(options(timeout)));
    communicator_key = UniqueId::generate_local();
    for (Buffer& buffer : buffers) buffer = upload(std::vector<float>(8, 1));
  }

  Entry entry(const std::string& key, int rank) {
    return {{key, 4, 4 / std::ssize(managers), communicator_key},
            {buffers[rank], buffers[rank + 4], rank}};
  }

  Manager& manager_of(int rank) { return *managers[rank * managers.size() / 4]; }

  void submit(int rank, const Entry& entry, OutcomeLog& to) {
    const auto& [collective, self, op, as] = entry;
    Manager& manager = manager_of(rank);
    switch (as) {
      case As::all_reduce: return manager.all_reduce(collective, self, op, to.callback());
      case As::reduce: return manager.reduce(collective, self, op, to.callback());
      case As::all_to_all: return manager.all_to_all(collective, self, to.callback());
      case As::sender: return manager.broadcast_send(collective, self, to.callback());
      case As::receiver: return manager.broadcast_recv(collective, self, to.callback());
    }
  }

  void submit(const std::string& key, std::initializer_list<int> ranks, OutcomeLog& to) {
    for (const int rank : ranks) submit(rank, entry(key, rank), to);
  }

  void submit_spoilt(const std::string& key, void (*spoil)(Entry&, int)) {
    for (int rank = 0; rank < 4; ++rank) {
      Entry spoilt = entry(key, rank);
      spoil(spoilt, rank);
      submit(rank, spoilt, outcomes);
    }
  }

  void expect_to_work(const std::string& key) {
    submit(key, {3, 1, 0, 2}, sound);
    sound.expect_success();
    EXPECT_EQ(download(buffers[7]), std::vector<float>(8, 4));
  }

  OutcomeLog sound;
  UniqueId communicator_key;
  std::array<Buffer, 8> buffers;
  std::vector<std::unique_ptr<Manager>> managers;
};

TEST_P(KeyedErrors, ConflictsReachEveryParticipantAndNoOtherKey) {
  for (const int nodes : {1, 2}) {
    start(nodes);
    expect_to_work("first");
    for (const Conflict& conflict : conflicts) {
      SCOPED_TRACE(testing::Message() << nodes << " nodes: " << conflict.text);
      submit("bystander", {0, 3}, sound);
      submit_spoilt("bad", conflict.spoil);
      const SeenOutcome seen = outcomes.expect_failure(conflict.kind, conflict.text);
      EXPECT_TRUE(seen.message.starts_with("key \"bad\": ")) << seen.message;
      submit("bystander", {2, 1}, sound);
      sound.expect_success();
      expect_to_work("bad");
    }
  }
}

TEST_P(KeyedErrors, CommunicatorKeysDiffer) {
  for (const int nodes : {1, 2}) {
    start(nodes);
    expect_to_work("first");
    submit_spoilt("bad", [](Entry& e, int r) {
      if (r == 0) e.collective.communicator_key = UniqueId::generate_local();
    });
    EXPECT_EQ(outcomes.expect_failure(ErrorKind::mismatch, "differ in communicator key").culprits,
              (std::vector{0, 1}));
    expect_to_work("bad");
  }
}

TEST_P(KeyedErrors, ConflictsInTheKeyWithWhichNodesFirstMeet) {
  start(2);
  submit_spoilt("bad", [](Entry& e, int r) { e.op = r == 1 ? Op::max : Op::sum; });
  outcomes.expect_failure(ErrorKind::mismatch, "differ in operator");
  expect_to_work("bad");

  start(2);
  submit_spoilt("bad", [](Entry& e, int r) { e.self.rank = r == 2 ? 1 : r; });
  outcomes.expect_failure(ErrorKind::mismatch, "rank 1");
  expect_to_work("bad");

  submit_spoilt("more", [](Entry& e, int r) { e.collective.size = r >= 2 ? 6 : 4; });
  outcomes.expect_failure(ErrorKind::mismatch, "count is 6, but its communicator key has 4");
}

TEST_P(KeyedErrors, SeveralNodesNeedRanksAndACommunicatorKey) {
  start(2);
  submit_spoilt("a", [](Entry& e, int) { e.collective.communicator_key.reset(); });
  outcomes.expect_failure(ErrorKind::invalid_argument, "needs a communicator key");
  submit_spoilt("b", [](Entry& e, int) { e.self.rank.reset(); });
  outcomes.expect_failure(ErrorKind::invalid_argument, "needs a rank");
  submit_spoilt("c", [](Entry& e, int) { e.collective.size = 0; });
  outcomes.expect_failure(ErrorKind::invalid_argument, "the participant count is 0");
  expect_to_work("d");
}

TEST_P(KeyedErrors, ACountThatIsTooHighCostsTheKeysNextUseNobody) {
  Manager manager(options());
  for (const int size : {3, 4, 3}) manager.all_gather({"key", size}, {}, outcomes.callback());
  outcomes.expect_failure(ErrorKind::mismatch, "differ in participant count");
  for (const int size : {3, 3, 3, 4, 4, 4, 4})
    manager.all_gather({"key", size}, {}, outcomes.callback());
  outcomes.expect_success();
}

TEST_P(KeyedErrors, LateArrivalGetsTheErrorWhileOthersTryAgain) {
  for (const int nodes : {1, 2}) {
    start(nodes);
    expect_to_work("first");
    Entry odd = entry("bad", 1);
    odd.op = Op::min;
    submit("bad", {0}, outcomes);
    submit(1, odd, outcomes);
    outcomes.expect_failure(ErrorKind::mismatch, "differ in operator");
    submit("bad", {0, 1}, sound);
    for (const int rank : {3, 2}) {
      submit("bad", {rank}, outcomes);
      outcomes.expect_failure(ErrorKind::mismatch, "differ in operator");
      submit("bad", {rank}, sound);
    }
    sound.expect_success();
  }
}

TEST_P(KeyedErrors, KeysThatNeverFillSayWhoIsMissing) {
  start(2, 2);
  expect_to_work("first");
  std::array<OutcomeLog, 7> cases;
  submit("a rank", {0, 1, 3}, cases[0]);
  submit("a node", {2, 3}, cases[1]);
  submit("both", {1, 2}, cases[2]);
  for (int rank = 0; rank < 4; ++rank) {
    Entry held = entry("no signal", rank);
    held.collective.wait_for_ready = rank >= 2;
    submit(rank, held, cases[3]);

    Entry stranger = entry("never met", rank);
    static const UniqueId unshared = UniqueId::generate_local();
    stranger.collective.communicator_key = unshared;
    if (rank < 2) submit(rank, stranger, cases[4]);

    Entry local = entry("one node", rank);
    local.collective.local_size.reset();
    if (rank % 2 == 0) submit(0, local, cases[5]);
    local.collective.key = "unranked";
    local.self.rank.reset();
    if (rank > 0) submit(0, local, cases[6]);
  }
  const std::array<std::pair<const char*, std::vector<int>>, 7> expected{{
      {"key \"a rank\": rank 2 did not arrive within 2 s", {2}},
      {"ranks 0 and 1 did not arrive", {0, 1}},
      {"ranks 0 and 3 did not arrive", {0, 3}},
      {"ranks 2 and 3 had no ready signal", {2, 3}},
      {"ranks 2 and 3 did not arrive", {2, 3}},
      {"ranks 1 and 3 did not arrive", {1, 3}},
      {"only 3 of 4 local participants arrived", {}},
  }};
  for (std::size_t i = 0; i < cases.size(); ++i) {
    EXPECT_EQ(cases[i].expect_failure(ErrorKind::timeout, expected[i].first).culprits,
              expected[i].second);
  }
  submit("a rank", {2}, outcomes);
  outcomes.expect_failure(ErrorKind::timeout, "rank 2 did not arrive");
  expect_to_work("a rank");
  managers.clear();
}

TEST_P(KeyedErrors, AbortFailsWhatIsPendingOnEveryNodeAndWhatComesLater) {
  start(2);
  expect_to_work("first");
  submit("full here", {0, 1}, outcomes);
  submit("half", {0}, outcomes);
  submit("full there", {2, 3}, sound);
  manager_of(0).abort();
  submit("later", {1}, outcomes);
  outcomes.expect_failure(ErrorKind::aborted, "the manager was aborted");
  submit("later", {2, 3}, sound);
  EXPECT_EQ(sound.expect_failure(ErrorKind::aborted, "the manager of ranks 0 and 1").culprits,
            (std::vector{0, 1}));

  communicator_key = UniqueId::generate_local();
  managers[0] = std::make_unique<Manager>(options());
  expect_to_work("later");
}

TEST_P(KeyedErrors, DestructionFailsWhatIsPending) {
  start(2);
  // Its node is still looking for the other.
  submit("full", {0, 1}, outcomes);
  const Entry half = entry("half", 0);
  Manager& manager = manager_of(0);
  const std::shared_future<int> future =
      manager.all_reduce(entry("future", 0).collective, half.self, Op::sum);
  manager.all_reduce(half.collective, half.self, Op::sum,
                     [&, done = outcomes.callback()](auto& outcome) {
                       manager.all_reduce(half.collective, half.self, Op::sum, outcomes.callback());
                       done(outcome);
                       throw std::runtime_error("dropped");
                     });
  managers.clear();
  outcomes.expect_failure(ErrorKind::aborted, "the manager was destroyed");
  EXPECT_THROW(future.get(), AbortedError);
}

TEST_P(KeyedErrors, EndInMidFlightTellsEveryone) {
  for (const int nodes : {1, 2}) {
    start(nodes);
    expect_to_work("first");
    for (int i = 0; i < 200; ++i) {
      for (int rank = 0; rank < 4; ++rank) {
        // Nobody's output, so that these may run together.
        Entry empty = entry(std::to_string(i), rank);
        empty.self.input.count = empty.self.output.count = 0;
        empty.op = ReduceOp::premul_sum(1);
        submit(rank, empty, outcomes);
      }
    }
    managers.clear();
    for (const SeenOutcome& seen : outcomes.settle())
      EXPECT_TRUE(!seen.kind || seen.kind == ErrorKind::aborted ||
                  seen.kind == ErrorKind::peer_lost)
          << seen.message;
  }
}

TEST_P(KeyedErrors, CallbackMayDestroyTheManager) {
  const Buffer buffer = upload({1});
  auto manager = std::make_shared<Manager>(options());
  std::promise<void> released;
  manager->all_gather({"pending", 2}, {}, outcomes.callback());
  manager->all_reduce({"last", 1}, {buffer, buffer}, Op::sum,
                      [manager, gate = released.get_future().share()](auto&) { gate.wait(); });
  manager.reset();
  released.set_value();
  outcomes.expect_failure(ErrorKind::aborted, "key \"pending\"");
}

TEST_P(KeyedErrors, MemoryOnTheWrongDeviceFailsOnlyItsKey) {
  if (gpu_count() == 0) GTEST_SKIP() << "no GPU";
  const Allocation<float> on_gpu = allocate_array<float>(8, Device::cuda(0));
  std::array<float, 8> on_cpu{};
  for (const int nodes : {1, 2}) {
    start(nodes);
    Entry astray = entry("bad", 3);
    astray.self.input.data = GetParam() ? on_cpu.data() : on_gpu.get();
    submit("bad", {0, 1, 2}, outcomes);
    submit(3, astray, outcomes);
    expect_to_work("good");
    outcomes.expect_failure(ErrorKind::invalid_argument, "all_reduce of rank 3: input");
  }
}

INSTANTIATE_TEST_SUITE_P(, KeyedErrors, testing::Bool(), device_name);

TEST(KeyedArguments, AreRefusedAtOnceOnlyWhereNobodyCanBeSeenOutcome) {
  EXPECT_THROW(Manager({Device::cpu(), std::chrono::seconds{-1}}), InvalidArgumentError);
  OutcomeLog outcomes;
  Manager manager({.device = Device::cpu()});
  EXPECT_THROW(manager.all_gather({"key", 1}, {}, nullptr), InvalidArgumentError);
  manager.all_gather({std::string(4097, 'k'), 1}, {}, outcomes.callback());
  outcomes.expect_failure(ErrorKind::invalid_argument, "the limit is 4096");
  manager.all_gather({"key", 1}, {.device = Device::cuda(1000)}, outcomes.callback());
  outcomes.expect_failure(gpu_count() > 0 ? ErrorKind::invalid_argument : ErrorKind::cuda, "GPU");
}

}  // namespace
}  // namespace allfold::test
