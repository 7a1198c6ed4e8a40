// RDMA, on the soft-RoCE devices that with_soft_roce.sh makes.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <fstream>

#include "net/transports.hpp"
#include "support/exercises.hpp"

namespace {

std::atomic<int> registrations{0};

template <class... Arguments>
void* register_with_verbs(const char* name, Arguments... arguments) {
  ++registrations;
  void* function = dlsym(dlopen("libibverbs.so.1", RTLD_LAZY), name);
  return reinterpret_cast<void* (*)(Arguments...)>(function)(arguments...);
}

}  // namespace

extern "C" {

[[gnu::visibility("default")]] void* ibv_reg_mr(void* domain, void* first, std::size_t bytes,
                                                int access) {
  return register_with_verbs("ibv_reg_mr", domain, first, bytes, access);
}

[[gnu::visibility("default")]] void* ibv_reg_mr_iova2(void* domain, void* first, std::size_t bytes,
                                                      std::uint64_t iova, unsigned access) {
  return register_with_verbs("ibv_reg_mr_iova2", domain, first, bytes, iova, access);
}

}  // extern "C"

namespace allfold::test {
namespace {

std::uint64_t sysfs_counter(const std::string& name) {
  std::uint64_t value = 0;
  EXPECT_TRUE(std::ifstream("/sys/class/" + name) >> value) << name;
  return value;
}

std::uint64_t rdma_packets() {
  return sysfs_counter("infiniband/rxe0/ports/1/hw_counters/rcvd_pkts");
}
std::uint64_t tcp_bytes() { return sysfs_counter("net/lo/statistics/rx_bytes"); }

class OverSoftRoce : public ProcessesWithTransports {
 protected:
  /// Short and long messages in both directions. Returns the registrations that they took.
  static int exchange(NetworkTransport& network, int rank, std::span<std::byte> memory,
                      int rounds) {
    const int before = registrations;
    for (int round = 0; round < rounds; ++round) {
      std::vector<TransportRequest> requests;
      std::span rest = memory.subspan(round);
      for (const std::size_t bytes : {8, 5000, 16 << 10, (16 << 10) + 1, 512 << 10}) {
        for (const bool sends : {true, false}) {
          std::ranges::copy(pattern(bytes, rank + round), rest.begin());
          requests.push_back(request_for(1 - rank, round % 3, sends, rest.first(bytes)));
          rest = rest.subspan(bytes);
        }
      }
      complete(network, requests);
      for (const TransportRequest& request : requests) {
        const auto expected =
            pattern(request.header.bytes, (request.sends ? rank : 1 - rank) + round);
        EXPECT_EQ(std::memcmp(request.data, expected.data(), expected.size()), 0);
      }
    }
    return registrations - before;
  }

