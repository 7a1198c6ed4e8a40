// UCX in a process with closed standard descriptors or other threads, or in a sandbox.
#include <fcntl.h>
#include <unistd.h>

#include <thread>

#include "allfold/system.hpp"
#include "faults/sandbox.hpp"
#include "net/hosts.hpp"
#include "support/exercises.hpp"

namespace allfold::test {
namespace {

void close_standard_descriptors() {
  for (const int fd : {0, 1, 2}) close(fd);
}

TEST_F(ProcessesAcrossHosts, NoSocketTakesAStandardDescriptorThatWasClosedBeforeOrAfterSetUp) {
  for (const bool before : {true, false}) {
    const auto ready = shared<std::atomic<int>>();
    Child job([&] {
      if (before) close_standard_descriptors();
      on_hosts("abcc", [&](Communicator& comm) {
        if (!before) close_standard_descriptors();
        // Until the library has noticed the gaps, UCX could fill one with a peer's connection.
        wait_until([] {
          return std::ranges::all_of(std::array{0, 1, 2},
                                     [](int fd) { return fcntl(fd, F_GETFD) >= 0; });
        });
        ++*ready;
        wait_until([&] { return ready->load() == comm.size(); });
        exercise_everything(comm, {1000});
        for (const int fd : {0, 1, 2}) EXPECT_NE(fcntl(fd, F_GETFL) & O_PATH, 0);
      });
    });
    EXPECT_EQ(job.join(), 0) << (before ? "before" : "after");
  }
}

TEST_F(ProcessesAcrossHosts, LoadingUcxDisturbsNoThreadThatReadsTheEnvironment) {
  Child process([] {
    const auto entries_of = [](char** array) {
      std::vector<std::string> entries;
      for (; *array != nullptr; ++array) entries.emplace_back(*array);
      return entries;
    };
    // From now on the C library owns the array, and would move or free it.
    setenv("LAST", "1", 1);
    char** const array = environ;
    const std::vector<std::string> before = entries_of(array);
    std::atomic<bool> is_loaded{false};
    std::thread reader([&] {
      while (!is_loaded.load() && !HasFailure()) {
        EXPECT_NE(std::getenv("LAST"), nullptr);
        EXPECT_EQ(entries_of(array), before);
      }
    });
    ucx_info();
    is_loaded = true;
    reader.join();
    EXPECT_EQ(entries_of(environ), before);
  });
  EXPECT_EQ(process.join(), 0);
}

TEST_F(ProcessesAcrossHosts, UcxTriesNothingThatSandboxesKillFor) {
  const auto id = shared<UniqueId>();
  const auto posted = shared<std::atomic<bool>>();
  std::vector<Child> ranks;
  ranks.reserve(2);
  for (int rank = 0; rank < 2; ++rank) {
    ranks.emplace_back([&] {
      filter_system_calls(calls_that_sandboxes_forbid(), SECCOMP_RET_KILL_PROCESS);
      if (rank == 0) *id = UniqueId::generate();
      if (rank == 0) *posted = true;
      wait_until([&] { return posted->load(); });
      Communicator comm = join("ab", rank, *id, cpu(10));
      exercise_everything(comm, {100'000});
    });
  }
  join_all(ranks);
}

}  // namespace
}  // namespace allfold::test
