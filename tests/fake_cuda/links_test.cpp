// What set-up makes of links that are slow, hidden or broken.
#include <thread>

#include "fake_cuda/job.hpp"

namespace allfold::fake {
namespace {

constexpr const char* timing = "over PCIe, a test exchange took";

/// Returns the log.
std::string expect_peer_access(const Machine& machine, bool expected,
                               Drivers drivers = Drivers::processes) {
  return on_gpus(machine, {0, 1, 2}, drivers, [&](LocalRanks& ranks) {
    for (const LocalRank& rank : ranks) EXPECT_EQ(rank.comm.gpu_memory_bytes() > 0, expected);
    static_cast<void>(Sums(ranks, 40 * testing::kib).run());
  });
}

/// Only one rank's kernels are slow, so the others must learn of it.
Machine pcie_with_one_slow_link() {
  Machine machine = Machine::of(3, pcie_link);
  machine.links[2][0].gigabytes_per_second = 1;
  return machine;
}

TEST(OnPcie, AllRanksTakeWhicheverWayIsFaster) {
  for (const Drivers drivers : {Drivers::processes, Drivers::threads, Drivers::one_thread}) {
    test::expect_mentions(expect_peer_access(Machine::of(3, pcie_link), true, drivers),
                          {timing, "so the GPUs use peer access"});
    test::expect_mentions(expect_peer_access(pcie_with_one_slow_link(), false, drivers),
                          {timing, "so the GPUs use host memory"});
  }
}

TEST(OnPcie, TheVariableForcesEitherWayWithNoTiming) {
  for (const bool to_peer : {false, true}) {
    const test::ScopedVariable link("ALLFOLD_GPU_LINK", to_peer ? "peer" : "host");
    const Machine machine = to_peer ? pcie_with_one_slow_link() : Machine::of(3, pcie_link);
    EXPECT_EQ(expect_peer_access(machine, to_peer).find(timing), std::string::npos);
  }
}

TEST(SetUp, TimesNothingOnNvlinkOrOneGpuAndNeedsNvmlOnlyForHiddenGpus) {
  const auto expect_launches = [](const std::vector<int>& gpus, bool hides, int launches) {
    Machine machine = Machine::of(2, nvlink);
    machine.one_gpu_per_process = hides;
    on_gpus(machine, gpus, Drivers::processes, [&](LocalRanks&) {
      EXPECT_EQ(calls_of("cudaLaunchKernel"), launches);
      EXPECT_EQ(calls_of("nvmlInit_v2"), hides ? 1 : 0);
    });
  };
  expect_launches({0, 0}, false, 0);
  expect_launches({0, 1}, false, 1);
  expect_launches({0, 1}, true, 1);
}

TEST(HiddenGpus, CountAsPcieUnlessNvmlReportsNvlink) {
  for (const bool has_nvml : {false, true}) {
    Machine machine = Machine::of(3, has_nvml ? pcie_link : nvlink);
    machine.one_gpu_per_process = true;
    machine.has_nvml = has_nvml;
    test::expect_mentions(expect_peer_access(machine, true), {timing});
  }
}

TEST(ALinkThatDropsData, SendsAllRanksThroughHostMemory) {
  Machine machine = Machine::of(3, pcie_link);
  machine.links[1][2].fault = LinkFault::drops_data;
  test::expect_mentions(expect_peer_access(machine, false), {"failed its self-test"});
}

TEST(LogicalGpus, StayOnTheFirstRealOneAndFollowTheirMatrix) {
  const test::ScopedVariable matrix("ALLFOLD_GPU_LOGICAL", "nnp,nnp,ppn");
  Machine machine = Machine::of(2, {});
  machine.multiprocessors = 7;
  machine.has_multicast = true;
  const auto body = [](int) {
    const std::array devices{Device::cuda(0), Device::cuda(1), Device::cuda(2)};
    const Options options = options_on(0, {.relaxed = true});
    Communicator::create_all(std::span{devices}.first(2), options);
    EXPECT_EQ(calls_of("cudaLaunchKernel"), 2) << "NVLink needs only the self-test";
    EXPECT_GT(Communicator::create_all(devices, options)[2].gpu_memory_bytes(), 0U);
  };
  const test::ScopedVariable log("ALLFOLD_LOG", "info");
  test::expect_mentions(in_processes(machine, 1, body),
                        {"3 GPU ranks: separate GPUs; up to 2 blocks", "no multicast", timing});
}

TEST(LogicalGpus, NeedASquareOfKnownLetters) {
  std::string too_many(17, 'n');
  for (int row = 1; row < 17; ++row) too_many += "," + std::string(17, 'n');
  in_processes(Machine::of(1, {}), 1, [&](int) {
    for (const char* rows :
         {"2", "nn", "nn,n", "nx,xn", ",", "nn,nn,", "nn, nn", "nn nn", too_many.c_str()}) {
      const test::ScopedVariable matrix("ALLFOLD_GPU_LOGICAL", rows);
      test::expect_error<InvalidArgumentError>(
          [] {
            Communicator::create_all(std::array{Device::cuda(0), Device::cuda(1)});
          },
          {"ALLFOLD_GPU_LOGICAL", "is not a square"});
    }
  });
}

TEST(LogicalGpus, IgnoreCaseAndOuterSpacesAndAreOffIfEmpty) {
  in_processes(Machine::of(3, {}), 1, [](int) {
    for (const auto& [rows, count] : {std::pair{" NP,Pn ", 2}, {"-", 1}, {"", 3}, {" ", 3}}) {
      const test::ScopedVariable matrix("ALLFOLD_GPU_LOGICAL", rows);
      EXPECT_EQ(gpu_count(), count) << rows;
    }
  });
}

TEST(LogicalGpus, TakeTheWorseDirectionOfALink) {
  for (const auto& [rows, logged] : {std::pair{"nn,pn", timing}, {"nn,-n", "cannot map"}}) {
    const test::ScopedVariable matrix("ALLFOLD_GPU_LOGICAL", rows);
    const test::ScopedVariable log("ALLFOLD_LOG", "info");
    const auto body = [](int) {
      Communicator::create_all(std::array{Device::cuda(0), Device::cuda(1)}, options_on(0));
    };
    test::expect_mentions(in_processes(Machine::of(1, {}), 1, body), {logged});
  }
}

class ALinkThatHangs : public ::testing::TestWithParam<Drivers> {
 protected:
  /// The parent communicator is on the CPU, and `split` is to make one on the GPUs from it.
  void run(const std::function<void(Communicator& parent, const Options& options)>& split) const {
    Machine machine = Machine::of(3, pcie_link);
    machine.links[1][2].fault = LinkFault::hangs;
    machine.stall_limit_milliseconds = 60'000;
    const auto have_returned = test::shared<std::atomic<int>>();
    const UniqueId id = UniqueId::generate_local();
    const auto run_rank = [&](int rank) {
      Communicator parent(3, rank, id, test::cpu());
      split(parent, options_on(rank));
      parent.destroy();
      ++*have_returned;
      test::wait_until([&] { return *have_returned == 3; });
      // The kernel must find its memory still there.
      repair_links();
    };
    if (GetParam() == Drivers::processes) {
      in_processes(machine, 3, run_rank);
    } else {
      in_processes(machine, 1, [&](int) { test::in_parallel(3, run_rank); });
    }
  }