  /// Rank 2 is killed in the midst of long calls. The others name it, and carry on.
  static void survive_a_death(Communicator& comm, int delay_in_calls) {
    std::vector<float> data(300'000, 1);
    const Error error = expect_error<PeerLostError>([&] {
      for (int call = 0;; ++call) {
        if (comm.rank() == 2 && call == delay_in_calls) {
          signal(SIGALRM, [](int) { raise(SIGKILL); });
          ualarm(1 + 3000 * delay_in_calls, 0);
        }
        comm.all_reduce(data, Op::max);
      }
    });
    EXPECT_EQ(error.ranks(), std::vector{2}) << error.what();
    Communicator rest = comm.shrink({}, {}, {.check_retry = false});
    exercise_all_reduce(rest, {100'000});
  }

  /// Each rank calls `break_rdma` first. The job must take TCP, and warn once with `cause`.
  static void expect_tcp(const std::function<void(int rank)>& break_rdma,
                         const std::string& cause) {
    const auto id = shared<UniqueId>();
    const auto posted = shared<std::atomic<bool>>();
    const std::uint64_t before = tcp_bytes();
    std::vector<Child> ranks;
    ranks.reserve(3);
    const std::string log = testing::TempDir() + "warnings";
    std::remove(log.c_str());
    for (int rank = 0; rank < 3; ++rank) {
      ranks.emplace_back([&] {
        dup2(open(log.c_str(), O_WRONLY | O_CREAT | O_APPEND, 0600), STDERR_FILENO);
        break_rdma(rank);
        if (rank == 0) *id = UniqueId::generate();
        if (rank == 0) *posted = true;
        wait_until([&] { return posted->load(); });
        Communicator comm = join("abc", rank, *id);
        Communicator same = comm.split(0, rank);
        exercise_all_reduce(same, {300'000});
        survive_a_death(comm, 1);
      });
    }
    join_all(ranks, {2});
    std::string warnings;
    std::getline(std::ifstream(log), warnings, '\0');
    const std::string first = warnings.substr(0, warnings.find('\n'));
    expect_mentions(first, {"data travels over TCP", cause});
    EXPECT_EQ(warnings, first + '\n');
    EXPECT_GT(tcp_bytes() - before, 300'000 * sizeof(float));
  }

  static void become_nobody() { ASSERT_EQ(setuid(65'534), 0); }
};

TEST_F(OverSoftRoce, RegisteredMemoryIsNeverRegisteredAgain) {
  constexpr int rounds = 40;
  const std::uint64_t packets_before = rdma_packets();
  const std::uint64_t bytes_before = tcp_bytes();
  static std::vector<std::byte> registered(2 << 20);
  on_transports(2, [](NetworkTransport& network, int rank) {
    ASSERT_TRUE(network.uses_rdma());
    network.register_memory(registered);
    // UCX's pools of buffers grow to what the traffic needs.
    exchange(network, rank, registered, 10);
    EXPECT_EQ(exchange(network, rank, registered, rounds), 0);
    std::vector<std::byte> other(registered.size());
    EXPECT_GE(exchange(network, rank, other, 3), 3);
  });
  constexpr std::uint64_t payload = 2 * rounds * (512 << 10);
  constexpr std::uint64_t most_in_a_packet = 4096;
  EXPECT_GT((rdma_packets() - packets_before) * most_in_a_packet, payload);
  EXPECT_LT(tcp_bytes() - bytes_before, payload / 100);
}

TEST_F(OverSoftRoce, RegistrationsDoNotGrowWithTheCalls) {
  on_hosts("aabb", [](Communicator& comm) {
    const auto make_calls = [&](unsigned rounds) {
      for (unsigned round = 0; round < rounds; ++round) {
        for (const std::size_t count : {10, 20'000}) exercise_everything(comm, {count, round});
      }
    };
    make_calls(1);
    const int before = registrations;
    EXPECT_GT(before, 0);
    make_calls(3);
    EXPECT_EQ(registrations, before);
  });
}

TEST_F(OverSoftRoce, ADeathAtAnyMomentIsNamedAndSurvived) {
  for (int delay = 0; delay < 4; ++delay) {
    auto ranks = start_on_hosts("abc", [&](Communicator& comm) { survive_a_death(comm, delay); });
    join_all(ranks, {2});
  }
}

TEST_F(OverSoftRoce, WithoutCudaGpuMemoryIsRefusedAndRdmaStillWorks) {
  const ScopedVariable any_distance("NCCL_NET_GDR_LEVEL", "SYS");
  const auto body = [](NetworkTransport& network, int rank) {
    std::vector<std::byte> memory(2 << 20);
    EXPECT_TRUE(network.uses_rdma());
    EXPECT_FALSE(network.register_gpu_memory(memory, std::memcpy));
    exchange(network, rank, memory, 2);
  };
  on_transports(2, body, "0000:1b:00.0");
}

TEST_F(OverSoftRoce, APortThatIsDownLeavesTcp) {
  expect_tcp([](int) { setenv("NCCL_IB_HCA", "rxe2", 1); }, "port rxe2:1 is not active (DOWN)");
}

TEST_F(OverSoftRoce, AGidThatDoesNotExistLeavesTcp) {
  expect_tcp([](int) { setenv("UCX_IB_GID_INDEX", "9", 1); }, "rxe0:1");
}

TEST_F(OverSoftRoce, ADeviceWithoutPermissionLeavesTcp) {
  const auto forbid = [](int) {
    setenv("NCCL_IB_HCA", "rxe1", 1);
    ucx_info();
    become_nobody();
  };
  expect_tcp(forbid, "/dev/infiniband/uverbs1 (Permission denied)");
}

TEST_F(OverSoftRoce, TooLittleLockedMemoryLeavesTcp) {
  const auto limit = [](int) {
    const rlimit usual{8 << 20, 8 << 20};
    ASSERT_EQ(setrlimit(RLIMIT_MEMLOCK, &usual), 0);
    ucx_info();
    become_nobody();
  };
  expect_tcp(limit, "`ulimit -l` allows 8192 KiB");
}

TEST_F(OverSoftRoce, UcxWithoutVerbsLeavesTcp) {
  expect_tcp([](int) { setenv("UCX_MODULES", "^ib,rdmacm,cuda", 1); }, "opens no RDMA transport");
}

TEST_F(OverSoftRoce, OneHostWithoutRdmaLeavesTcp) {
  const auto disable = [](int rank) { setenv("NCCL_IB_DISABLE", rank == 1 ? "1" : "0", 1); };
  expect_tcp(disable, "on rank 1, it has no RDMA device");
}

TEST_F(OverSoftRoce, DevicesThatDoNotReachEachOtherLeaveTcp) {
  const ScopedVariable limit("ALLFOLD_HEARTBEAT", "5");
  const auto separate = [](int rank) { setenv("NCCL_IB_HCA", rank == 1 ? "rxe1" : "rxe0", 1); };
  expect_tcp(separate, "a test message");
}

}  // namespace
}  // namespace allfold::test
