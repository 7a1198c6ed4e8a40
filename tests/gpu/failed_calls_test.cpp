// What a call that fails leaves behind: its output, its stream, and the count of finished calls.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>

#include "comm/submit.hpp"
#include "gpu/ranks.hpp"

namespace allfold::testing {
namespace {

using FailedCalls = GpuTest;

/// What a part's memory should be once its call has failed.
Bytes after_failure(const Part& part) {
  Bytes memory = part.memory;
  const std::size_t width = size_of(part.call.type);
  std::fill_n(&memory[part.output.offset], part.output.count * width, std::byte{0xFF});
  if (is_reduction(part.call.kind) || !part.call.in_place) return memory;
  // The rank's own piece is an input that no call would have changed.
  const Call& call = part.call;
  const bool is_in_pieces = call.kind != CallKind::broadcast && call.kind != CallKind::scatter;
  const Extent own = is_in_pieces ? call.output_piece(part.rank) : Extent{0, call.count};
  if (part.input.count == 0 || part.output.count == 0) return memory;
  const std::size_t at = part.output.offset + own.offset * width;
  std::copy_n(&part.memory[at], own.count * width, &memory[at]);
  return memory;
}

/// Rank 1 leaves with none of the calls made. Rank 0's are queued by then, or captured, or throw.
TEST_F(FailedCalls, ProcessesFillEveryOutputWithOnes) {
  on_ranks({.processes = 2}, [](Communicator& parent) {
    Communicator host = on_host(parent);
    const OwnStream stream;
    Random random(1);
    for (int round = 0; round < 12; ++round) {
      Communicator comm = parent.split(0, 0);
      std::vector<Part> parts;
      std::vector<OnDevice<std::byte>> memories;
      while (comm.rank() == 0 && parts.size() < 12) {
        const Recipe recipe = random_recipe(2, round % 2 == 0 ? 4 * kib : 512 * kib, random);
        // One call of a group throws before the other is made.
        if (recipe.kind == CallKind::send && (round % 3 == 2 || recipe.root % 2 == 0)) continue;
        parts.push_back(make_scenario(recipe, random)[0]);
        memories.emplace_back(parts.back().memory, stream.get());
      }
      const auto make_calls = [&] {
        for (std::size_t i = 0; i < parts.size(); ++i) {
          const auto call = [&] { make_call(comm, parts[i], memories[i].data(), stream.get()); };
          if (round % 3 != 2) call();
          if (round % 3 == 2) {
            EXPECT_THROW(call(), PeerLostError);
          }
        }
      };
      std::optional<Graph> graph;
      if (comm.rank() == 0) {
        comm.barrier(stream.get());
        if (round % 3 == 0) make_calls();
        if (round % 3 == 1) graph.emplace(stream.get(), make_calls).launch();
      }
      host.barrier();
      if (comm.rank() == 1) continue;
      EXPECT_THROW(comm.synchronize(), PeerLostError);
      if (round % 3 == 2) make_calls();
      for (std::size_t i = 0; i < parts.size(); ++i) {
        EXPECT_TRUE(memories[i].read() == after_failure(parts[i]))
            << "round " << round << ", " << describe(parts[i].call.signature);
      }
    }
  });
}

/// Rank 1 is to pass on what rank 0 never sends.
void forward_from_a_rank_that_leaves(Communicator& comm) {
  Communicator host = on_host(comm);
  const OwnStream stream;
  const OnDevice values(std::vector<int>(8, 5), stream.get());
  const int last = comm.size() - 1;
  if (comm.rank() == last - 1) {
    comm.recv(values, 0, stream.get());
    comm.send(values, last, stream.get());
  }
  if (comm.rank() == last) comm.recv(values, last - 1, stream.get());
  host.barrier();
  if (comm.rank() == 0) comm.destroy();
  if (comm.rank() >= last - 1) {
    EXPECT_THROW(comm.synchronize(), PeerLostError);
    EXPECT_EQ(values.read(), std::vector<int>(8, -1));
  }
  host.barrier();
}

TEST_F(FailedCalls, ProcessesPassNoFailedOutputOn) {
  on_ranks({.processes = 3}, forward_from_a_rank_that_leaves);
}

TEST_F(FailedCalls, ProcessesWithSeveralThreadsPassNoFailedOutputOn) {
  on_ranks({.processes = 2, .threads = 2}, forward_from_a_rank_that_leaves);
}

TEST_F(FailedCalls, ProcessesHoldTheStreamUntilTheFailureIsDealtWith) {
  on_ranks({.processes = 2}, [](Communicator& parent) {
    const OwnStream stream;
    std::atomic<bool> goes_on_holding = true;
    const std::vector<std::function<void(Communicator&)>> remedies{
        [](Communicator& comm) { comm.abort(); },
        [](Communicator& comm) { comm.destroy(); },
        [](Communicator& comm) { comm.hold_failed_calls(nullptr); },
        [](Communicator& comm) { EXPECT_THROW(comm.synchronize(), PeerLostError); },
        [&](Communicator& comm) { EXPECT_THROW(comm.barrier(stream.get()), PeerLostError); },
        [&](Communicator&) { goes_on_holding = false; }};
    for (std::size_t round = 0; round < remedies.size(); ++round) {
      const OnDevice values(std::vector<float>(round % 2 == 0 ? 8 : mib), stream.get());
      std::atomic<int> looks = 0;
      Communicator comm = parent.split(0, 0);
      if (comm.rank() == 1) continue;
      comm.hold_failed_calls([&](const Hold& hold) {
        EXPECT_EQ(hold.error.ranks(), std::vector{1});
        ++looks;
        return goes_on_holding.load();
      });
      comm.all_reduce(values, Op::sum, stream.get());
      while (looks < 3) std::this_thread::sleep_for(std::chrono::milliseconds{5});
      EXPECT_TRUE(comm.error());
      EXPECT_EQ(cudaStreamQuery(stream.get()), cudaErrorNotReady);
      remedies[round](comm);
      EXPECT_TRUE(std::ranges::all_of(values.read(), [](float value) { return value != value; }));
    }
  });
}

TEST_F(FailedCalls, ProcessesThatAreStuckInALaunchBehindAHeldCallGetTheFailure) {
  on_ranks({.processes = 2}, [](Communicator& comm) {
    if (comm.rank() == 1) return std::this_thread::sleep_for(std::chrono::milliseconds{300});
    const OwnStream stream;
    comm.hold_failed_calls([](const Hold&) { return true; });
    EXPECT_THROW(for (;;) comm.barrier(stream.get()), PeerLostError);
    EXPECT_CUDA(cudaStreamSynchronize(stream.get()));
  });
}

/// A rank as the API holds it, so that a test can ask its back end.
class BareRank {
 public:
  explicit BareRank(Communicator& parent) : member_(gpu_options()) {
    UniqueId id = UniqueId::generate_local();
    on_host(parent).broadcast(id.bytes, 0);
    member_.join({id, parent.size(), parent.rank()});
  }

