// Starts the ranks, and turns their failures into messages and an exit status.
#include "bench/entry.hpp"

#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <new>
#include <set>
#include <system_error>
#include <thread>

#include "allfold/system.hpp"
#include "bench/sweep.hpp"
#include "util/text.hpp"

namespace allfold::bench {
namespace {

constexpr int failed = 1;
constexpr int refused = 2;

void print_error(const std::string& message) {
  std::fprintf(stderr, "allfold-bench: %s\n", message.c_str());
}

/// One rank's place in the job. Without an id, a launcher's environment supplies it.
struct JobRank {
  int size;
  int rank;
  std::optional<UniqueId> id;
};

/// Gives the calling thread, and those that it starts, an equal share of the cores. With fewer
/// cores than ranks it leaves them to the scheduler, as MPI's launchers do.
///
/// Between hosts, GPU libraries move data on threads of their own, in numbers that differ. So the
/// GPU ranks of a simulated host pool their shares.
void bind_to_cores(const BenchSettings& settings, const JobRank& self) {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  const int share = CPU_COUNT(&allowed) / self.size;
  if (share == 0) return;
  const bool pools = settings.cuda && settings.simulates_hosts;
  const auto may_use_share_of = [&](int rank) {
    return rank == self.rank ||
           (pools && rank < self.size && settings.hosts[rank] == settings.hosts[self.rank]);
  };
  for (int core = 0, position = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &allowed) && !may_use_share_of(position++ / share)) CPU_CLR(core, &allowed);
  }
  sched_setaffinity(0, sizeof allowed, &allowed);
}

/// Makes Allfold and NCCL take this process for part of `host`, with only loopback to the others.
/// The control communicator has a local id, so it still lines the ranks up through shared memory.
void simulate_host(int host) {
  const std::string id = concat("simulated-host-", host);
  for (const char* variable : {"ALLFOLD_HOST_ID", "NCCL_HOSTID"}) setenv(variable, id.c_str(), 1);
  for (const char* variable : {"ALLFOLD_INTERFACE", "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"})
    setenv(variable, "lo", 1);
  unsetenv("UCX_NET_DEVICES");
  setenv("NCCL_IB_DISABLE", "1", 1);
  // NCCL would otherwise take a network plug-in, or NVLink between hosts.
  setenv("NCCL_NET", "Socket", 1);
  setenv("NCCL_MNNVL_ENABLE", "0", 1);
}

/// Ends the process if `step` throws. Tearing down first could hang, on a kernel that spins.
template <class Step>
void or_exit(int rank, ControlComm* control, Step step) noexcept {
  try {
    try {
      step();
    } catch (const Refusal& refusal) {
      if (rank == 0) print_error(refusal.what());
      if (control != nullptr) control->barrier();
      _exit(refused);
    }
  } catch (const std::bad_alloc&) {
    std::fprintf(stderr, "allfold-bench: rank %d ran out of memory; see `ulimit -v`\n", rank);
    _exit(failed);
  } catch (const std::exception& error) {
    print_error(concat("rank ", rank, ": ", error.what()));
    _exit(failed);
  }
}

int run_rank(const BenchSettings& settings, const JobRank& self, GlooCallback gloo) {
  expect_progress("the start of the ranks", settings.timeout_seconds);
  if (settings.bind) bind_to_cores(settings, self);
  const Options options{.device = Device::cpu(),
                        .timeout = std::chrono::seconds{2 * settings.timeout_seconds},
                        .relaxed = false};
  std::optional<ControlComm> control;
  std::optional<Sweep> sweep;
  std::size_t wrong = 0;
  or_exit(self.rank, nullptr, [&] {
    control.emplace(self.id ? Communicator{self.size, self.rank, *self.id, options}
                            : Communicator::from_environment(options));
  });
  or_exit(self.rank, &*control, [&] {
    wrong = sweep.emplace(settings, *control, gloo).run();
    if (wrong > 0 && self.rank == 0) print_error(concat(wrong, " elements were wrong"));
    control->barrier();
  });
  return wrong > 0 ? failed : 0;
}

