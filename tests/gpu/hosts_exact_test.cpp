// The right bytes across hosts, in every placement, eagerly and from graphs.
#include "gpu/hosts.hpp"
#include "gpu/script.hpp"
#include "numeric/reference.hpp"

namespace allfold::testing {
namespace {

void play_across_hosts(Communicator& comm, const Script& script, bool in_graph) {
  const OwnStream stream;
  Player player(script, comm.rank(), stream.get());
  const IssuedCalls calls(in_graph, stream.get(), [&] { player.call_all(comm); });
  comm.synchronize();
  // The threads of one process must not free memory while another's kernel waits.
  meet();
  player.check(comm);
}

void play_both_ways(Communicator& comm, const Script& script) {
  for (const bool in_graph : {false, true}) play_across_hosts(comm, script, in_graph);
}

/// Random calls, and then sums with each algorithm forced.
test::RankBody random_calls_on(int ranks, int calls, std::size_t most_bytes) {
  const auto script = std::make_shared<Script>(ranks, calls, most_bytes);
  const auto sums = std::make_shared<Script>(ranks, 0, 0);
  while (sums->recipes.size() < 8) {
    const Recipe recipe = random_recipe(ranks, most_bytes, sums->random);
    if (recipe.kind == CallKind::all_reduce) sums->add(recipe);
  }
  return [=](Communicator& comm) {
    play_both_ways(comm, *script);
    for (const Algorithm algorithm : {Algorithm::one_shot, Algorithm::two_shot}) {
      Communicator forced = twin_of(comm, {algorithm});
      play_both_ways(forced, *sums);
      EXPECT_EQ(forced.last_choice().algorithm, algorithm);
    }
  };
}

TEST_P(GpusAcrossHosts, RandomCallsOnTwoHostsOfOne) {
  on_hosts({"ab"}, random_calls_on(2, 60, 512 * kib));
}
TEST_P(GpusAcrossHosts, RandomCallsOnTwoHostsOfTwo) {
  on_hosts({"aabb"}, random_calls_on(4, 60, 256 * kib));
}
TEST_P(GpusAcrossHosts, RandomCallsOnTwoHostsOfFour) {
  on_hosts({"aaaabbbb"}, random_calls_on(8, 30, 128 * kib));
}
TEST_P(GpusAcrossHosts, RandomCallsOnThreeAndOne) {
  on_hosts({"aaab"}, random_calls_on(4, 45, 128 * kib));
}
TEST_P(GpusAcrossHosts, RandomCallsOnInterleavedHosts) {
  on_hosts({"abab"}, random_calls_on(4, 45, 128 * kib));
}
TEST_P(GpusAcrossHosts, RandomCallsOnThreeHosts) {
  on_hosts({"aabcc"}, random_calls_on(5, 45, 128 * kib));
}
/// From four hosts on, a rank passes on results that it has received.
TEST_P(GpusAcrossHosts, RandomCallsOnFiveHosts) {
  on_hosts({"aabcdee"}, random_calls_on(7, 30, 64 * kib));
}

TEST_P(GpusAcrossHosts, RandomCallsThroughHostMemory) {
  const Variable link("ALLFOLD_GPU_LINK", "host");
  const Script script(3, 30, 256 * kib);
  on_hosts({"aab"}, [&](Communicator& comm) {
    EXPECT_EQ(comm.gpu_memory_bytes(), 0U);
    play_both_ways(comm, script);
  });
}

TEST_P(GpusAcrossHosts, RandomCallsOfThreadsOnDifferentHosts) {
  // Streams that share a hardware queue would hold back each other's graphs.
  const Variable queues("CUDA_DEVICE_MAX_CONNECTIONS", "32");
  const Script script(3, 30, 256 * kib);
  on_hosts({.layout = "aab", .threads = 3},
           [&](Communicator& comm) { play_both_ways(comm, script); });
}

/// Whole vectors and a tail, and then the same at addresses that are only element-aligned.
Script sweep_of(int ranks, bool (*is_wanted)(numeric::TypeAndOp)) {
  Script script(ranks, 0, 0);
  for (const auto [type, op] : numeric::testing::supported_pairs()) {
    if (!is_wanted({type, op})) continue;
    for (const bool misaligned : {false, true})
      script.add({.ranks = ranks, .count = 1027, .type = type, .op = op, .misaligned = misaligned});
  }
  return script;
}

TEST_P(GpusAcrossHosts, EveryTypeAndOperator) {
  const Script script = sweep_of(3, [](numeric::TypeAndOp) { return true; });
  // One fold has a partial result and an input for its sources.
  on_hosts({"aab"}, [&](Communicator& comm) { play_across_hosts(comm, script, false); });
}

TEST_P(GpusAcrossHosts, SumsOfFourAndOfEightSources) {
  const auto is_float_sum = [](numeric::TypeAndOp pair) {
    return is_floating(pair.type) && (pair.op == Op::sum || pair.op == Op::premul_sum);
  };
  const Script of_nine = sweep_of(9, is_float_sum);
  const Script of_five = sweep_of(5, is_float_sum);
  on_hosts({.layout = "aaaaaaaab", .multiprocessors = 1}, [&](Communicator& comm) {
    play_across_hosts(comm, of_nine, false);
    Communicator five = comm.split(comm.rank() < 4 ? Communicator::no_color : 0, 0);
    if (five) play_across_hosts(five, of_five, false);
  });
}

TEST_P(GpusAcrossHosts, ManyRoundsOnFewBlocks) {
  const Variable blocks("ALLFOLD_GPU_BLOCKS", "2");
  Script script(3, 0, 0);
  using enum CallKind;
  for (const CallKind kind : {all_reduce, reduce, reduce_scatter_uneven, all_gather, gather,
                              scatter, broadcast, all_to_all, all_to_all_uneven, send}) {
    script.add({.kind = kind,
                .ranks = 3,
                .count = 170'003,
                .type = DataType::int64,
                .root = 2,
                .in_place = script.recipes.size() % 2 == 0});
  }
  script.add({.ranks = 3, .count = 700'001, .op = Op::avg});
  on_hosts({"aab"}, [&](Communicator& comm) { play_both_ways(comm, script); });
}

/// Each call reads what the one before wrote, and only the library orders their streams.
TEST_P(GpusAcrossHosts, ReplaysMixWithEagerCallsOnOtherStreams) {
  on_hosts({"aabb"}, [](Communicator& comm) {
    const std::array<OwnStream, 3> streams;
    std::vector<std::uint32_t> expected(100'000, 1);
    const OnDevice values(expected, streams[0].get());
    const auto sum = [&](std::size_t count, const OwnStream& stream) {
      comm.all_reduce({values.data(), count}, Op::sum, stream.get());
    };
    const Graph few(streams[0].get(), [&] { sum(8, streams[0]); });
    const Graph many(streams[1].get(), [&] { sum(100'000, streams[1]); });
    const auto expect_sum = [&](std::size_t count) {
      for (std::size_t i = 0; i < count; ++i) expected[i] *= 4;
    };
    Random random(1);
    // More calls in a round would leave only zeroes.
    for (int round = 0; round < 4; ++round) {
      for (int call = 0; call < 12; ++call) {
        const std::size_t count = std::array{8, 100'000, 1000, 50'000}[random() % 4];
        if (count == 8) few.launch();
        if (count == 100'000) many.launch();
        if (count == 1000 || count == 50'000) sum(count, streams[random() % 3]);
        expect_sum(count);
      }
      comm.synchronize();
      EXPECT_TRUE(values.read() == expected) << "round " << round;
      expected.assign(expected.size(), 1);
      values.write(expected);
    }
  });
}

TEST_P(GpusAcrossHosts, PeersReadRegisteredInputsInPlace) {
  on_hosts({"aabb"}, [](Communicator& comm) {
    constexpr std::size_t count = 256 * kib;
    const OwnStream stream;
    const std::vector<int> own(count, comm.rank() + 1);
    const OnDevice registered(own, stream.get());
    void* unregistered = nullptr;
    EXPECT_CUDA(cudaMalloc(&unregistered, count * sizeof(int)));
    copy(unregistered, own.data(), count * sizeof(int), stream.get());
    const OnDevice output(own, stream.get());
    // Bit r says whether rank r has a registered input.
    for (const unsigned ranks : {0b1111U, 0b0110U, 0b0001U, 0b0000U}) {
      const bool is_registered = (ranks >> comm.rank() & 1U) != 0;
      const int* input = is_registered ? registered.data() : static_cast<int*>(unregistered);
      const Protocol expected =
          is_registered && !is_time_sliced() ? Protocol::direct : Protocol::simple;
      const auto sum = [&] { comm.all_reduce({input, count}, output, Op::sum, stream.get()); };
      // A peer that is slow to map a buffer does not hold up the first calls, which are staged.
      for (int attempt = 0, pending = 1; pending != 0 && attempt < 100; ++attempt) {
        sum();
        const OnDevice flag(std::vector{comm.last_choice().protocol == expected ? 0 : 1},
                            stream.get());
        comm.all_reduce(flag, Op::max, stream.get());
        pending = flag.read()[0];
        comm.synchronize();
      }
      for (const bool in_graph : {false, true}) {
        output.write(own);
        const IssuedCalls calls(in_graph, stream.get(), sum);
        EXPECT_EQ(comm.last_choice().protocol, expected);
        EXPECT_TRUE(output.read() == std::vector<int>(count, 10)) << ranks;
      }
    }
    Communicator staged = twin_of(comm, {.protocol = Protocol::simple});
    for (int call = 0; call < 20; ++call) {
      staged.all_reduce(registered, output, Op::sum, stream.get());
      staged.synchronize();
      EXPECT_EQ(staged.last_choice().protocol, Protocol::simple);
    }
    comm.all_reduce({registered.data(), 1000}, Op::sum, stream.get());
    EXPECT_EQ(comm.last_choice().protocol, Protocol::simple);
    comm.synchronize();
    EXPECT_CUDA(cudaFree(unregistered));
  });
}

}  // namespace
}  // namespace allfold::testing