  void call(CallKind kind, int* data, std::size_t count, int peer, cudaStream_t stream) {
    auto* bytes = reinterpret_cast<std::byte*>(data);
    Call call{.kind = kind,
              .type = DataType::int32,
              .input = kind == CallKind::recv ? nullptr : bytes,
              .output = kind == CallKind::send ? nullptr : bytes,
              .count = count,
              .in_place = kind == CallKind::all_reduce,
              .peer = peer,
              .stream = stream,
              .signature = Signature::make(kind, DataType::int32, Op::sum, peer, count)};
    member_.submit(call, {"send", {}}, {"recv", {}});
  }

  Position position() {
    member_.backend().drain();
    return member_.backend().position().value();
  }

 private:
  comm::CommunicatorState member_;
};

void count_what_finishes(Communicator& parent) {
  Communicator host = on_host(parent);
  BareRank rank(parent);
  const OwnStream stream;
  const OnDevice values(std::vector<int>(mib), stream.get());
  const auto sum = [&](std::size_t count) {
    rank.call(CallKind::all_reduce, values.data(), count, 0, stream.get());
  };
  const bool sends = parent.rank() == 0;
  const auto transfer = [&](std::size_t count) {
    rank.call(sends ? CallKind::send : CallKind::recv, values.data(), count, sends ? 1 : 0,
              stream.get());
  };
  sum(8);
  sum(mib);
  transfer(mib);
  const Graph graph(stream.get(), [&] {
    sum(mib);
    transfer(8);
  });
  host.barrier();
  for (int replay = 0; replay < 3; ++replay) graph.launch();
  Position position = rank.position();
  EXPECT_EQ(position.collectives, 5U);
  EXPECT_EQ(position.sent, (std::vector<std::uint64_t>{0, sends ? 4U : 0U}));
  EXPECT_EQ(position.received, (std::vector<std::uint64_t>{sends ? 0U : 4U, 0}));
  EXPECT_EQ(position.failed_call, 0U);
  host.barrier();

  try {
    sum(mib - parent.rank());
    sum(8);
  } catch (const MismatchError&) {
    // The second call may already know.
  }
  position = rank.position();
  EXPECT_EQ(position.collectives, 5U);
  EXPECT_EQ(position.failed_call, 6U);
  EXPECT_EQ(position.failed_collective.count, mib - parent.rank());
  host.barrier();
}

TEST_F(FailedCalls, ProcessesCountWhatFinished) { on_ranks({.processes = 2}, count_what_finishes); }
TEST_F(FailedCalls, ThreadsCountWhatFinished) { on_ranks({.threads = 2}, count_what_finishes); }

TEST_F(FailedCalls, ProcessesThatHaveFinishedMayEndAtOnce) {
  on_ranks({.processes = 3}, [](Communicator& parent) {
    const OwnStream stream;
    for (const std::size_t count : {8 * kib, 8 * mib}) {
      const OnDevice values(std::vector<int>(count, parent.rank()), stream.get());
      Communicator comm = parent.split(0, 0);
      comm.all_reduce(values, Op::sum, stream.get());
      if (comm.rank() == 0) comm.send({values.data(), 8}, 1, stream.get());
      if (comm.rank() == 1) {
        std::this_thread::sleep_for(std::chrono::milliseconds{200});
        comm.recv({values.data(), 8}, 0, stream.get());
      }
      comm.synchronize();
      comm.abort();
      EXPECT_TRUE(values.read() == std::vector<int>(count, 3));
    }
  });
}

TEST_F(FailedCalls, ProcessesFillTheOutputOfARefusedRetry) {
  on_ranks({.processes = 2}, [](Communicator& comm) {
    Communicator host = on_host(comm);
    const OwnStream stream;
    const OnDevice values(std::vector<int>(8, 5), stream.get());
    if (comm.rank() == 0) comm.send(values, 1, stream.get());
    comm.synchronize();
    host.barrier();
    comm.abort();
    Communicator rest = comm.shrink();
    if (rest.rank() == 1) {
      EXPECT_THROW(rest.recv(values, 0, stream.get()), MismatchError);
      EXPECT_EQ(values.read(), std::vector<int>(8, -1));
    }
    host.barrier();
  });
}

TEST_F(FailedCalls, ProcessesCannotSendToARankThatHasLeft) {
  on_ranks({.processes = 2}, [](Communicator& comm) {
    Communicator host = on_host(comm);
    const OnDevice values(std::vector<int>(8), nullptr);
    if (comm.rank() == 1) comm.destroy();
    host.barrier();
    if (comm.rank() == 1) return;
    expect_failure(comm, ErrorKind::peer_lost, {1}, "rank 1", [&] { comm.send(values, 1); });
  });
}

}  // namespace
}  // namespace allfold::testing
