#include "support/ranks.hpp"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <thread>
#include <utility>

namespace allfold::test {
namespace {

void report_exceptions(const std::function<void()>& body) {
  try {
    body();
  } catch (const std::exception& error) {
    ADD_FAILURE() << "unexpected exception: " << error.what();
  }
}

int failures_so_far() {
  const auto& result = *testing::UnitTest::GetInstance()->current_test_info()->result();
  int failures = 0;
  for (int i = 0; i < result.total_part_count(); ++i)
    failures += result.GetTestPartResult(i).failed() ? 1 : 0;
  return failures;
}

void run_rank(int size, int rank, const UniqueId& id, const RankBody& body,
              const Options& options) {
  SCOPED_TRACE("rank " + std::to_string(rank) + " of " + std::to_string(size));
  Communicator comm(size, rank, id, options);
  body(comm);
}

}  // namespace

double now() { return Seconds{std::chrono::steady_clock::now().time_since_epoch()}.count(); }

void sleep_for(double seconds) { std::this_thread::sleep_for(Seconds{seconds}); }

void wait_until(const std::function<bool()>& condition) {
  for (const double deadline = now() + 60; !condition(); sleep_for(0.001)) {
    if (now() > deadline) throw std::runtime_error("what the test waits for never happened");
  }
}

void in_parallel(int count, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int index = 0; index < count; ++index) {
    threads.emplace_back([&, index] { report_exceptions([&] { body(index); }); });
  }
}

Child::Child(const std::function<void()>& body) : pid_((std::fflush(nullptr), fork())) {
  if (pid_ < 0) throw std::runtime_error("fork failed");
  if (pid_ > 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const int inherited = failures_so_far();
  report_exceptions(body);
  std::fflush(nullptr);
  _exit(failures_so_far() > inherited ? 1 : 0);
}

Child::Child(Child&& other) noexcept : pid_(std::exchange(other.pid_, 0)) {}

Child::~Child() {
  if (pid_ == 0) return;
  signal(SIGKILL);
  join();
}

void Child::signal(int number) const {
  if (pid_ > 0) kill(pid_, number);
}

int Child::join() {
  int status = 0;
  while (waitpid(pid_, &status, 0) < 0 && errno == EINTR) {
  }
  pid_ = 0;
  return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

std::vector<Child> start_ranks(int size, const RankBody& body, const Options& options) {
  const UniqueId id = UniqueId::generate_local();
  std::vector<Child> children;
  children.reserve(size);
  for (int rank = 0; rank < size; ++rank)
    children.emplace_back([&] { run_rank(size, rank, id, body, options); });
  return children;
}

void join_all(std::vector<Child>& children, std::initializer_list<int> except) {
  for (int index = 0; index < std::ssize(children); ++index) {
    if (std::ranges::count(except, index) > 0) continue;
    EXPECT_EQ(children[index].join(), 0) << "process " << index;
  }
}

std::string name(Placement placement) {
  constexpr std::array names{"threads", "processes", "two_threads_a_process"};
  return names.at(static_cast<std::size_t>(placement));
}

void on_ranks(Placement placement, int size, const RankBody& body, const Options& options) {
#ifdef __SANITIZE_THREAD__
  // It sees no race between processes, and lets no forked child of a threaded one start a thread.
  placement = Placement::threads;
#endif
  const UniqueId id = UniqueId::generate_local();
  const auto run_threads = [&](int first, int count) {
    in_parallel(count, [&](int index) { run_rank(size, first + index, id, body, options); });
  };
  if (placement == Placement::threads) return run_threads(0, size);
  const int each = placement == Placement::processes ? 1 : 2;
  std::vector<Child> children;
  for (int first = 0; first < size; first += each) {
    children.emplace_back([&] { run_threads(first, std::min(each, size - first)); });
  }
  join_all(children);
}

std::shared_ptr<void> map_shared(std::size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  return {memory, [bytes](void* address) { munmap(address, bytes); }};
}

ScopedVariable::ScopedVariable(const char* name, const std::string& value) : name_(name) {
  setenv(name, value.c_str(), 1);
}

ScopedVariable::~ScopedVariable() { unsetenv(name_); }

void expect_mentions(const std::string& message, const std::vector<std::string>& parts) {
  for (const std::string& part : parts) {
    EXPECT_NE(message.find(part), std::string::npos) << '"' << part << "\" is not in: " << message;
  }
}

}  // namespace allfold::test
