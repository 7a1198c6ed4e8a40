// Ranks on several hosts disagree, in eager calls and in replays. Every rank names both sides.
#include "gpu/hosts.hpp"

namespace allfold::testing {
namespace {

/// No rank of the second host has its own number there.
const Cluster two_of_two{"aabb"};

/// One rank's buffers and calls.
class Disputes {
 public:
  explicit Disputes(Communicator& parent) : parent_(parent) {}

  [[nodiscard]] cudaStream_t stream() const { return stream_.get(); }
  [[nodiscard]] ConstBuffer input(std::size_t count) const { return {input_.data(), count}; }
  [[nodiscard]] Buffer output(std::size_t count) const { return {output_.data(), count}; }
  void sum(Communicator& comm, std::size_t count, Op op = Op::sum) const {
    comm.all_reduce(input(count), output(count), op, stream());
  }

  /// `calls` is told whether its rank is the `odd` one. A barrier follows, from which a rank that
  /// only sends learns of it.
  void expect(int odd, const std::vector<std::string>& words,
              const std::function<void(Communicator&, bool)>& calls) const {
    for (const bool in_graph : {false, true}) {
      SCOPED_TRACE(words[0] + (in_graph ? ", in a graph" : ""));
      Communicator comm = twin_of(parent_);
      const IssuedCalls issued(in_graph, stream(), [&] {
        calls(comm, comm.rank() == odd);
        comm.barrier(stream());
      });
      expect_blamed(comm, odd, words);
    }
  }

  void expect_blamed(Communicator& comm, int odd, const std::vector<std::string>& words) const {
    const Error error = await_failure(comm, ErrorKind::mismatch, words);
    EXPECT_EQ(error.ranks().size(), 2U) << error.what();
    EXPECT_EQ(std::ranges::count(error.ranks(), odd), 1) << error.what();
    EXPECT_CUDA(cudaStreamSynchronize(stream()));
    meet();
  }

  [[nodiscard]] bool starts_with_ones(std::size_t count) const {
    std::vector<int> found = output_.read();
    found.resize(count);
    return found == std::vector<int>(count, -1);
  }