  static bool is_testing_links() { return calls_of("cudaStreamQuery") > 20; }
};

TEST_P(ALinkThatHangs, EndsAtTheTimeoutAndNamesTheRank) {
  const auto named = test::shared<std::atomic<int>>();
  // On a busy machine, a short timeout may pass before the ranks have come to the test.
  for (double timeout = 0.5; *named != 3 && timeout < 20; timeout *= 3) {
    *named = 0;
    run([&](Communicator& parent, Options options) {
      options.timeout = test::Seconds{timeout};
      const Error error =
          test::expect_error<TimeoutError>([&] { static_cast<void>(parent.split(0, 0, options)); });
      const std::string_view text = error.what();
      if (error.ranks() == std::vector{1} && text.find("did not finish on rank 1") != text.npos &&
          text.ends_with("ALLFOLD_GPU_LINK=host"))
        ++*named;
    });
  }
  EXPECT_EQ(*named, 3);
}

TEST_P(ALinkThatHangs, EndsWhenTheRankIsAborted) {
  run([](Communicator& parent, const Options& options) {
    const std::jthread aborter([&] {
      if (parent.rank() != 1) return;
      test::wait_until(is_testing_links);
      parent.abort();
    });
    test::expect_error<AbortedError>([&] { static_cast<void>(parent.split(0, 0, options)); });
  });
}

TEST_P(ALinkThatHangs, EndsAtCtrlC) {
  static thread_local bool is_interrupted = false;
  run([](Communicator& parent, const Options& options) {
    is_interrupted = parent.rank() == 1;
    set_interrupt_check([] {
      if (is_interrupted && is_testing_links()) throw std::domain_error("Ctrl-C");
    });
    const auto split = [&] { static_cast<void>(parent.split(0, 0, options)); };
    if (is_interrupted) {
      EXPECT_THROW(split(), std::domain_error);
    } else {
      test::expect_error<AbortedError>(split, {"rank 1 was interrupted"});
    }
  });
}

INSTANTIATE_TEST_SUITE_P(, ALinkThatHangs, ::testing::Values(Drivers::threads, Drivers::processes),
                         [](const auto& info) { return name(info.param); });

}  // namespace
}  // namespace allfold::fake
