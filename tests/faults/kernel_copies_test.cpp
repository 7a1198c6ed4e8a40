// Ordinary buffers that the kernel copies from one process to another, where it is allowed to.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <csignal>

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

/// From now on the system answers this process's kernel copies with a seccomp `action`.
void filter_kernel_copies(std::uint32_t action) {
  std::array<sock_filter, 4> rules{{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 0, 1),
                                    BPF_STMT(BPF_RET | BPF_K, action),
                                    BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
  const sock_fprog program{rules.size(), rules.data()};
  ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
  ASSERT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
}

Protocol protocol_of_a_gather(Communicator& comm) {
  const std::vector<int> own(1000, comm.rank());
  std::vector<int> all(own.size() * comm.size());
  comm.all_gather(own, all);
  EXPECT_EQ(all.back(), comm.size() - 1);
  return comm.last_choice().protocol;
}

class KernelCopies : public testing::Test {
 protected:
  /// Yama, for one, lets no process read its sibling.
  void SetUp() override {
    static char letter = 'x';
    const Child lender(pause);
    Child reader([&] {
      const iovec place{&letter, 1};
      _exit(process_vm_readv(lender.pid(), &place, 1, &place, 1, 0) == 1 ? 0 : 1);
    });
    if (reader.join() != 0) GTEST_SKIP() << "this system forbids process_vm_readv";
  }
};

TEST_F(KernelCopies, ServeEveryCallThatMovesData) {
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

TEST_F(KernelCopies, GiveWayToStagingIfOneRankMayNotMakeThem) {
  on_processes(3, [](Communicator& parent) {
    if (parent.rank() == 1) filter_kernel_copies(SECCOMP_RET_ERRNO | EPERM);
    Communicator comm = parent.split(0, 0, forcing(Protocol::direct));
    EXPECT_EQ(protocol_of_a_gather(comm), Protocol::simple);
    exercise_everything(comm, {100'000});
  });
}

TEST_F(KernelCopies, AreNotEvenTriedUnderTheSimpleProtocol) {
  Child sandbox([] {
    filter_kernel_copies(SECCOMP_RET_KILL_PROCESS);
    on_processes(
        2, [](Communicator& comm) { exercise_everything(comm, {300'000}); },
        forcing(Protocol::simple));
  });
  EXPECT_EQ(sandbox.join(), 0);
}

TEST_F(KernelCopies, ThatAreForbiddenLaterFailBothRanksWithAdvice) {
  on_processes(
      2,
      [](Communicator& comm) {
        std::vector<int> data(long_count);
        if (comm.rank() == 1) filter_kernel_copies(SECCOMP_RET_ERRNO | EPERM);
        expect_error<Error>([&] { comm.broadcast(data, data, 0); },
                            {"buffer of rank 0", "ALLFOLD_PROTOCOL=simple"});
      },
      forcing(Protocol::direct));
}

TEST_F(KernelCopies, FromASenderThatDiedNameIt) {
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

TEST_F(KernelCopies, FromASenderThatGaveUpAndReusedItsBufferNeverSucceedWrongly) {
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