 private:
  Communicator& parent_;
  OwnStream stream_;
  OnDevice<int> input_{std::vector<int>(256 * kib, 1), stream()};
  OnDevice<int> output_{std::vector<int>(256 * kib), stream()};
};

TEST_P(GpusAcrossHosts, MismatchedCountsAndOperators) {
  on_hosts(two_of_two, [](Communicator& parent) {
    const Disputes own(parent);
    own.expect(3, {"rank 3 passed all_reduce(998 × int32, sum)", "all_reduce(1000 × "},
               [&](Communicator& comm, bool odd) { own.sum(comm, odd ? 998 : 1000); });
    own.expect(0, {"rank 0 passed all_reduce(0 × ", "all_reduce(262144 × "},
               [&](Communicator& comm, bool odd) { own.sum(comm, odd ? 0 : 256 * kib); });
    // The ranks of each host agree with each other.
    Communicator comm = twin_of(parent);
    const IssuedCalls calls(false, own.stream(),
                            [&] { own.sum(comm, 5000, comm.rank() < 2 ? Op::sum : Op::max); });
    await_failure(comm, ErrorKind::mismatch, {"int32, sum)", "int32, max)"});
    EXPECT_TRUE(own.starts_with_ones(5000));
    Communicator mended = comm.shrink({}, {}, {.check_retry = false});
    EXPECT_EQ(mended.size(), 4);
    expect_working(mended);
  });
}

/// Each rank is alone on its host, so only the network can tell.
TEST_P(GpusAcrossHosts, MismatchedKindsAndRoots) {
  on_hosts({"abc"}, [](Communicator& parent) {
    const Disputes own(parent);
    own.expect(
        2, {"rank 2 passed barrier()", "all_reduce(8 × "},
        [&](Communicator& comm, bool odd) { odd ? comm.barrier(own.stream()) : own.sum(comm, 8); });
    own.expect(1, {"root 1", "root 0"}, [&](Communicator& comm, bool odd) {
      comm.broadcast(own.output(8), odd ? 1 : 0, own.stream());
    });
    // Every rank waits for a peer that sends it nothing.
    own.expect(0, {"root 1", "root 0"}, [&](Communicator& comm, bool odd) {
      comm.broadcast(own.output(8), odd ? 1 : 0, own.stream());
    });
    own.expect(2, {"root 2", "root 0"}, [&](Communicator& comm, bool odd) {
      comm.reduce(own.input(50'000), own.output(50'000), Op::sum, odd ? 2 : 0, own.stream());
    });
  });
}

TEST_P(GpusAcrossHosts, MismatchedMessages) {
  on_hosts(two_of_two, [](Communicator& parent) {
    const Disputes own(parent);
    for (const int sender : {1, 2}) {
      const std::string send =
          describe(Signature::make(CallKind::send, DataType::int32, Op::sum, 3, 3));
      const std::string receive =
          describe(Signature::make(CallKind::recv, DataType::int32, Op::sum, sender, 4));
      own.expect(3,
                 {"rank " + std::to_string(sender) + " passed " + send, "rank 3 passed " + receive},
                 [&](Communicator& comm, bool odd) {
                   if (comm.rank() == sender) comm.send(own.input(3), 3, own.stream());
                   if (odd) comm.recv(own.output(4), sender, own.stream());
                 });
    }
  });
}

TEST_P(GpusAcrossHosts, MismatchedUnevenCounts) {
  on_hosts(two_of_two, [](Communicator& parent) {
    const Disputes own(parent);
    for (const int receiver : {1, 2}) {
      const std::string words =
          "rank 3 has 5 × int32 for rank " + std::to_string(receiver) + ", which expects 2";
      own.expect(3, {words}, [&](Communicator& comm, bool odd) {
        const std::vector<std::size_t> received(4, 2);
        std::vector<std::size_t> sent = received;
        if (odd) sent[receiver] = 5;
        comm.all_to_all(own.input(odd ? 11 : 8), {sent}, own.output(8), {received}, own.stream());
      });
    }
    own.expect(2, {"rank 2 passed all_gather"}, [&](Communicator& comm, bool odd) {
      const std::vector<std::size_t> counts{odd ? 1U : 3U, odd ? 3U : 1U, 2, 2};
      comm.all_gather(own.input(counts[comm.rank()]), own.output(8), {counts}, own.stream());
    });
  });
}

TEST_P(GpusAcrossHosts, MismatchedOrdersOfGraphs) {
  on_hosts({"aab"}, [](Communicator& parent) {
    const Disputes own(parent);
    for (const int odd : {1, 2}) {
      const bool is_odd = parent.rank() == odd;
      Communicator comm = twin_of(parent);
      const IssuedCalls calls(is_odd, own.stream(), [&] { own.sum(comm, 8); });
      own.expect_blamed(comm, odd, {std::to_string(odd) + " is in its captured", "in its eager"});

      // The two graphs' calls are alike, and then they wait for different peers.
      for (const int root : {0, 2}) {
        Communicator other = twin_of(parent);
        const Graph first(own.stream(), [&] { other.broadcast(own.output(8), 0, own.stream()); });
        const Graph second(own.stream(),
                           [&] { other.broadcast(own.output(8), root, own.stream()); });
        first.launch();
        other.synchronize();
        meet();
        (is_odd ? first : second).launch();
        (is_odd ? second : first).launch();
        own.expect_blamed(other, odd,
                          root == 0 ? std::vector<std::string>{"collective 1", "collective 2"}
                                    : std::vector<std::string>{"root 0", "root 2"});
        EXPECT_TRUE(parent.rank() != 1 || own.starts_with_ones(8));
      }
    }
  });
}

TEST_P(GpusAcrossHosts, MismatchedSplitAndCollective) {
  on_hosts({"aab"}, [](Communicator& parent) {
    const Disputes own(parent);
    for (const int odd : {1, 2}) {
      for (const bool in_graph : {false, true}) {
        Communicator comm = twin_of(parent);
        const bool is_odd = comm.rank() == odd;
        const IssuedCalls calls(in_graph && !is_odd, own.stream(),
                                [&] { is_odd ? void(comm.split(0, 0)) : own.sum(comm, 8); });
        own.expect_blamed(comm, odd, {std::to_string(odd) + " passed split()", "all_reduce(8 × "});
      }
    }
  });
}

}  // namespace
}  // namespace allfold::testing