/// Runs `count` ranks, from `first` on, as threads of this process.
int run_process(const BenchSettings& settings, const JobRank& first, int count, GlooCallback gloo) {
  if (settings.simulates_hosts) simulate_host(settings.hosts[first.rank]);
  if (settings.peer == PeerKind::nccl) prepare_nccl_environment(settings, first.size);
  if (count == 1) return run_rank(settings, first, gloo);
  std::vector<int> statuses(count);
  std::vector<std::jthread> threads(count);
  for (int i = 0; i < count; ++i) {
    try {
      threads[i] = std::jthread{[&, i] {
        statuses[i] = run_rank(settings, {first.size, first.rank + i, first.id}, gloo);
      }};
    } catch (const std::exception&) {
      // Those that have started would wait for this one.
      std::fprintf(stderr,
                   "allfold-bench: could not start a thread for rank %d; "
                   "see `ulimit -u` and `ulimit -v`\n",
                   first.rank + i);
      _exit(failed);
    }
  }
  threads.clear();
  return std::ranges::max(statuses);
}

/// Waits for `children`. The first failure ends those that cannot notice it, inside a peer.
int wait_for(std::set<pid_t> children) {
  int result = 0;
  while (!children.empty()) {
    int status = 0;
    const pid_t child = wait(&status);
    if (child < 0) throw std::system_error(errno, std::generic_category(), "wait");
    if (children.erase(child) == 0 || status == 0 || result != 0) continue;
    result = WIFEXITED(status) ? WEXITSTATUS(status) : failed;
    if (WIFSIGNALED(status)) print_error(concat("a rank died: ", strsignal(WTERMSIG(status))));
    for (const pid_t other : children) kill(other, SIGKILL);
  }
  return result;
}

int fork_ranks(const BenchSettings& settings, const UniqueId& id, GlooCallback gloo) {
  const pid_t parent = getpid();
  std::set<pid_t> children;
  for (int rank = 0; rank < settings.ranks; ++rank) {
    const pid_t child = fork();
    if (child < 0) throw std::system_error(errno, std::generic_category(), "fork");
    if (child == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      if (getppid() != parent) _exit(failed);
      return run_process(settings, {settings.ranks, rank, id}, 1, gloo);
    }
    children.insert(child);
  }
  return wait_for(children);
}

int print_hosts(const BenchSettings& settings) {
  std::vector<int> hosts;
  {
    Communicator comm = Communicator::from_environment(
        {.device = Device::cpu(), .timeout = std::chrono::seconds{2 * settings.timeout_seconds}});
    for (int rank = 0; rank < comm.size(); ++rank) hosts.push_back(comm.host_of(rank));
    // The next run bootstraps at the same address, so no rank may still be in this set-up.
    comm.barrier();
  }
  JsonObject{}.add("record", "hosts").add("hosts", hosts).print();
  return 0;
}

int run(const BenchSettings& settings, GlooCallback gloo) {
  if (settings.help) return std::fputs(usage.data(), stdout) < 0 ? failed : 0;
  if (settings.find_hosts) return print_hosts(settings);
  const Launch launch = settings.ranks > 0 ? Launch{.launcher = {}, .size = settings.ranks}
                                           : find_launch().value_or(Launch{});
  std::size_t results = 0;
  for (const Series& series : plan(settings, launch.size)) results += series.size();
  if (settings.dry_run) {
    JsonObject record;
    record.add("record", "plan").add("version", version()).add("results", results);
    record.add("launcher", launch.launcher).add("ranks", launch.size).add("rank", launch.rank);
    record.print();
    return 0;
  }
  if (settings.ranks == 0) return run_process(settings, {launch.size, launch.rank, {}}, 1, gloo);
  const UniqueId id = UniqueId::generate_local();
  if (settings.threads) return run_process(settings, {launch.size, 0, id}, launch.size, gloo);
  return fork_ranks(settings, id, gloo);
}

}  // namespace

int allfold_bench_main(int argc, char** argv, GlooCallback gloo) {
  try {
    return run(parse_arguments({argv + 1, argv + argc}), gloo);
  } catch (const Refusal& refusal) {
    print_error(refusal.what());
    return refused;
  } catch (const std::bad_alloc&) {
    print_error("out of memory");
    return failed;
  } catch (const std::exception& error) {
    print_error(error.what());
    return failed;
  }
}

}  // namespace allfold::bench
