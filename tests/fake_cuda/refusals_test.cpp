// CUDA refuses each of one rank's calls in turn. Every rank must then get the right result or an
// error that names that rank, and nothing may hang or leak.
#include <set>

#include "fake_cuda/job.hpp"
#include "util/text.hpp"

namespace allfold::fake {
namespace {

/// Runs its argument with the refusal armed, on the rank that gets one.
using Refusing = std::function<void(const std::function<void()>&)>;
using Join = std::function<Communicator()>;

struct Sweep {
  Machine machine = Machine::of(2, nvlink);
  Drivers drivers = Drivers::processes;
  int victim = 1;
  Options options{};
  /// Whether each rank is a host of its own.
  bool spans_hosts = false;
  /// Functions that it must reach, which shows that it covers what it is meant to.
  std::vector<std::string> reaches;
};

void sweep(const Sweep& sweep, const std::function<void(const Join&, const Refusing&)>& body) {
  const auto refused = test::shared<std::array<char, 64>>();
  const test::ScopedVariable interface("ALLFOLD_INTERFACE", "lo");
  std::set<std::string> reached;
  for (int nth = 1; !::testing::Test::HasFailure(); ++nth) {
    SCOPED_TRACE(concat("call ", nth, " of rank ", sweep.victim, " is refused"));
    const auto shared_id = test::shared<UniqueId>();
    const auto has_id = test::shared<std::atomic<bool>>();
    *refused = {};
    const auto run_rank = [&](int rank) {
      std::optional<test::ScopedVariable> host;
      if (sweep.spans_hosts) host.emplace("ALLFOLD_HOST_ID", std::to_string(rank));
      if (rank == 0) {
        *shared_id = sweep.spans_hosts ? UniqueId::generate() : UniqueId::generate_local();
        *has_id = true;
      }
      test::wait_until([&] { return has_id->load(); });
      const UniqueId id = *shared_id;
      const auto join = [&] {
        const int ordinal = sweep.machine.one_gpu_per_process ? 0 : rank;
        const Options options = options_on(ordinal, sweep.options);
        try {
          return Communicator(2, rank, id, options);
        } catch (const CudaError&) {
          // The first call counts the GPUs before the ranks meet, so the rank can try again.
          if (nth != 1 || refused_call() != "cudaGetDeviceCount") throw;
          return Communicator(2, rank, id, options);
        }
      };
      const auto refusing = [&](const std::function<void()>& calls) {
        refuse_call(rank == sweep.victim ? nth : 0);
        const std::shared_ptr<void> disarm(nullptr, [](void*) { refuse_call(0); });
        calls();
      };
      try {
        body(join, refusing);
      } catch (const Error& error) {
        const bool is_own = rank == sweep.victim && error.ranks().empty();
        EXPECT_TRUE(is_own || error.ranks() == std::vector{sweep.victim}) << error.what();
        EXPECT_NE(error.kind(), ErrorKind::timeout) << error.what();
        EXPECT_TRUE(rank != sweep.victim || !refused_call().empty()) << error.what();
      }
      if (rank == sweep.victim) refused_call().copy(refused->data(), refused->size() - 1);
    };
    if (sweep.drivers == Drivers::processes) {
      in_processes(sweep.machine, 2, run_rank);
    } else {
      in_processes(sweep.machine, 1, [&](int) { test::in_parallel(2, run_rank); });
    }
    if (refused->front() == 0) break;
    reached.insert(refused->data());
  }
  for (const std::string& function : sweep.reaches)
    EXPECT_TRUE(reached.contains(function)) << function;
}

LocalRanks alone(Communicator comm) {
  LocalRanks ranks;
  ranks.emplace_back(std::move(comm));
  return ranks;
}

void refuse_in_set_up(const Join& join, const Refusing& refusing) {
  Communicator comm;
  try {
    refusing([&] { comm = join(); });
  } catch (const Error& error) {
    EXPECT_FALSE(error.ranks().empty()) << error.what();
    throw;
  }
  LocalRanks ranks = alone(std::move(comm));
  static_cast<void>(Sums(ranks, 256).run());
  ranks.clear();
  const int refused_binds = refused_call() == "cuMulticastBindAddr" ? 1 : 0;
  EXPECT_EQ(calls_of("cuMulticastUnbind"), calls_of("cuMulticastBindAddr") - refused_binds);
}

Machine with_multicast() {
  Machine machine = Machine::of(2, nvlink);
  machine.has_multicast = true;
  return machine;
}

TEST(ARefusal, InTheSetUpOfProcessesWithMulticast) {
  sweep({.machine = with_multicast(),
         .victim = 0,
         .options = {.relaxed = true},
         .reaches = {"cuMemCreate", "cuMemImportFromShareableHandle", "cuMulticastCreate",
                     "cuMulticastBindAddr", "cudaLaunchKernel"}},
        refuse_in_set_up);
}

// Whichever thread comes first takes some steps for both, so the sweep may skip a few calls.
TEST(ARefusal, InTheSetUpOfThreadsOnPcie) {
  sweep({.machine = Machine::of(2, pcie_link),
         .drivers = Drivers::threads,
         .reaches = {"cudaFuncGetAttributes", "cudaLaunchKernel", "cudaEventElapsedTime"}},
        refuse_in_set_up);
}

TEST(ARefusal, InTheSetUpAcrossHosts) {
  sweep({.spans_hosts = true,
         .reaches = {"cuMemCreate", "cudaHostAlloc", "cudaHostGetDevicePointer"}},
        refuse_in_set_up);
}

TEST(ARefusal, InCallsAcrossHosts) {
  sweep({.spans_hosts = true, .reaches = {"cudaLaunchKernel", "cudaEventRecord"}},
        [](const Join& join, const Refusing& refusing) {
          LocalRanks ranks = alone(join());
          const Sums sums(ranks, 40 * testing::kib);
          const std::shared_ptr<void> leave(nullptr, [&](void*) { ranks[0].comm.destroy(); });
          refusing([&] {
            sums.call();
            ranks[0].comm.synchronize();
          });
          sums.check();
        });
}

TEST(ARefusal, InASplitNamesItsOwnRankInTheParent) {
  const UniqueId id = UniqueId::generate_local();
  in_processes(Machine::of(2, nvlink), 2, [&](int rank) {
    Communicator parent(2, rank, id, test::cpu());
    // The first call counts the GPUs, before the ranks meet.
    refuse_call(rank == 1 ? 4 : 0);
    const Error error = test::expect_error<CudaError>(
        [&] { static_cast<void>(parent.split(0, 0, options_on(rank))); }, {"rank 1 failed"});
    EXPECT_EQ(error.ranks(), std::vector{1});
  });
}

TEST(ARefusal, InEagerCalls) {
  sweep({.reaches = {"cudaLaunchKernel", "cuIpcGetMemHandle", "cuMemExportToShareableHandle",
                     "cudaEventRecord"}},
        [](const Join& join, const Refusing& refusing) {
          LocalRanks ranks = alone(join());
          const Sums small(ranks, 256);
          const Sums allocated(ranks, 40 * testing::kib, Sums::Source::allocate);
          const Sums exportable(ranks, 40 * testing::kib, Sums::Source::allocate_exportable);
          // A rank that fails leaves at once, before it frees its buffers.
          const std::shared_ptr<void> leave(nullptr, [&](void*) { ranks[0].comm.destroy(); });
          refusing([&] {
            for (const Sums* sums : {&small, &allocated, &exportable}) sums->call();
            group([&] {
              small.call();
              small.call();
            });
            ranks[0].comm.synchronize();
          });
          for (const Sums* sums : {&small, &allocated, &exportable}) sums->check();
        });
}

TEST(ARefusal, InCapturedCalls) {
  sweep({.reaches = {"cudaGraphAddEventRecordNode", "cudaGraphAddDependencies",
                     "cudaGraphRetainUserObject"}},
        [](const Join& join, const Refusing& refusing) {
          LocalRanks ranks = alone(join());
          const Sums sums(ranks, 40 * testing::kib);
          const Registration registration =
              ranks[0].comm.register_buffer({sums.memory(0).get(), 1}, sums.memory(0));
          const CurrentGpu current(ranks[0].gpu());
          std::exception_ptr thrown;
          const testing::Graph graph(ranks[0].stream(), [&] {
            try {
              refusing([&] {
                sums.call();
                sums.call();
              });
            } catch (const Error&) {
              thrown = std::current_exception();
            }
          });
          if (thrown) std::rethrow_exception(thrown);
          graph.launch();
          sums.check();
        });
}

TEST(ARefusal, InSuspendAndResume) {
  sweep({.machine = with_multicast(),
         .options = {.relaxed = true},
         .reaches = {"cudaMemcpyAsync", "cuMemCreate", "cuMemMap", "cuMulticastAddDevice"}},
        [](const Join& join, const Refusing& refusing) {
          LocalRanks ranks = alone(join());
          refusing([&] {
            ranks[0].comm.suspend();
            try {
              ranks[0].comm.resume();
            } catch (const ResourceError& error) {
              EXPECT_EQ(error.ranks(), std::vector{1}) << error.what();
              ranks[0].comm.resume();
            }
          });
          static_cast<void>(Sums(ranks, 256).run());
        });
}

TEST(AGroup, ThatIsRefusedFillsTheOutputOfAFailedCommunicator) {
  in_processes(Machine::of(1, nvlink), 1, [](int) {
    LocalRanks ranks = alone(Communicator(1, 0, UniqueId::generate_local(), options_on(0)));
    Communicator destroyed(1, 0, UniqueId::generate_local(), test::cpu());
    const testing::OnDevice values(std::vector<int>(8, 5), ranks[0].stream());
    test::expect_error<UsageError>([&] {
      group([&] {
        ranks[0].comm.all_reduce(values, Op::sum, ranks[0].stream());
        destroyed.barrier();
        ranks[0].comm.abort();
        destroyed.destroy();
      });
    });
    EXPECT_EQ(values.read(), std::vector<int>(8, -1));
  });
}

}  // namespace
}  // namespace allfold::fake
