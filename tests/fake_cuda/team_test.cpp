// A GPU back end on some of a communicator's ranks names them by the communicator's numbers.
#include "fake_cuda/job.hpp"
#include "gpu/runtime/backend.hpp"
#include "support/internals.hpp"

namespace allfold::fake {
namespace {

/// Neither has the same number in the team as in the communicator.
const std::vector<int> members{1, 3};

/// One member of the team. Its methods take the team's numbers.
class GpuTeamMember {
 public:
  GpuTeamMember(Communicator& comm, const UniqueId& id, bool relaxed)
      : rank(comm.rank() == members[0] ? 0 : 1),
        comm_(comm),
        bootstrap({id, 2, rank}, test::Seconds{60}, [] {}) {
    health::Team team(test::state_of(comm).monitor(), members, bootstrap.processes());
    Options options = comm.options();
    options.device = Device::cuda(rank);
    options.relaxed = relaxed;
    backend = gpu::make_backend(bootstrap, std::move(team), options, {});
    const CurrentGpu current(rank);
    stream_.emplace();
    values.emplace(std::vector<int>(8, comm.rank()), stream(), rank);
  }

  [[nodiscard]] cudaStream_t stream() const { return stream_->get(); }

  Call make(CallKind kind, std::size_t count) {
    auto* data = reinterpret_cast<std::byte*>(values->data());
    Call call{.kind = kind, .type = DataType::int32, .input = data, .output = data, .count = count};
    call.in_place = !is_point_to_point(kind);
    call.stream = stream();
    call.number = ++calls_;
    if (!call.in_place) call.peer = 1 - rank;
    call.signature =
        Signature::make(kind, call.type, call.op, call.in_place ? 0 : members[call.peer], count);
    return call;
  }
  void run(const Call& call) const {
    backend->run(call);
    finish();
  }
  void finish() const {
    backend->drain();
    test::state_of(comm_).monitor().throw_if_failed();
  }

  const int rank;

 private:
  Communicator& comm_;
  std::optional<testing::OwnStream> stream_;
  std::uint64_t calls_ = 0;

 public:
  bootstrap::Bootstrap bootstrap;
  std::optional<testing::OnDevice<int>> values;
  std::unique_ptr<Backend> backend;
};

/// Runs `body` on the team, while the communicator's other ranks stay and make no call.
void on_team(const std::function<void(GpuTeamMember&)>& body, double timeout = 30) {
  Machine machine = Machine::of(2, nvlink);
  machine.has_multicast = true;
  const UniqueId id = UniqueId::generate_local();
  const UniqueId team_id = UniqueId::generate_local();
  const auto have_finished = test::shared<std::atomic<int>>();
  const auto await_members = [&] { test::wait_until([&] { return *have_finished == 2; }); };
  in_processes(machine, 4, [&](int rank) {
    Communicator comm(4, rank, id, test::cpu());
    if (std::ranges::count(members, rank) == 0) return await_members();
    GpuTeamMember member(comm, team_id, /*relaxed=*/true);
    comm.set_timeout(test::Seconds{timeout});
    body(member);
    ++*have_finished;
    await_members();
  });
}

template <class Kind>
void expect_blame(const std::vector<int>& ranks, const std::vector<std::string>& words,
                  const std::function<void()>& calls) {
  EXPECT_EQ(test::expect_error<Kind>(calls, words).ranks(), ranks);
}

TEST(AGpuTeam, RunsCollectivesAndMessages) {
  on_team([](GpuTeamMember& member) {
    member.run(member.make(CallKind::all_reduce, 4));
    member.run(member.make(member.rank == 0 ? CallKind::send : CallKind::recv, 8));
    EXPECT_EQ(member.values->read(), (std::vector{4, 4, 4, 4, 1, 1, 1, 1}));
  });
}

TEST(AGpuTeam, NamesRanksThatDisagree) {
  on_team([](GpuTeamMember& member) {
    expect_blame<MismatchError>(members, {"rank 1 passed all_reduce(4", "rank 3 passed"}, [&] {
      member.run(member.make(CallKind::all_reduce, 4 + member.rank));
    });
  });
}

TEST(AGpuTeam, NamesBothEndsOfAMessageThatDisagree) {
  on_team([](GpuTeamMember& member) {
    if (member.rank == 0) return member.backend->run(member.make(CallKind::send, 4));
    const std::string send =
        describe(Signature::make(CallKind::send, DataType::int32, Op::sum, members[1], 4));
    expect_blame<MismatchError>(members, {"rank 1 passed " + send},
                                [&] { member.run(member.make(CallKind::recv, 5)); });
  });
}

TEST(AGpuTeam, NamesRanksWhoseUnevenPiecesDisagree) {
  on_team([](GpuTeamMember& member) {
    Call call = member.make(CallKind::all_to_all_uneven, 0);
    UnevenPieces pieces{.input = {{0, 2}, {2, 2}}, .output = {{4, 2}, {6, 2}}};
    if (member.rank == 1) pieces.output[0].count = 1;
    call.uneven = std::make_shared<UnevenPieces>(pieces);
    call.in_place = false;
    expect_blame<MismatchError>(members, {"rank 1 has 2 × int32 for rank 3"}, [&] {
      member.run(call);
      member.run(member.make(CallKind::barrier, 0));
    });
  });
}

TEST(AGpuTeam, NamesRanksOfWhichOnlyOneCaptures) {
  on_team([](GpuTeamMember& member) {
    const Call call = member.make(CallKind::all_reduce, 4);
    expect_blame<MismatchError>(
        members, {"rank 1 is in its eager", "rank 3 is in its captured"}, [&] {
          if (member.rank == 0) return member.run(call);
          const CurrentGpu current(member.rank);
          testing::Graph(member.stream(), [&] { member.backend->run(call); }).launch();
          member.finish();
        });
  });
}

TEST(AGpuTeam, NamesARankThatIsLate) {
  const auto body = [](GpuTeamMember& member) {
    if (member.rank == 1) return;
    expect_blame<TimeoutError>({3}, {"rank 3"},
                               [&] { member.run(member.make(CallKind::barrier, 0)); });
  };
  on_team(body, 0.2);
}

TEST(AGpuTeam, NamesARankThatCannotResume) {
  on_team([](GpuTeamMember& member) {
    member.backend->suspend(member.bootstrap);
    refuse_call(member.rank == 1 ? 1 : 0);
    expect_blame<ResourceError>({3}, {"rank 3 could not allocate"},
                                [&] { member.backend->resume(member.bootstrap).value().raise(); });
  });
}

}  // namespace
}  // namespace allfold::fake
