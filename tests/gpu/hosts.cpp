#include "gpu/hosts.hpp"

#include <net/if.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <climits>
#include <csignal>
#include <cstring>
#include <sstream>

#include "util/posix.hpp"
#include "util/text.hpp"

namespace allfold::testing {
namespace {

/// Tells a process which `on_hosts` it is for, its number, and its cluster's file.
constexpr const char* place_variable = "GPU_TEST_PLACE";
constexpr unsigned rank_deadline_seconds = 120;

/// What the processes of a cluster share. It is in a file, which outlasts `exec`.
struct ClusterPage {
  UniqueId id;
  std::atomic<bool> has_id;
  int ranks;
  /// A socket in the ranks' own network namespace, or -1.
  int own_network = -1;
  bool lacks_namespaces;
  /// By rank.
  std::array<std::atomic<int>, 32> meetings;
};

ClusterPage* cluster_page = nullptr;
thread_local int cluster_rank = -1;

void map_page(int file) {
  void* page = mmap(nullptr, sizeof(ClusterPage), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (page == MAP_FAILED) throw std::bad_alloc();
  cluster_page = static_cast<ClusterPage*>(page);
}

/// The request goes to the namespace in which `socket` was made.
bool set_loopback(int socket, bool is_up) {
  ifreq request{};
  std::strcpy(request.ifr_name, "lo");
  request.ifr_flags = is_up ? IFF_UP : 0;
  return ioctl(socket, SIOCSIFFLAGS, &request) == 0;
}

bool make_own_network() {
  if (unshare(CLONE_NEWNET) != 0 && unshare(CLONE_NEWUSER | CLONE_NEWNET) != 0) return false;
  cluster_page->own_network = socket(AF_INET, SOCK_DGRAM, 0);
  return set_loopback(cluster_page->own_network, true);
}

Options cluster_options(Choice forced) {
  Options options = gpu_options(forced);
  options.timeout = std::chrono::seconds{30};
  return options;
}

void run_ranks_of(const Cluster& cluster, int process, const test::RankBody& body) {
  if (process == 0) {
    cluster_page->id = UniqueId::generate();
    cluster_page->has_id = true;
  }
  test::wait_until([] { return cluster_page->has_id.load(); });
  const int first = process * cluster.threads;
  std::vector<Communicator> comms;
  group([&] {
    for (int rank = first; rank < first + cluster.threads; ++rank) {
      const test::ScopedVariable host("ALLFOLD_HOST_ID", cluster.layout.substr(rank, 1));
      comms.emplace_back(cluster.ranks(), rank, cluster_page->id, cluster_options({}));
    }
  });
  test::in_parallel(cluster.threads, [&](int thread) {
    cluster_rank = first + thread;
    SCOPED_TRACE(concat("rank ", cluster_rank, " of ", cluster.layout));
    EXPECT_CUDA(cudaSetDevice(0));
    Communicator comm = std::move(comms[thread]);
    const std::shared_ptr<void> stop_meeting(
        nullptr, [](void*) { cluster_page->meetings[cluster_rank] = INT_MAX; });
    body(comm);
  });
}

}  // namespace

std::ostream& operator<<(std::ostream& out, GpuSharing sharing) {
  constexpr std::array names{"own_gpus", "one_gpu", "one_gpu_under_mps"};
  return out << names.at(static_cast<std::size_t>(sharing));
}

void GpusAcrossHosts::on_hosts(const Cluster& cluster, const test::RankBody& body) {
  ++clusters_;
  if (const char* place = std::getenv(place_variable)) {
    int number = 0;
    int process = 0;
    int file = -1;
    std::istringstream(place) >> number >> process >> file;
    if (number != clusters_) return;
    map_page(file);
    run_ranks_of(cluster, process, body);
    std::exit(HasFailure() ? 1 : 0);
  }

  const Descriptor file(memfd_create("cluster", 0));
  ASSERT_EQ(ftruncate(file.get(), sizeof(ClusterPage)), 0);
  map_page(file.get());
  new (cluster_page) ClusterPage{};
  cluster_page->ranks = cluster.ranks();
  // Only a process with one thread can enter a user namespace, and the test must stay outside.
  test::Child starter([&] {
    cluster_page->lacks_namespaces = cluster.has_own_network && !make_own_network();
    if (cluster_page->lacks_namespaces) return;
    std::vector<test::Child> children;
    children.reserve(cluster.processes());
    for (int process = 0; process < cluster.processes(); ++process) {
      children.emplace_back([&] {
        alarm(rank_deadline_seconds);
        const test::ScopedVariable place(place_variable,
                                         concat(clusters_, " ", process, " ", file.get()));
        enter_process(cluster, process, [&] { run_ranks_of(cluster, process, body); });
      });
    }
    for (int process = 0; process < cluster.processes(); ++process) {
      const bool is_victim = std::ranges::count(cluster.victims, process) != 0;
      EXPECT_EQ(children[process].join(), is_victim ? -SIGKILL : 0) << "process " << process;
    }
  });
  EXPECT_EQ(starter.join(), 0) << cluster.layout;
  const bool lacks_namespaces = cluster_page->lacks_namespaces;
  munmap(cluster_page, sizeof(ClusterPage));
  if (lacks_namespaces) GTEST_SKIP() << "network namespaces are forbidden";
}

void meet() {
  const std::span meetings(cluster_page->meetings.data(), cluster_page->ranks);
  const int meeting = ++meetings[cluster_rank];
  test::wait_until([&] {
    return std::ranges::all_of(meetings, [&](const auto& count) { return count >= meeting; });
  });
}

void die() {
  cluster_page->meetings[cluster_rank] = INT_MAX;
  std::fflush(nullptr);
  raise(SIGKILL);
}

void cut_network() { EXPECT_TRUE(set_loopback(cluster_page->own_network, false)); }

Communicator twin_of(Communicator& comm, Choice forced) {
  return comm.split(0, 0, cluster_options(forced));
}

IssuedCalls::IssuedCalls(bool in_graph, cudaStream_t stream, const std::function<void()>& calls) {
  const auto make_calls = [&] {
    try {
      calls();
    } catch (const Error& error) {
      EXPECT_NE(error.kind(), ErrorKind::invalid_argument) << error.what();
      EXPECT_NE(error.kind(), ErrorKind::usage) << error.what();
    }
  };
  if (in_graph) graph_.emplace(stream, make_calls);
  meet();
  in_graph ? graph_->launch() : make_calls();
}

Error await_failure(Communicator& comm, ErrorKind kind, const std::vector<std::string>& words) {
  Error error = test::expect_error<Error>([&] { comm.synchronize(); }, words);
  EXPECT_EQ(error.kind(), kind) << error.what();
  return error;
}

InPlaceSums::InPlaceSums(const Communicator& comm, std::size_t count, int buffers,
                         cudaStream_t stream)
    : rank_(comm.rank()),
      ranks_(comm.size()),
      count_(count),
      buffers_(buffers),
      stream_(stream),
      memory_(values(rank_ + 1), stream) {}

std::vector<int> InPlaceSums::values(int weight) const {
  std::vector<int> all(count_ * buffers_);
  int* value = all.data();
  for (int i = 0, end = static_cast<int>(all.size()); i < end; ++i) value[i] = weight * (i + 1);
  return all;
}

void InPlaceSums::call(Communicator& comm, int buffer) const {
  comm.all_reduce({memory_.data() + buffer * count_, count_}, Op::sum, stream_);
}

InPlaceSums::Content InPlaceSums::content(int buffer) const {
  std::vector<int> found(count_);
  copy(found.data(), memory_.data() + buffer * count_, count_ * sizeof(int), stream_);
  const int weight = ranks_ * (ranks_ + 1) / 2;
  const int* value = found.data();
  bool is_sum = true;
  bool is_all_ones = true;
  for (std::size_t i = 0; i < count_; ++i) {
    is_sum &= value[i] == weight * static_cast<int>(buffer * count_ + i + 1);
    is_all_ones &= value[i] == -1;
  }
  return is_sum ? Content::sum : is_all_ones ? Content::all_ones : Content::other;
}

void InPlaceSums::reset() const { memory_.write(values(rank_ + 1)); }

}  // namespace allfold::testing
