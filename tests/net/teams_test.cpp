// A CPU back end on some of a communicator's ranks.
#include <csignal>
#include <numeric>

#include "cpu/backend.hpp"
#include "net/hosts.hpp"
#include "support/internals.hpp"

namespace allfold::test {
namespace {

using Words = std::span<std::uint32_t>;

/// In the second layout each team is one host's ranks, and the monitors are replicas.
const std::array<Layout, 2> layouts{"aaaaa", "ababb"};
/// No member of this team has the same number in it as in the communicator.
const std::vector<int> trio{1, 3, 4};
const std::vector<int> duo{0, 2};

bool is_in_trio(const Communicator& comm) { return std::ranges::count(trio, comm.rank()) != 0; }

/// One member of a team. Its methods take the team's numbers.
class TeamMember {
 public:
  TeamMember(Communicator& comm, const std::vector<int>& members, const UniqueId& id)
      : members(members),
        size(static_cast<int>(members.size())),
        rank(static_cast<int>(std::ranges::find(members, comm.rank()) - members.begin())) {
    bootstrap::Bootstrap bootstrap({id, size, rank}, Seconds{60}, [] {});
    health::Team team(state_of(comm).monitor(), members, bootstrap.processes());
    backend = cpu::make_backend(bootstrap, std::move(team), comm.options(), {},
                                [](const void*) { return std::optional<int>{}; });
    bootstrap.barrier();
  }

  /// `other` is the root or the peer, if the call has one.
  Call make(CallKind kind, Words input, Words output, std::size_t count, int other = -1) {
    Call call{.kind = kind,
              .type = DataType::uint32,
              .input = reinterpret_cast<std::byte*>(input.data()),
              .output = reinterpret_cast<std::byte*>(output.data()),
              .count = count,
              .number = ++calls_};
    if (other >= 0) (is_point_to_point(kind) ? call.peer : call.root) = other;
    call.signature =
        Signature::make(kind, call.type, call.op, other >= 0 ? members[other] : 0, count);
    return call;
  }
  void run(CallKind kind, Words input, Words output, std::size_t count, int other = -1) {
    backend->run(make(kind, input, output, count, other));
  }
  void sum(std::size_t count) {
    std::vector<std::uint32_t> input(count);
    std::vector<std::uint32_t> output(count);
    run(CallKind::all_reduce, input, output, count);
  }

  const std::vector<int>& members;
  const int size;
  const int rank;
  std::unique_ptr<Backend> backend;

