// The old communicator outlives a `grow` that fails. One letter for all ranks is one host.
#include <unistd.h>

#include <csignal>

#include "net/hosts.hpp"
#include "support/exercises.hpp"

namespace allfold::test {
namespace {

/// Carries an id from an old rank to the new ones.
class PostedId {
 public:
  /// The id on rank `maker`, and nothing on the others.
  std::optional<UniqueId> make_on(const Communicator& comm, int maker) {
    if (comm.rank() != maker) return std::nullopt;
    id_ = UniqueId::generate();
    is_posted_ = true;
    return id_;
  }
  UniqueId await() {
    wait_until([&] { return is_posted_.load(); });
    return id_;
  }

 private:
  UniqueId id_;
  std::atomic<bool> is_posted_{false};
};

class ProcessesThatGrow : public AcrossHosts, public testing::WithParamInterface<Layout> {
 protected:
  /// The first `size` ranks of the layout.
  static std::vector<Child> start_old_ranks(int size, const RankBody& body) {
    return start_on_hosts(GetParam().substr(0, size), [&](Communicator& comm) {
      const ScopedVariable host("ALLFOLD_HOST_ID", GetParam().substr(comm.rank(), 1));
      body(comm);
    });
  }
};

TEST_P(ProcessesThatGrow, KeepTheirNumbersAndTheirOldCommunicator) {
  const auto posted = shared<PostedId>();
  std::vector<Child> ranks = start_old_ranks(2, [&](Communicator& comm) {
    Communicator grown = comm.grow(4, posted->make_on(comm, 1));
    EXPECT_EQ(grown.rank(), comm.rank());
    EXPECT_EQ(grown.options().timeout, comm.options().timeout);
    EXPECT_EQ(grown.host_of(3), GetParam()[3] - 'a');
    exercise_everything(grown, {.count = 1000});
    exercise_all_reduce(comm, {});
  });
  for (const int rank : {2, 3}) {
    ranks.emplace_back([&] {
      Communicator grown = join(GetParam(), rank, posted->await());
      exercise_everything(grown, {.count = 1000});
    });
  }
  join_all(ranks);
}

TEST_P(ProcessesThatGrow, ReplaceARankAfterAShrink) {
  const auto posted = shared<PostedId>();
  std::vector<Child> ranks = start_old_ranks(4, [&](Communicator& comm) {
    if (comm.rank() == 0) raise(SIGKILL);
    expect_error<PeerLostError>([&] { comm.barrier(); });
    expect_error<PeerLostError>([&] { void(comm.grow(5)); });
    Communicator rest = comm.shrink();
    Communicator grown = rest.grow(4, posted->make_on(rest, 0));
    exercise_all_reduce(grown, {.count = 100'000});
  });
  ranks.emplace_back([&] {
    const ScopedVariable host("ALLFOLD_HOST_ID", "a");
    Communicator grown(4, 3, posted->await(), cpu());
    exercise_all_reduce(grown, {.count = 100'000});
  });
  join_all(ranks, {0});
}

TEST_P(ProcessesThatGrow, NameANewRankThatNeverComes) {
  std::vector<Child> ranks = start_old_ranks(3, [](Communicator& comm) {
    PostedId unread;
    // The first to give up tells the others.
    const Options options = cpu(comm.rank() == 1 ? 0.5 : 600);
    const Error error =
        expect_error<TimeoutError>([&] { void(comm.grow(4, unread.make_on(comm, 0), options)); });
    EXPECT_EQ(error.ranks().back(), 3);
    exercise_all_reduce(comm, {});
  });
  join_all(ranks);
}

TEST_P(ProcessesThatGrow, NameANewRankThatDiesInSetUp) {
  const auto posted = shared<PostedId>();
  std::vector<Child> ranks = start_old_ranks(2, [&](Communicator& comm) {
    expect_error<PeerLostError>([&] { void(comm.grow(4, posted->make_on(comm, 0))); }, {"rank 2"});
    exercise_all_reduce(comm, {});
  });
  // It dies while all wait for rank 3.
  ranks.emplace_back([&] {
    const UniqueId id = posted->await();
    alarm(2);
    join(GetParam(), 2, id);
  });
  join_all(ranks, {2});
}

TEST_P(ProcessesThatGrow, RefuseArgumentsThatDiffer) {
  std::vector<Child> ranks = start_old_ranks(3, [](Communicator& comm) {
    expect_error<InvalidArgumentError>([&] { void(comm.grow(3)); }, {"has 3 ranks already"});
    expect_error<InvalidArgumentError>([&] { void(comm.grow(4097)); }, {"4096"});
    expect_error<InvalidArgumentError>([&] { void(comm.grow(4, UniqueId{})); }, {"unique id"});
    expect_error<InvalidArgumentError>([&] { void(comm.grow(4)); }, {"one must pass it"});
    expect_error<MismatchError>([&] { void(comm.grow(comm.rank() == 2 ? 5 : 4)); },
                                {"rank 0 passed size 4, rank 2 passed size 5"});
    expect_error<MismatchError>([&] { void(comm.grow(4, UniqueId::generate())); },
                                {"rank 0 and rank 1 passed different ids"});
    exercise_all_reduce(comm, {});
  });
  join_all(ranks);
}

TEST_P(ProcessesThatGrow, RefuseANewRankWithOtherOptions) {
  const auto posted = shared<PostedId>();
  std::vector<Child> ranks = start_old_ranks(3, [&](Communicator& comm) {
    expect_error<MismatchError>([&] { void(comm.grow(4, posted->make_on(comm, 2))); },
                                {"rank 3 has relaxed mode"});
    exercise_all_reduce(comm, {});
  });
  ranks.emplace_back([&] {
    Options options = cpu();
    options.relaxed = true;
    expect_error<MismatchError>([&] { join(GetParam(), 3, posted->await(), options); });
  });
  join_all(ranks);
}

TEST_P(ProcessesThatGrow, MustAllDoSoAtOnePlace) {
  std::vector<Child> ranks = start_old_ranks(3, [](Communicator& comm) {
    expect_error<MismatchError>([&] { comm.rank() == 1 ? comm.barrier() : void(comm.grow(4)); },
                                {"grow()", "barrier()"});
  });
  join_all(ranks);
}

INSTANTIATE_TEST_SUITE_P(Processes, ProcessesThatGrow, testing::Values("aaaa", "abca"),
                         [](const auto& each) { return each.param; });

TEST_F(AcrossHosts, OneThreadGrowsAllItsRanksInAGroup) {
  std::vector<Communicator> old = Communicator::create_all(2, cpu());
  const UniqueId id = UniqueId::generate_local();
  std::vector<Communicator> grown(3);
  group([&] {
    grown[0] = old[0].grow(3);
    grown[1] = old[1].grow(3, id);
    grown[2] = Communicator(3, 2, id, cpu());
  });
  in_parallel(3, [&](int rank) { exercise_all_reduce(grown[rank], {}); });
}

}  // namespace
}  // namespace allfold::test
