// Containers, and jobs that share a host. Every namespace and mount here is the test's own.
#include <sched.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "bootstrap/identity.hpp"
#include "support/exercises.hpp"
#include "support/ranks.hpp"

namespace allfold::test {
namespace {

/// An ordinary user needs a user namespace for the others.
bool enter_namespaces(int kinds) {
  if (unshare(kinds) != 0) {
    const std::string user = "0 " + std::to_string(geteuid()) + " 1";
    const std::string group = "0 " + std::to_string(getegid()) + " 1";
    if (unshare(kinds | CLONE_NEWUSER) != 0) return false;
    std::ofstream("/proc/self/setgroups") << "deny";
    std::ofstream("/proc/self/uid_map") << user;
    std::ofstream("/proc/self/gid_map") << group;
  }
  return (kinds & CLONE_NEWNS) == 0 ||
         mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0;
}

void work_hard(Communicator& comm) {
  exercise_everything(comm, {100'000, 1});
  exercise_all_reduce(comm, {.count = 1 << 20, .memory = Memory::allocated});
}

class Namespaces : public testing::Test {
 protected:
  void SetUp() override {
    Child probe([] { _exit(enter_namespaces(CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWNET) ? 0 : 1); });
    if (probe.join() != 0) GTEST_SKIP() << "this user may not make namespaces";
  }
};

TEST_F(Namespaces, DevShmMayBeSmallFullOrReadOnly) {
  const std::vector<std::pair<const char*, unsigned long>> mounts{
      {"size=64m", 0}, {"size=1m", 0}, {"size=4k", 0}, {"size=64m", MS_RDONLY}};
  for (const auto& shm : mounts) {
    Child container([&] {
      ASSERT_TRUE(enter_namespaces(CLONE_NEWNS));
      ASSERT_EQ(mount("tmpfs", "/dev/shm", "tmpfs", shm.second, shm.first), 0);
      std::ofstream("/dev/shm/filler") << std::string(4096, 'x');
      on_processes(3, work_hard);
    });
    EXPECT_EQ(container.join(), 0) << shm.first;
  }
}

TEST_F(Namespaces, NoNetworkAndAHostnameThatDoesNotResolve) {
  Child container([] {
    ASSERT_TRUE(enter_namespaces(CLONE_NEWNET | CLONE_NEWUTS));
    const std::string_view hostname = "nowhere.invalid";
    ASSERT_EQ(sethostname(hostname.data(), hostname.size()), 0);
    on_processes(3, work_hard);
  });
  EXPECT_EQ(container.join(), 0);
}

TEST_F(Namespaces, RanksThatAreAllPid1SeeNoFalseDeathAndATrueOne) {
  const UniqueId id = UniqueId::generate_local();
  std::vector<Child> containers;
  containers.reserve(2);
  for (int rank = 0; rank < 2; ++rank) {
    containers.emplace_back([&] {
      ASSERT_TRUE(enter_namespaces(CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWIPC));
      Child init([&] {
        ASSERT_EQ(getpid(), 1);
        Communicator comm(2, rank, id, cpu());
        if (rank == 1) sleep_for(0.5);
        work_hard(comm);
        if (rank == 1) _exit(0);
        expect_error<PeerLostError>([&] { comm.barrier(); }, {"rank 1 died"});
      });
      EXPECT_EQ(init.join(), 0);
    });
  }
  join_all(containers);
}

TEST(Permissions, ARankNeedNotBeReadableByTheOthers) {
  for (const bool before_set_up : {true, false}) {
    const UniqueId id = UniqueId::generate_local();
    std::vector<Child> ranks;
    ranks.reserve(2);
    for (int rank = 0; rank < 2; ++rank) {
      ranks.emplace_back([&] {
        // Root may read anyone, so it gives that up where it can.
        constexpr uid_t nobody = 65534;
        if (geteuid() == 0 && setuid(nobody) == 0) prctl(PR_SET_DUMPABLE, 1);
        if (rank == 1 && before_set_up) prctl(PR_SET_DUMPABLE, 0);
        Communicator comm(2, rank, id, cpu());
        if (rank == 1) prctl(PR_SET_DUMPABLE, 0);
        work_hard(comm);
      });
    }
    join_all(ranks);
  }
}

TEST(OneCore, ServesSixteenRanks) {
  Child pinned([] {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
    for (const int size : {2, 16}) {
      on_processes(size, [](Communicator& comm) {
        for (unsigned i = 0; i < 300; ++i) exercise_all_reduce(comm, {16, i});
      });
    }
  });
  EXPECT_EQ(pinned.join(), 0);
}

TEST(Neighbours, AJobKilledAtAnyMomentLeavesNothingAndDisturbsNoOther) {
  const auto over = shared<std::atomic<int>>();
  auto bystanders = start_ranks(2, [&](Communicator& comm) {
    for (std::array stop{0}; stop[0] == 0; sleep_for(0.001)) {
      exercise_everything(comm, {100});
      stop[0] = *over;
      comm.all_reduce(stop, Op::max);
    }
  });
  const std::filesystem::path folder = testing::TempDir() + "allfold-" + std::to_string(getpid());
  std::filesystem::create_directory(folder);
  for (int moment = 0; moment < 20; ++moment) {
    const UniqueId id = UniqueId::generate_local();
    std::vector<Child> doomed;
    doomed.reserve(3);
    for (int rank = 0; rank < 3; ++rank) {
      doomed.emplace_back([&] {
        setenv("TMPDIR", folder.c_str(), 1);
        std::filesystem::current_path(folder);
        try {
          for (Communicator comm(3, rank, id, cpu());;) work_hard(comm);
        } catch (const PeerLostError&) {
          pause();
        }
      });
    }
    sleep_for(0.0004 * moment);
    doomed.clear();
    std::stringstream sockets;
    sockets << std::ifstream("/proc/net/unix").rdbuf();
    EXPECT_EQ(sockets.str().find(bootstrap::socket_name(id)), std::string::npos);
  }
  EXPECT_TRUE(std::filesystem::is_empty(folder));
  std::filesystem::remove_all(folder);
  for (const auto& entry : std::filesystem::directory_iterator("/dev/shm")) {
    EXPECT_FALSE(entry.path().filename().string().starts_with("allfold")) << entry;
  }
  *over = 1;
  join_all(bystanders);
}

}  // namespace
}  // namespace allfold::test
