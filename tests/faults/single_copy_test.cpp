// Ordinary buffers that the kernel copies from one process to another, where it is allowed to.
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <csignal>
#include <utility>

#include "faults/sandbox.hpp"
#include "support/exercises.hpp"
#include "support/ranks.hpp"

namespace allfold::test {
namespace {

constexpr std::size_t long_count = 1 << 20;

Options forcing(Protocol protocol) {
  Options options = cpu();
  options.protocol = protocol;
  return options;
}

void filter_kernel_copies(std::uint32_t action) {
  filter_system_calls({SYS_process_vm_readv}, action);
}

/// Ways in which a process may come to refuse kernel copies, from it or by it.
const std::vector<std::function<void()>> refusals{
    [] { filter_kernel_copies(SECCOMP_RET_ERRNO | EPERM); },
    [] { filter_kernel_copies(SECCOMP_RET_ERRNO | ENOSYS); }, [] { prctl(PR_SET_DUMPABLE, 0); }};

/// Root may read any process.
void give_up_root() {
  constexpr uid_t nobody = 65534;
  if (geteuid() == 0 && setuid(nobody) == 0) prctl(PR_SET_DUMPABLE, 1);
}

/// On Intel's processors these calls are long enough for kernel copies by default.
void move_long_buffers(Communicator& comm) {
  for (const std::size_t count : {70'001, 300'000}) exercise_everything(comm, {count});
}

Protocol protocol_of_a_gather(Communicator& comm) {
  const std::vector<int> own(1000, comm.rank());
  std::vector<int> all(own.size() * comm.size());
  comm.all_gather(own, all);
  EXPECT_EQ(all.back(), comm.size() - 1);
  return comm.last_choice().protocol;
}

class SingleCopy : public testing::Test {
 protected:
  /// Yama, for one, lets no process read its sibling.
  void SetUp() override {
    static char letter = 'x';
    const Child exporter(pause);
    Child reader([&] {
      const iovec place{&letter, 1};
      _exit(process_vm_readv(exporter.pid(), &place, 1, &place, 1, 0) == 1 ? 0 : 1);
    });
    if (reader.join() != 0) GTEST_SKIP() << "this system forbids process_vm_readv";
  }
};

TEST_F(SingleCopy, ServeEveryCallThatMovesData) {
  for (const int size : {2, 3}) {
    on_processes(
        size,
        [](Communicator& comm) {
          EXPECT_EQ(protocol_of_a_gather(comm), Protocol::direct);
          unsigned iteration = 0;
          for (const std::size_t count : {0, 1, 1017, 70'001, 1'100'003}) {
            for (const bool in_place : {false, true})
              exercise_everything(comm, {count, iteration++, in_place});
          }
        },
        forcing(Protocol::direct));
  }
}

TEST_F(SingleCopy, GiveWayToStagingIfOneRankMayNotMakeThem) {
  on_processes(3, [](Communicator& parent) {
    if (parent.rank() == 1) filter_kernel_copies(SECCOMP_RET_ERRNO | EPERM);
    Communicator comm = parent.split(0, 0, forcing(Protocol::direct));
    EXPECT_EQ(protocol_of_a_gather(comm), Protocol::simple);
    exercise_everything(comm, {100'000});
  });
}

TEST_F(SingleCopy, AreNotEvenTriedUnderTheSimpleProtocol) {
  Child sandbox([] {
    filter_kernel_copies(SECCOMP_RET_KILL_PROCESS);
    on_processes(
        2, [](Communicator& comm) { exercise_everything(comm, {300'000}); },
        forcing(Protocol::simple));
  });
  EXPECT_EQ(sandbox.join(), 0);
}

TEST_F(SingleCopy, AreNotTriedByDefaultUnderAFilterThatKillsHoweverLateItComes) {
  on_processes(3, [](Communicator& comm) {
    if (comm.rank() == 1) filter_kernel_copies(SECCOMP_RET_KILL_PROCESS);
    move_long_buffers(comm);
    Communicator later = comm.split(0, 0);
    move_long_buffers(later);
  });
}

TEST(Sandbox, ThatKillsForUnusualCallsIsSafeByDefault) {
  std::vector<std::uint32_t> calls = calls_that_sandboxes_forbid();
  calls.insert(calls.end(), {SYS_get_mempolicy, SYS_set_mempolicy});
  const UniqueId id = UniqueId::generate_local();
  std::vector<Child> ranks;
  ranks.reserve(2);
  for (int rank = 0; rank < 2; ++rank) {
    ranks.emplace_back([&] {
      filter_system_calls(calls, SECCOMP_RET_KILL_PROCESS);
      Communicator comm(2, rank, id, cpu());
      move_long_buffers(comm);
      async([&] { comm.barrier(); }).wait();
    });
  }
  join_all(ranks);
}

TEST_F(SingleCopy, ThatAreRefusedLaterGiveWayToStagingInEveryCall) {
  constexpr std::size_t piece = 400'003;
  // Rank 1's is in place, so a second attempt cannot use its input.
  const auto all_to_all = [](Communicator& comm) {
    std::vector<int> input(piece * comm.size());
    for (std::size_t i = 0; i < input.size(); ++i) input[i] = 8 * i + comm.rank();
    std::vector<int> apart(input.size());
    std::vector<int>& output = comm.rank() == 1 ? input : apart;
    comm.all_to_all(input, output);
    std::size_t wrong = 0;
    for (std::size_t i = 0; i < output.size(); ++i)
      wrong += std::cmp_not_equal(output[i], 8 * (comm.rank() * piece + i % piece) + i / piece);
    EXPECT_EQ(wrong, 0U);
  };
  std::vector<RankBody> calls{all_to_all};
  for (const Exercise& exercise : exercises()) {
    for (const bool in_place : {false, true})
      calls.emplace_back([=](Communicator& comm) { exercise.run(comm, {piece, 1, in_place}); });
  }
  Child user([&] {
    give_up_root();
    for (const auto& refuse : refusals) {
      for (const auto [size, odd_one] : {std::array{2, 0}, {2, 1}, {3, 1}}) {
        on_processes(size, [&, odd_one = odd_one](Communicator& parent) {
          // Each call needs a communicator that has yet to find out. The filter that is there at
          // set-up makes the ranks try, rather than notice the later one.
          filter_system_calls({}, SECCOMP_RET_ALLOW);
          std::vector<Communicator> comms(calls.size());
          for (Communicator& comm : comms) comm = parent.split(0, 0, forcing(Protocol::direct));
          EXPECT_EQ(protocol_of_a_gather(comms.front()), Protocol::direct);
          if (parent.rank() == odd_one) refuse();
          parent.barrier();
          for (std::size_t i = 0; i < calls.size(); ++i) calls[i](comms[i]);
          EXPECT_EQ(protocol_of_a_gather(comms.front()), Protocol::simple);
          exercise_everything(comms.front(), {1017});
        });
      }
    }
  });
  EXPECT_EQ(user.join(), 0);
}

TEST_F(SingleCopy, FromASenderThatDiedNameIt) {
  const auto gone = shared<std::atomic<int>>();
  auto ranks = start_ranks(
      2,
      [&](Communicator& comm) {
        std::vector<int> data(long_count);
        if (comm.rank() == 0) return comm.send(data, 1);
        wait_until([&] { return comm.has_message(0); });
        *gone = 1;
        wait_until([&] { return *gone == 2; });
        const Error error = expect_error<PeerLostError>([&] { comm.recv(data, 0); }, {"rank 0"});
        EXPECT_EQ(error.ranks(), std::vector{0});
      },
      forcing(Protocol::direct));
  wait_until([&] { return *gone == 1; });
  ranks[0].signal(SIGKILL);
  EXPECT_EQ(ranks[0].join(), -SIGKILL);
  *gone = 2;
  join_all(ranks, {0});
}

TEST_F(SingleCopy, FromASenderThatGaveUpAndReusedItsBufferNeverSucceedWrongly) {
  for (int moment = 0; moment < 20; ++moment) {
    on_processes(
        2,
        [&](Communicator& comm) {
          std::vector<int> data(4 * long_count, comm.rank() == 0 ? 7 : 0);
          comm.barrier();
          if (comm.rank() == 1) {
            try {
              comm.recv(data, 0);
              EXPECT_EQ(std::ranges::count(data, 7), std::ssize(data));
            } catch (const AbortedError& error) {
              EXPECT_EQ(error.ranks(), std::vector{0});
            }
            return;
          }
          const Request request = async([&] { comm.send(data, 1); });
          sleep_for(0.0002 * moment);
          comm.abort();
          wait_until([&] { return request.done(); });
          std::ranges::fill(data, 9);
        },
        forcing(Protocol::direct));
  }
}

}  // namespace
}  // namespace allfold::test
