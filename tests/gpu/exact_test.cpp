// The right bytes, in every placement and with every algorithm and protocol.
#include <cstring>
#include <deque>

#include "gpu/script.hpp"
#include "numeric/reference.hpp"

namespace allfold::testing {
namespace {

using Exact = GpuTest;

const std::vector<Choice> staged_choices{{},
                                         {Algorithm::one_shot, Protocol::ll},
                                         {Algorithm::two_shot, Protocol::ll},
                                         {Algorithm::one_shot, Protocol::ll128},
                                         {Algorithm::two_shot, Protocol::ll128},
                                         {Algorithm::one_shot, Protocol::simple},
                                         {Algorithm::two_shot, Protocol::simple},
                                         {Algorithm::general, Protocol::simple}};

std::vector<Choice> all_choices() {
  std::vector<Choice> choices = staged_choices;
  choices.push_back({Algorithm::one_shot, Protocol::direct});
  choices.push_back({Algorithm::two_shot, Protocol::direct});
  return choices;
}

void play(Communicator& parent, const Script& script, Choice forced, cudaStream_t stream,
          bool in_graph) {
  Communicator comm = parent.split(0, 0, gpu_options(forced));
  Player player(script, comm.rank(), stream);
  std::optional<Graph> graph;
  if (in_graph) {
    graph.emplace(stream, [&] { player.call_all(comm); });
    // Once one thread's graph waits, the others must do nothing that waits for the whole GPU.
    parent.barrier(stream);
    parent.synchronize();
    graph->launch();
  } else {
    player.call_all(comm);
  }
  player.check(comm);
  parent.barrier(stream);
}

/// Plays a script eagerly and from a graph, with each choice.
void play_everywhere(const Crowd& crowd, const std::vector<Choice>& choices, int calls,
                     std::size_t most_bytes) {
  const Script script(crowd.ranks(), calls, most_bytes);
  on_ranks(crowd, [&](Communicator& comm) {
    const OwnStream stream;
    for (const Choice forced : choices) {
      for (const bool in_graph : {false, true}) play(comm, script, forced, stream.get(), in_graph);
    }
  });
}

/// One thread makes every rank's calls, in groups of `calls_in_group` each.
void play_in_groups(const Script& script, Choice forced, std::size_t calls_in_group,
                    bool in_graph) {
  const int ranks = script.recipes[0].ranks;
  std::vector<Communicator> comms = Communicator::create_all(ranks, gpu_options(forced));
  const std::vector<OwnStream> streams(in_graph ? 1 : ranks);
  std::deque<Player> players;
  for (int rank = 0; rank < ranks; ++rank) {
    players.emplace_back(script, rank, streams[rank % streams.size()].get());
  }
  const auto make_calls = [&] {
    for (std::size_t i = 0; i < script.scenarios.size(); ++i) {
      if (i % calls_in_group == 0) group_start();
      for (int rank = 0; rank < ranks; ++rank) players[rank].call(comms[rank], i);
      if ((i + 1) % calls_in_group == 0 || i + 1 == script.scenarios.size()) group_end();
    }
  };
  if (in_graph) {
    Graph(streams[0].get(), make_calls).launch();
  } else {
    make_calls();
  }
  for (int rank = 0; rank < ranks; ++rank) players[rank].check(comms[rank]);
}

TEST_F(Exact, EveryTypeAndOperator) {
  for (const int ranks : {1, 2, 3, 4, 6, 8, 9}) {
    Script script(ranks, 0, 0);
    for (const auto [type, op] : numeric::testing::supported_pairs()) {
      script.add({.ranks = ranks, .count = 1027, .type = type, .op = op, .misaligned = ranks == 3});
    }
    play_in_groups(script, {}, 1, false);
    play_in_groups(script, {Algorithm::two_shot, Protocol::simple}, 1, false);
  }
}

TEST_F(Exact, OneThreadDrivesEveryRank) {
  for (const int ranks : {1, 2, 5, 32}) {
    const Script script(ranks, 40, 256 * kib / ranks / ranks);
    for (const Choice forced : all_choices()) play_in_groups(script, forced, 3, false);
    play_in_groups(script, {}, 7, true);
  }
}

TEST_F(Exact, Threads) { play_everywhere({.threads = 4}, all_choices(), 60, 512 * kib); }

TEST_F(Exact, ThirtyTwoThreads) {
  const Script script(32, 30, 4 * kib);
  on_ranks({.threads = 32}, [&](Communicator& comm) {
    const OwnStream stream;
    play(comm, script, {}, stream.get(), false);
  });
}

TEST_F(Exact, ThreadsOnDefaultStreams) {
  const Script script(3, 40, 64 * kib);
  on_ranks({.threads = 3}, [&](Communicator& comm) {
    play(comm, script, {}, nullptr, false);
    play(comm, script, {}, cudaStreamPerThread, false);
    play(comm, script, {Algorithm::two_shot, Protocol::ll}, nullptr, false);
  });
}

TEST_F(Exact, ManyRoundsOnFewBlocks) {
  const Variable blocks("ALLFOLD_GPU_BLOCKS", "2");
  play_everywhere({.threads = 3}, all_choices(), 30, 1024 * kib);
}

TEST_F(Exact, EpochsWrap) {
  for (const char* epoch : {"65530", "2147483640", "4294967290"}) {
    const Variable first("ALLFOLD_FIRST_EPOCH", epoch);
    play_everywhere({.threads = 2},
                    {{},
                     {Algorithm::two_shot, Protocol::ll},
                     {.protocol = Protocol::ll128},
                     {.protocol = Protocol::direct}},
                    60, 64 * kib);
  }
}

TEST_F(Exact, Processes) { play_everywhere({.processes = 4}, staged_choices, 45, 512 * kib); }

/// For compute-sanitizer, which knows only of the mappings that a kernel had at its launch.
TEST_F(Exact, ProcessesWhoseBuffersAreImportedBeforeAnyLaunch) {
  const Script script(4, 45, 512 * kib);
  on_ranks({.processes = 4}, [&](Communicator& comm) {
    const OwnStream stream;
    for (const Choice forced : staged_choices) play(comm, script, forced, stream.get(), true);
  });
}

TEST_F(Exact, ProcessesOfWhichOneHasUnregisteredBuffers) {
  const Script script(3, 45, 1024 * kib);
  on_ranks({.processes = 3}, [&](Communicator& comm) {
    const OwnStream stream;
    Player player(script, comm.rank(), stream.get());
    // A launch with two tasks makes no offer.
    Communicator other = comm.split(0, 0);
    for (std::size_t i = 0; i < script.scenarios.size(); ++i) {
      const auto both = [&] {
        player.call(comm, i);
        other.barrier(stream.get());
      };
      static_cast<int>(i % 3) == comm.rank() ? group(both) : both();
    }
    player.check(comm);
  });
}

TEST_F(Exact, ThreadsAsIfOnSeparateGpus) {
  const Variable link("ALLFOLD_GPU_LINK", "peer");
  play_everywhere({.threads = 3}, {{}, {.protocol = Protocol::ll128}}, 45, 512 * kib);
}

TEST_F(Exact, ProcessesWithSeveralThreads) {
  play_everywhere({.processes = 2, .threads = 2}, {{}}, 45, 256 * kib);
}

TEST_F(Exact, ProcessesAsIfOnSeparateGpus) {
  const Variable link("ALLFOLD_GPU_LINK", "peer");
  play_everywhere({.processes = 3}, {{}, {.protocol = Protocol::ll128}}, 45, 512 * kib);
}

TEST_F(Exact, ProcessesThroughHostMemory) {
  const Variable link("ALLFOLD_GPU_LINK", "host");
  play_everywhere({.processes = 2}, {{}}, 45, 512 * kib);
}

}  // namespace
}  // namespace allfold::testing
