// Every kind of call, on every machine, whoever drives the GPUs.
#include <numeric>

#include "fake_cuda/job.hpp"
#include "gpu/device/protocol/wait_log.hpp"
#include "gpu/script.hpp"

namespace allfold::fake {
namespace {

using testing::Graph;
using testing::kib;

/// A machine, and what the library should make of it.
struct Case {
  std::string name;
  Machine machine;
  std::vector<int> gpus;
  bool has_peer_access;
  bool has_ll128;
  /// Part of what set-up logs.
  std::string logged;
};

std::vector<int> first_gpus(int count) {
  std::vector<int> gpus(count);
  std::iota(gpus.begin(), gpus.end(), 0);
  return gpus;
}

Machine changed(Machine machine, const std::function<void(Machine&)>& change) {
  change(machine);
  return machine;
}

std::vector<Case> cases() {
  const Machine nvswitch =
      changed(Machine::of(8, nvlink), [](Machine& m) { m.has_multicast = true; });
  const Machine two_pcie_switches = changed(Machine::of(4, {}), [](Machine& m) {
    for (const int gpu : {0, 1, 2, 3}) m.links[gpu][gpu ^ 1] = pcie_link;
  });
  const Machine one_visible =
      changed(Machine::of(4, nvlink), [](Machine& m) { m.one_gpu_per_process = true; });
  const Machine containers = changed(one_visible, [](Machine& m) { m.isolates_processes = true; });
  const Machine mig = changed(Machine::of(3, {}), [](Machine& m) {
    for (GpuModel& slice : m.gpus) slice.card_uuid = 99;
    m.one_gpu_per_process = true;
  });
  const Machine old_driver = changed(nvswitch, [](Machine& m) { m.driver_version = 12000; });
  const Machine no_vmm =
      changed(Machine::of(2, nvlink), [](Machine& m) { m.has_virtual_memory = false; });
  const Machine mps = changed(Machine::of(2, nvlink), [](Machine& m) { m.under_mps = true; });
  const std::string through_host = "their data goes through host memory";
  return {{"nvlink", nvswitch, first_gpus(8), true, true, "8 GPU ranks: separate GPUs"},
          {"partial_pcie", two_pcie_switches, first_gpus(4), false, false, through_host},
          {"pcie_pair", two_pcie_switches, {3, 2}, true, false, "separate GPUs"},
          {"one_visible_gpu", one_visible, first_gpus(4), true, true, "separate GPUs"},
          {"containers", containers, first_gpus(2), false, false, through_host},
          {"mig_slices", mig, first_gpus(3), false, false, "3 GPU ranks: separate GPUs"},
          {"old_driver", old_driver, first_gpus(2), true, true, "separate GPUs"},
          {"no_virtual_memory", no_vmm, first_gpus(2), false, false, through_host},
          {"two_ranks_a_gpu", mps, {0, 0, 1, 1}, true, true, "separate GPUs"}};
}

struct Setting {
  Case expected;
  Drivers drivers;

  friend std::ostream& operator<<(std::ostream& out, const Setting& setting) {
    return out << setting.expected.name << "_" << name(setting.drivers);
  }
};

std::vector<Setting> settings() {
  std::vector<Setting> all;
  for (const Case& each : cases()) {
    all.push_back({each, Drivers::processes});
    if (each.machine.one_gpu_per_process) continue;
    all.push_back({each, Drivers::threads});
    all.push_back({each, Drivers::one_thread});
  }
  return all;
}

class OnEveryMachine : public ::testing::TestWithParam<Setting> {
 protected:
  const Case& expected = GetParam().expected;
  const int size = static_cast<int>(expected.gpus.size());

