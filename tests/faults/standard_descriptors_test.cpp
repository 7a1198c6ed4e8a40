// Processes that run with standard input, output or error closed.
#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <thread>

#include "support/exercises.hpp"
#include "support/ranks.hpp"
#include "util/standard_descriptors.hpp"

namespace allfold::test {
namespace {

bool is_closed(int fd) { return fcntl(fd, F_GETFD) < 0; }

TEST(StandardDescriptors, NeverLeadAnywhereAndAreClosedAgainAfterwards) {
  for (const std::vector<int>& closed : {std::vector{0}, {1}, {2}, {0, 1, 2}}) {
    const UniqueId id = UniqueId::generate_local();
    const auto writes_that_landed = shared<std::atomic<int>>();
    std::vector<Child> processes;
    processes.reserve(2);
    for (int process = 0; process < 2; ++process) {
      processes.emplace_back([&] {
        for (const int fd : closed) close(fd);
        const std::jthread logger([&](const std::stop_token& stop) {
          for (; !stop.stop_requested(); std::this_thread::yield()) {
            for (const int fd : closed) {
              if (write(fd, "a warning\n", 10) >= 0 || errno != EBADF) ++*writes_that_landed;
            }
          }
        });
        const auto early = allocate_array<int>(1, Device::cpu());
        in_parallel(2, [&](int thread) {
          Communicator comm(4, 2 * process + thread, id, cpu());
          for (unsigned round = 0; round < 10; ++round) {
            Communicator part = comm.split(0, 0);
            exercise_all_reduce(part, {100'000, round, false, Memory::allocated});
          }
          async([&] { comm.barrier(); }).wait();
          EXPECT_FALSE(live_jobs().empty());
        });
        UniqueId::generate();
        wait_until([&] { return std::ranges::all_of(closed, is_closed); });
      });
    }
    join_all(processes);
    EXPECT_EQ(*writes_that_landed, 0);
  }
}

TEST(StandardDescriptors, ThatTheProgramReopensMeanwhileStayOpen) {
  Child process([] {
    close(0);
    {
      const StandardDescriptorGuard guard;
      ASSERT_EQ(dup2(open("/dev/null", O_RDONLY), 0), 0);
    }
    EXPECT_FALSE(is_closed(0));
  });
  EXPECT_EQ(process.join(), 0);
}

}  // namespace
}  // namespace allfold::test