 private:
  std::uint64_t calls_ = 0;
};

/// Runs each kind of call once, on pieces of `count` words.
void check_calls(TeamMember& member, std::size_t count, bool is_registered) {
  const int size = member.size;
  const int rank = member.rank;
  const int last = size - 1;
  const std::size_t all = count * size;
  std::vector<std::uint32_t> ordinary(2 * all);
  const auto registered = allocate_array<std::uint32_t>(2 * all, Device::cpu());
  const Words input(is_registered ? registered.get() : ordinary.data(), all);
  const Words output(input.data() + all, all);
  const auto word = [&](int owner, std::size_t index) {
    return static_cast<std::uint32_t>((member.members[owner] + 1) * (index + 0x0100'0193));
  };
  const auto total = [&](std::size_t index) {
    std::uint32_t sum = 0;
    for (int owner = 0; owner < size; ++owner) sum += word(owner, index);
    return sum;
  };
  const auto gathered = [&](std::size_t at) { return word(at / count, at % count); };
  const auto expect_output = [&](CallKind kind, std::size_t length, const auto& expected) {
    std::size_t right = 0;
    while (right < length && output[right] == expected(right)) ++right;
    EXPECT_EQ(right, length) << name(kind) << " of " << count;
    std::ranges::fill(output, 0);
  };
  const auto check = [&](CallKind kind, int root, std::size_t length, const auto& expected) {
    const bool has_output = !is_to_root(kind) || rank == root;
    member.run(kind, input, has_output ? output : Words{}, count, root);
    expect_output(kind, has_output ? length : 0, expected);
  };
  for (std::size_t index = 0; index < all; ++index) input[index] = word(rank, index);

  using enum CallKind;
  const std::size_t own = rank * count;
  check(all_reduce, -1, count, total);
  check(reduce, last, count, total);
  check(reduce_scatter, -1, count, [&](std::size_t at) { return total(own + at); });
  check(all_gather, -1, all, gathered);
  check(gather, last, all, gathered);
  check(scatter, last, count, [&](std::size_t at) { return word(last, own + at); });
  check(broadcast, last, count, [&](std::size_t at) { return word(last, at); });
  check(all_to_all, -1, all, [&](std::size_t at) { return word(at / count, own + at % count); });

  const int before = (rank + last) % size;
  const Call out = member.make(send, input, {}, count, (rank + 1) % size);
  const Call in = member.make(recv, {}, output, count, before);
  Backend* backend = member.backend.get();
  backend->run_group(std::array{Submission{backend, &out}, Submission{backend, &in}});
  expect_output(recv, count, [&](std::size_t at) { return word(before, at); });
}

void check_calls(TeamMember& member) {
  for (const std::size_t count : {1, 3000, 40'000}) {
    for (const bool is_registered : {false, true}) check_calls(member, count, is_registered);
  }
}

/// Runs `body` on the trio. No rank leaves before all are done, and the duo makes no call.
template <class Base>
class TeamFixture : public Base {
 protected:
  static RankBody on_trio(const std::function<void(Communicator&, TeamMember&)>& body,
                          int finishers = 3) {
    const UniqueId id = UniqueId::generate_local();
    const auto done = shared<std::atomic<int>>();
    return [=](Communicator& comm) {
      if (is_in_trio(comm)) {
        TeamMember member(comm, trio, id);
        body(comm, member);
        ++*done;
      }
      wait_until([&] { return *done >= finishers; });
    };
  }
};

using Teams = TeamFixture<AcrossHosts>;
using ProcessesInTeams = TeamFixture<ProcessesAcrossHosts>;

TEST_F(Teams, AreExactWhileTheOtherRanksAreIdle) {
  for (const Layout& layout : layouts)
    on_hosts(layout, on_trio([](Communicator&, TeamMember& member) { check_calls(member); }));
}

TEST_F(Teams, AreExactAfterTheOtherRanksHaveFailedOrLeft) {
  for (const Layout& layout : layouts) {
    const RankBody members = on_trio([](Communicator& comm, TeamMember& member) {
      wait_until([&] { return comm.lost_ranks() == duo; });
      check_calls(member);
    });
    on_hosts(layout, [&](Communicator& comm) {
      comm.barrier();
      if (comm.rank() == 0) comm.abort();
      if (comm.rank() != 2) members(comm);
    });
  }
}

TEST_F(Teams, RunSideBySide) {
  for (const Layout& layout : layouts) {
    const std::array ids{UniqueId::generate_local(), UniqueId::generate_local()};
    on_hosts(layout, [&](Communicator& comm) {
      TeamMember member(comm, is_in_trio(comm) ? trio : duo, ids[is_in_trio(comm) ? 0 : 1]);
      check_calls(member);
      int one = 1;
      comm.all_reduce(std::span{&one, 1}, Op::sum);
      EXPECT_EQ(one, 5);
    });
  }
}

TEST_F(Teams, NameTheCommunicatorsRanksInAMismatch) {
  const auto body = [](Communicator&, TeamMember& member) {
    std::array<std::uint32_t, 2> words{};
    const Error error = expect_error<MismatchError>(
        [&] { member.run(CallKind::broadcast, words, words, member.rank == 2 ? 2 : 1, 1); },
        {"rank 1 passed broadcast(1 × uint32, root 3), rank 4 passed broadcast(2 × uint32"});
    EXPECT_EQ(error.ranks(), (std::vector{1, 4}));
  };
  for (const Layout& layout : layouts) on_hosts(layout, on_trio(body));
}

TEST_F(Teams, NameTheCommunicatorsRanksInAMismatchOfMessages) {
  const auto body = [](Communicator&, TeamMember& member) {
    std::array<std::uint32_t, 2> words{};
    if (member.rank == 1) member.run(CallKind::send, words, {}, 2, 2);
    if (member.rank != 2) return;
    expect_error<MismatchError>([&] { member.run(CallKind::recv, {}, words, 1, 1); },
                                {"rank 3 passed send(2 × uint32, to rank 4), "
                                 "rank 4 passed recv(1 × uint32, from rank 3)"});
  };
  for (const Layout& layout : layouts) on_hosts(layout, on_trio(body));
}

TEST_F(Teams, NameTheCommunicatorsRanksInAMismatchOfPieces) {
  const auto body = [](Communicator&, TeamMember& member) {
    std::array<std::uint32_t, 4> input{};
    std::array<std::uint32_t, 4> output{};
    const std::vector<Extent> even{{0, 1}, {1, 1}, {2, 1}};
    UnevenPieces pieces{even, even};
    if (member.rank == 1) pieces.input[2].count = 2;
    Call call = member.make(CallKind::all_to_all_uneven, input, output, 0);
    call.uneven = std::make_shared<UnevenPieces>(pieces);
    const Error error = expect_error<MismatchError>(
        [&] { member.backend->run(call); }, {"rank 3 has 2 × uint32 for rank 4, which expects 1"});
    EXPECT_EQ(error.ranks(), (std::vector{3, 4}));
  };
  for (const Layout& layout : layouts) on_hosts(layout, on_trio(body));
}

TEST_F(Teams, NameOnlyTheLateMemberAtATimeout) {
  const auto body = [](Communicator& comm, TeamMember& member) {
    if (comm.rank() == 3) return;
    comm.set_timeout(Seconds{0.3});
    const Error error =
        expect_error<TimeoutError>([&] { member.sum(1); }, {"rank 3 did not arrive"});
    EXPECT_EQ(error.ranks(), std::vector{3});
  };
  for (const Layout& layout : layouts) on_hosts(layout, on_trio(body));
}

TEST_F(Teams, NeverDeliverABufferThatItsFailedSenderHasReused) {
  constexpr std::size_t count = 1 << 16;
  for (const Layout& layout : layouts) {
    const auto is_reused = shared<std::atomic<bool>>();
    const auto is_posted = shared<std::atomic<bool>>();
    const auto body = [&](Communicator& comm, TeamMember& member) {
      const auto memory = allocate_array<std::uint32_t>(count, Device::cpu());
      const Words words(memory.get(), count);
      if (comm.rank() == 3) {
        const Call send = member.make(CallKind::send, words, {}, count, 2);
        const Request request{
            member.backend->start_group(std::array{Submission{member.backend.get(), &send}})};
        wait_until([&] { return is_posted->load(); });
        state_of(comm).monitor().fail(AbortedError("rank 3 gave up", {3}));
        member.backend->notice_failure();
        expect_error<AbortedError>([&] { request.wait(); });
        std::ranges::fill(words, 0xDEAD);
        *is_reused = true;
      } else if (comm.rank() == 4) {
        wait_until([&] { return member.backend->has_message(1); });
        *is_posted = true;
        wait_until([&] { return is_reused->load(); });
        const Error error =
            expect_error<AbortedError>([&] { member.run(CallKind::recv, {}, words, count, 1); });
        EXPECT_EQ(error.ranks(), std::vector{3});
      }
    };
    on_hosts(layout, on_trio(body));
  }
}

TEST_F(ProcessesInTeams, NameTheCommunicatorsRankAtADeath) {
  const auto body = [](Communicator& comm, TeamMember& member) {
    member.sum(1);
    if (comm.rank() == 3) raise(SIGKILL);
    const Error error = expect_error<PeerLostError>([&] { member.sum(1); }, {"rank 3 died"});
    EXPECT_EQ(error.ranks(), std::vector{3});
  };
  for (const Layout& layout : layouts) {
    std::vector<Child> children = start_on_hosts(layout, on_trio(body, 2));
    join_all(children, {3});
  }
}

}  // namespace
}  // namespace allfold::test