  std::string run(const std::function<void(LocalRanks&)>& body) const {
    return on_gpus(expected.machine, expected.gpus, GetParam().drivers, body);
  }
};

/// Ranks that share a GPU must not wait for all of it while another's replay waits for them.
void meet(LocalRanks& ranks) {
  together(ranks, [](LocalRank& rank, int) { rank.comm.barrier(rank.stream()); });
  for (LocalRank& rank : ranks) rank.comm.synchronize();
}

std::deque<Graph> capture(LocalRanks& ranks, const std::function<void(LocalRank&, int)>& calls) {
  std::deque<Graph> graphs;
  for (int index = 0; index < std::ssize(ranks); ++index) {
    const CurrentGpu current(ranks[index].gpu());
    graphs.emplace_back(ranks[index].stream(), [&] { calls(ranks[index], index); });
  }
  meet(ranks);
  return graphs;
}

void replay(LocalRanks& ranks, const std::deque<Graph>& graphs) {
  for (std::size_t index = 0; index < ranks.size(); ++index) {
    const CurrentGpu current(ranks[index].gpu());
    graphs[index].launch();
  }
}

TEST_P(OnEveryMachine, SetUpChoosesTheLinkAndTheProtocols) {
  const std::string log = run([&](LocalRanks& ranks) {
    EXPECT_EQ(ranks[0].comm.gpu_memory_bytes() > 0, expected.has_peer_access);
    EXPECT_EQ(Sums(ranks, 256).run(), (Choice{Algorithm::one_shot, Protocol::ll}));
    EXPECT_EQ(Sums(ranks, 64 * kib).run(), (Choice{Algorithm::two_shot, Protocol::simple}));
    std::vector<Communicator> forced(ranks.size());
    const auto force_ll128 = [&] {
      together(ranks, [&](LocalRank& rank, int index) {
        forced[index] = rank.comm.split(0, 0, {.protocol = Protocol::ll128});
      });
    };
    if (!expected.has_ll128) {
      test::expect_error<InvalidArgumentError>(force_ll128, {"joined by NVLink"});
      return;
    }
    force_ll128();
    for (std::size_t i = 0; i < ranks.size(); ++i) ranks[i].comm = std::move(forced[i]);
    EXPECT_EQ(Sums(ranks, 4 * kib).run().protocol, Protocol::ll128);
  });
  test::expect_mentions(log, {expected.logged});
}

TEST_P(OnEveryMachine, EagerGroupedAndCapturedCallsAreExact) {
  const testing::Script script(size, 12, 24 * kib / size);
  run([&](LocalRanks& ranks) {
    enum : std::uint8_t { eager, grouped, captured };
    for (const int mode : {eager, grouped, captured}) {
      std::deque<testing::Player> players;
      for (LocalRank& rank : ranks)
        players.emplace_back(script, rank.comm.rank(), rank.stream(), rank.gpu());
      const auto call_all = [&](LocalRank& rank, int index) { players[index].call_all(rank.comm); };
      for (std::size_t i = 0; mode == eager && i < script.recipes.size(); ++i)
        together(ranks, [&](LocalRank& rank, int index) { players[index].call(rank.comm, i); });
      if (mode == grouped) group([&] { together(ranks, call_all); });
      if (mode == captured) replay(ranks, capture(ranks, call_all));
      for (std::size_t i = 0; i < ranks.size(); ++i) players[i].check(ranks[i].comm);
      meet(ranks);
    }
  });
}

TEST_P(OnEveryMachine, RegisteredBuffersAreUsedInPlaceWherePeersCanReachThem) {
  using Source = Sums::Source;
  const bool in_one_process = GetParam().drivers != Drivers::processes;
  run([&](LocalRanks& ranks) {
    const auto expect_zero_copy = [&](const Sums& sums, bool is_possible) {
      EXPECT_EQ(sums.run().protocol == Protocol::direct, is_possible && expected.has_peer_access);
      meet(ranks);
    };
    // A launch for several ranks of one GPU makes no offer.
    const bool may_offer = !in_one_process || expected.gpus[0] != expected.gpus[1];
    expect_zero_copy(Sums(ranks, 40 * kib, Source::allocate_exportable), may_offer);
    // Within a process, `cudaMalloc`'s memory is out of reach until the program enables access.
    expect_zero_copy(Sums(ranks, 40 * kib, Source::allocate), !in_one_process);
    for (LocalRank& rank : ranks) {
      const CurrentGpu current(rank.gpu());
      for (const int peer : expected.gpus) cudaDeviceEnablePeerAccess(peer, 0);
    }
    const Sums sums(ranks, 40 * kib);
    expect_zero_copy(sums, false);
    std::vector<Registration> registrations;
    for (int index = 0; LocalRank & rank : ranks) {
      const std::shared_ptr<float>& memory = sums.memory(index++);
      registrations.push_back(rank.comm.register_buffer({memory.get(), 80 * kib}, memory));
    }
    expect_zero_copy(sums, may_offer);
    replay(ranks, capture(ranks, [&](LocalRank& rank, int index) { sums.call(rank, index); }));
    sums.check();
    meet(ranks);
  });
}

TEST_P(OnEveryMachine, AGraphSurvivesSuspendAndResumeAndTheRanksCanSplit) {
  run([&](LocalRanks& ranks) {
    {
      const Sums sums(ranks, 1000);
      const auto graphs = capture(ranks, [&](LocalRank& rank, int i) { sums.call(rank, i); });
      together(ranks, [](LocalRank& rank, int) { rank.comm.suspend(); });
      // Only the buffers and the heads of the wait logs are left.
      if (expected.has_peer_access) {
        EXPECT_LE(mapped_bytes(), (8000 + sizeof(protocol::WaitLogHead)) * size);
      }
      together(ranks, [](LocalRank& rank, int) { rank.comm.resume(); });
      replay(ranks, graphs);
      sums.check();
      meet(ranks);
    }
    std::vector<Communicator> halves(ranks.size());
    together(ranks, [&](LocalRank& rank, int index) {
      halves[index] = rank.comm.split(rank.comm.rank() / 2, -rank.comm.rank());
    });
    for (std::size_t i = 0; i < ranks.size(); ++i) ranks[i].comm = std::move(halves[i]);
    static_cast<void>(Sums(ranks, 1000).run());
  });
}

INSTANTIATE_TEST_SUITE_P(, OnEveryMachine, ::testing::ValuesIn(settings()),
                         ::testing::PrintToStringParamName());

class WhoeverDrives : public ::testing::TestWithParam<Drivers> {};

TEST_P(WhoeverDrives, ALongGroupStaysWithinTheLaunchQueue) {
  constexpr int calls = 1200;
  const auto all_have_launched = test::shared<std::atomic<int>>();
  on_gpus(Machine::of(2, nvlink), {0, 1}, GetParam(), [&](LocalRanks& ranks) {
    const Sums sums(ranks, 4);
    // The last rank starts only once the first has left its group, so none of that has finished.
    if (ranks[0].comm.rank() == 1) test::wait_until([&] { return *all_have_launched > 0; });
    group([&] {
      for (int call = 0; call < calls; ++call) sums.call();
    });
    ++*all_have_launched;
    sums.check();
    EXPECT_LT(longest_queue(), Machine{}.queue_entries / 2);
  });
}

TEST(OneThread, LaunchesOnItsGpusInTurnSoThatNoQueueFillsFirst) {
  const Machine machine = changed(Machine::of(4, nvlink), [](Machine& m) { m.queue_entries = 8; });
  on_gpus(machine, first_gpus(4), Drivers::one_thread, [](LocalRanks& ranks) {
    const Sums sums(ranks, 4);
    group([&] {
      for (int call = 0; call < 50; ++call) sums.call();
    });
    sums.check();
  });
}

TEST_P(WhoeverDrives, RelaxedModeUsesMulticastIfTheDriverHasIt) {
  for (const bool is_old : {false, true}) {
    Machine machine = Machine::of(8, nvlink);
    machine.has_multicast = true;
    if (is_old) machine.driver_version = 12000;
    const auto body = [&](LocalRanks& ranks) {
      const auto expect_algorithms = [&] {
        EXPECT_EQ(Sums(ranks, kib).run().algorithm,
                  is_old ? Algorithm::one_shot : Algorithm::multimem_one_shot);
        EXPECT_EQ(Sums(ranks, 40 * kib).run().algorithm,
                  is_old ? Algorithm::two_shot : Algorithm::multimem_two_shot);
      };
      expect_algorithms();
      together(ranks, [](LocalRank& rank, int) { rank.comm.suspend(); });
      together(ranks, [](LocalRank& rank, int) { rank.comm.resume(); });
      expect_algorithms();
    };
    on_gpus(machine, first_gpus(is_old ? 2 : 8), GetParam(), body, {.relaxed = true});
  }
}

TEST_P(WhoeverDrives, RanksCanShareOneGpu) {
  const testing::Script script(3, 12, 8 * kib);
  const std::string log =
      on_gpus(Machine::of(1, {}), {0, 0, 0}, GetParam(), [&](LocalRanks& ranks) {
        std::deque<testing::Player> players;
        for (LocalRank& rank : ranks) players.emplace_back(script, rank.comm.rank(), rank.stream());
        together(ranks, [&](LocalRank& rank, int index) { players[index].call_all(rank.comm); });
        for (std::size_t i = 0; i < ranks.size(); ++i) players[i].check(ranks[i].comm);
      });
  test::expect_mentions(
      log, {GetParam() == Drivers::processes ? "MPS would be faster" : "one process on one GPU"});
}

INSTANTIATE_TEST_SUITE_P(, WhoeverDrives,
                         ::testing::Values(Drivers::threads, Drivers::one_thread,
                                           Drivers::processes),
                         [](const auto& info) { return name(info.param); });

TEST(ADriverThatIsTooOld, IsAnErrorWithItsReason) {
  const Machine machine =
      changed(Machine::of(2, nvlink), [](Machine& m) { m.driver_version = 11040; });
  in_processes(machine, 1, [](int) {
    test::expect_error<CudaError>([] { Communicator::create_all(2); }, {"version is insufficient"});
  });
}

}  // namespace
}  // namespace allfold::fake
