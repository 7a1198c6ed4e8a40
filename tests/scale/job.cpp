#include "scale/job.hpp"

#include <semaphore.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <functional>
#include <stdexcept>
#include <thread>

#include "allfold/allfold.hpp"

namespace allfold::scale {
namespace {

using Seconds = std::chrono::duration<double>;

constexpr int most_ranks = 4096;
constexpr int longest_step_seconds = 120;

double now() { return Seconds{std::chrono::steady_clock::now().time_since_epoch()}.count(); }

void require(bool holds, const std::string& complaint) {
  if (!holds) throw std::runtime_error(complaint);
}

/// What the ranks share with the process that measures them.
struct Control {
  std::array<sem_t, most_ranks> may_go_on;
  sem_t finished;
  std::atomic<bool> has_failed;
  UniqueId id;
};

/// Small whole numbers, whose sums are exact in any order.
void check_all_reduce(Communicator& comm) {
  std::vector<float> data(256);
  for (int i = 0; i < std::ssize(data); ++i) data[i] = static_cast<float>(comm.rank() + i);
  comm.all_reduce(data, Op::sum);
  const int size = comm.size();
  for (int i = 0; i < std::ssize(data); ++i) {
    const int sum = size * (size - 1) / 2 + size * i;
    require(data[i] == static_cast<float>(sum), "a sum is wrong");
  }
}

/// The rank that is late, and is then killed.
int victim_of(const JobShape& shape) { return shape.ranks / 2; }

void run_rank(const JobShape& shape, int rank, Control& control) {
  const auto next_step = [&] {
    sem_post(&control.finished);
    sem_wait(&control.may_go_on[rank]);
  };
  const auto limit = static_cast<rlim_t>(shape.descriptor_limit);
  const rlimit limits{limit, limit};
  require(setrlimit(RLIMIT_NOFILE, &limits) == 0, "could not set `ulimit -n`");
  if (shape.hosts > 1) {
    setenv("ALLFOLD_INTERFACE", "lo", 1);
    setenv("ALLFOLD_HOST_ID", std::to_string(rank * shape.hosts / shape.ranks).c_str(), 1);
  }
  if (rank == 0) control.id = shape.hosts > 1 ? UniqueId::generate() : UniqueId::generate_local();
  next_step();
  Communicator world(shape.ranks, rank, control.id,
                     {.device = Device::cpu(), .timeout = Seconds{longest_step_seconds}});
  next_step();
  Communicator half = world.split(rank % 2, rank);
  next_step();
  check_all_reduce(half);
  half.destroy();
  check_all_reduce(world);
  next_step();
  check_all_reduce(world);
  next_step();
  if (rank == victim_of(shape)) pause();
  try {
    check_all_reduce(world);
    require(false, "a call succeeded without a rank");
  } catch (const PeerLostError& error) {
    require(error.ranks() == std::vector{victim_of(shape)}, error.what());
  }
  next_step();
  Communicator survivors = world.shrink({}, {}, {.check_retry = false});
  next_step();
  require(survivors.size() == shape.ranks - 1, "shrink kept the wrong ranks");
  check_all_reduce(survivors);
  next_step();
}

/// A line of a file in /proc that counts KiB, in bytes.
std::ptrdiff_t bytes_in(const std::string& path, const std::string& field) {
  std::ifstream file(path);
  std::ptrdiff_t kib = 0;
  for (std::string word; file >> word;) {
    if (word == field) file >> kib;
  }
  return kib * 1024;
}

class Job {
 public:
  explicit Job(const JobShape& shape) {
    require(shape.ranks >= 2 && shape.ranks <= most_ranks, "there must be 2 to 4096 ranks");
    require(shape.hosts >= 1 && shape.hosts <= shape.ranks, "every host must have a rank");
    void* memory =
        mmap(nullptr, sizeof(Control), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    require(memory != MAP_FAILED, "could not map memory");
    control_ = new (memory) Control{};
    sem_init(&control_->finished, 1, 0);
    for (sem_t& each : control_->may_go_on) sem_init(&each, 1, 0);
  }
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job() {
    for (const auto& [rank, pid] : processes_) kill(pid, SIGKILL);
    for (const auto& [rank, pid] : processes_) waitpid(pid, nullptr, 0);
    munmap(control_, sizeof(Control));
  }

  void start(const JobShape& shape) {
    for (int rank = 0; rank < shape.ranks; ++rank) {
      const pid_t pid = fork();
      require(pid >= 0, "could not fork");
      if (pid == 0) become_rank(shape, rank);
      processes_.push_back({rank, pid});
    }
    await_step();
    first_memory_ = memory();
    first_descriptors_ = descriptors(processes_.back().pid);
  }

  void begin_step() const {
    for (const auto& [rank, pid] : processes_) sem_post(&control_->may_go_on[rank]);
  }

  void await_step() const {
    timespec deadline{};
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += longest_step_seconds;
    for (std::size_t count = 0; count < processes_.size(); ++count) {
      while (sem_timedwait(&control_->finished, &deadline) != 0)
        require(errno == EINTR, "a rank has hung or crashed");
      require(!control_->has_failed.load(), "a rank has failed");
    }
  }

  void step() const {
    begin_step();
    await_step();
  }

  /// Leaves it out of all later steps and measurements. Returns its pid.
  pid_t drop(int rank) {
    const pid_t pid = processes_[rank].pid;
    processes_.erase(processes_.begin() + rank);
    return pid;
  }

  StepCost measure(const char* name, const std::function<void()>& action) const {
    const double cpu_before = cpu_seconds();
    const double start = now();
    action();
    StepCost cost{name, now() - start, cpu_seconds() - cpu_before, memory() - first_memory_, 0};
    for (const auto& [rank, pid] : processes_)
      cost.descriptors = std::max(cost.descriptors, descriptors(pid) - first_descriptors_);
    return cost;
  }

 private:
  struct RankProcess {
    int rank;
    pid_t pid;
  };

  [[noreturn]] void become_rank(const JobShape& shape, int rank) const {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    try {
      run_rank(shape, rank, *control_);
    } catch (const std::exception& error) {
      if (!control_->has_failed.exchange(true))
        std::fprintf(stderr, "rank %d: %s\n", rank, error.what());
      sem_post(&control_->finished);
    }
    _exit(1);
  }

  static std::string folder_of(pid_t pid) { return "/proc/" + std::to_string(pid); }

  static int descriptors(pid_t pid) {
    return static_cast<int>(
        std::distance(std::filesystem::directory_iterator(folder_of(pid) + "/fd"), {}));
  }

  [[nodiscard]] double cpu_seconds() const {
    double sum = 0;
    for (const auto& [rank, pid] : processes_) {
      clockid_t clock{};
      timespec time{};
      if (clock_getcpuclockid(pid, &clock) == 0) clock_gettime(clock, &time);
      sum += static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
    }
    return sum;
  }

  /// A page that several ranks share counts once.
  [[nodiscard]] std::ptrdiff_t memory() const {
    std::ptrdiff_t sum = 0;
    for (const auto& [rank, pid] : processes_) {
      sum += bytes_in(folder_of(pid) + "/smaps_rollup", "Pss:") +
             bytes_in(folder_of(pid) + "/status", "VmPTE:");
    }
    return sum;
  }

  Control* control_;
  std::vector<RankProcess> processes_;
  std::ptrdiff_t first_memory_ = 0;
  int first_descriptors_ = 0;
};

}  // namespace

std::vector<StepCost> run_job(const JobShape& shape) {
  Job job(shape);
  job.start(shape);
  const auto step = [&] { job.step(); };
  const auto idle = [&] { std::this_thread::sleep_for(Seconds{shape.idle_seconds}); };
  std::vector<StepCost> costs{job.measure("set-up", step), job.measure("split", step)};
  step();
  costs.push_back(job.measure("all-reduce", step));

  job.begin_step();
  idle();
  costs.push_back(job.measure("waiting", idle));
  const pid_t victim = job.drop(victim_of(shape));
  costs.push_back(job.measure("death", [&] {
    kill(victim, SIGKILL);
    waitpid(victim, nullptr, 0);
    job.await_step();
  }));
  costs.push_back(job.measure("shrink", step));
  step();
  return costs;
}

}  // namespace allfold::scale
