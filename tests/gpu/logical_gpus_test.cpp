// Several logical GPUs on one real one, with full, partial and no peer access. They share a
// context, so no rank may allocate or free while another's kernel waits for it.
#include <deque>

#include "gpu/script.hpp"

namespace allfold::testing {
namespace {

constexpr int logical_gpus = 4;

struct PeerMatrix {
  const char* name;
  const char* rows;
  /// Over PCIe, timing decides.
  std::optional<bool> uses_gpu_memory;

  friend std::ostream& operator<<(std::ostream& out, const PeerMatrix& matrix) {
    return out << matrix.name;
  }
};

/// The ranks are always in new processes, since CUDA reads its variables only once.
class LogicalGpus : public GpuTest, public ::testing::WithParamInterface<PeerMatrix> {
 protected:
  /// Plays the script on this thread's ranks, eagerly and then from a graph for each.
  void play(std::span<Communicator> comms, const std::function<void()>& meet) const {
    for (const Communicator& comm : comms) {
      EXPECT_EQ(comm.device(), Device::cuda(comm.rank()));
      if (const std::optional<bool> expected = GetParam().uses_gpu_memory) {
        EXPECT_EQ(comm.gpu_memory_bytes() > 0, *expected);
      }
    }
    const std::vector<OwnStream> streams(comms.size());
    for (const bool in_graphs : {false, true}) {
      std::deque<Player> players;
      std::deque<Graph> graphs;
      for (std::size_t i = 0; i < comms.size(); ++i) {
        players.emplace_back(script_, comms[i].rank(), streams[i].get(), comms[i].rank());
        if (in_graphs)
          graphs.emplace_back(streams[i].get(), [&] { players[i].call_all(comms[i]); });
      }
      meet();
      for (const Graph& graph : graphs) graph.launch();
      for (std::size_t call = 0; !in_graphs && call < script_.recipes.size(); ++call) {
        group([&] {
          for (std::size_t i = 0; i < comms.size(); ++i) players[i].call(comms[i], call);
        });
      }
      for (Communicator& comm : comms) comm.synchronize();
      meet();
      for (std::size_t i = 0; i < comms.size(); ++i) players[i].check(comms[i]);
    }
  }

  void play_on(const Crowd& crowd) const {
    on_ranks(crowd, [&](Communicator& comm) {
      Communicator on_cpu = on_host(comm);
      play({&comm, 1}, [&] { on_cpu.barrier(); });
    });
  }

 private:
  const Variable matrix_{"ALLFOLD_GPU_LOGICAL", GetParam().rows};
  const Script script_{logical_gpus, 24, 128 * kib};
};

/// Streams that share a hardware queue would hold back each other's kernels. MPS has too few for
/// several processes to ask for this many.
Variable many_queues() { return {"CUDA_DEVICE_MAX_CONNECTIONS", "32"}; }

TEST_P(LogicalGpus, OneThreadDrivesAll) {
  const Variable queues = many_queues();
  on_ranks({.processes = 1}, [&](Communicator& /*alone*/) {
    ASSERT_EQ(gpu_count(), logical_gpus);
    std::vector<Device> devices;
    for (int gpu = 0; gpu < logical_gpus; ++gpu) {
      devices.push_back(Device::cuda(gpu));
      const std::string_view row(GetParam().rows + gpu * (logical_gpus + 1), logical_gpus);
      EXPECT_EQ(std::ssize(gpu_info(gpu).peers), logical_gpus - 1 - std::ranges::count(row, '-'));
    }
    std::vector<Communicator> comms = Communicator::create_all(devices, gpu_options());
    play(comms, [] {});
  });
}

TEST_P(LogicalGpus, Threads) {
  const Variable queues = many_queues();
  play_on({.processes = 1, .threads = logical_gpus, .own_gpus = true});
}

TEST_P(LogicalGpus, Processes) { play_on({.processes = logical_gpus, .own_gpus = true}); }

INSTANTIATE_TEST_SUITE_P(, LogicalGpus,
                         ::testing::Values(PeerMatrix{"nvlink", "nnnn,nnnn,nnnn,nnnn", true},
                                           PeerMatrix{"pcie", "nppp,pnpp,ppnp,pppn", std::nullopt},
                                           PeerMatrix{"partial", "np--,pn--,--np,--pn", false},
                                           PeerMatrix{"none", "n---,-n--,--n-,---n", false}),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace allfold::testing
