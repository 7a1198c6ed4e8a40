// Reductions over parts on GPUs. The CPU's results for all parts on one rank are the reference.
#include <deque>
#include <numeric>

#include "gpu/hosts.hpp"

namespace allfold::testing {
namespace {

/// Floats of many magnitudes in, and bfloat16 out.
class PartsCall {
 public:
  enum class Kind : std::uint8_t { all_reduce, reduce, reduce_scatter, accumulated };

  PartsCall(Communicator& comm, Kind kind, std::vector<int> counts, std::size_t count,
            cudaStream_t stream)
      : comm_(comm),
        kind_(kind),
        counts_(std::move(counts)),
        length_(count * (kind == Kind::reduce_scatter ? comm.size() : 1)),
        stream_(stream),
        input_(values(std::reduce(counts_.begin(), counts_.begin() + comm.rank()),
                      counts_[comm.rank()]),
               stream),
        output_(std::vector<std::uint16_t>(count), stream) {
    if (kind == Kind::accumulated)
      accumulator_.emplace(comm, Parts{counts_}, count, DataType::float32, Op::avg);
  }

  void call() {
    const ConstBuffer send{input_.data(), input_.size()};
    const Buffer recv{output_.data(), output_.size(), DataType::bfloat16};
    const Parts parts{counts_};
    switch (kind_) {
      case Kind::all_reduce: return comm_.all_reduce(send, parts, recv, Op::avg, stream_);
      case Kind::reduce: return comm_.reduce(send, parts, recv, Op::avg, 0, stream_);
      case Kind::reduce_scatter: return comm_.reduce_scatter(send, parts, recv, Op::avg, stream_);
      case Kind::accumulated: break;
    }
    for (int part = 0; part < counts_[comm_.rank()]; ++part)
      accumulator_.value().add({input_.data() + part * length_, length_}, stream_);
    accumulator_.value().all_reduce(recv, stream_);
  }

  /// These two wait for the stream, and clear the output.
  [[nodiscard]] bool is_right() const {
    std::vector<std::uint16_t> expected(length_);
    const std::array total{std::reduce(counts_.begin(), counts_.end())};
    if (kind_ != Kind::reduce || comm_.rank() == 0) {
      Communicator::create_all(1, test::cpu())[0].all_reduce(
          values(0, total[0]), Parts{total}, {expected.data(), length_, DataType::bfloat16},
          Op::avg);
    }
    const std::size_t first = kind_ == Kind::reduce_scatter ? comm_.rank() * output_.size() : 0;
    return std::ranges::equal(take_output(), std::span{expected}.subspan(first, output_.size()));
  }
  [[nodiscard]] bool is_filled() const {
    return take_output() == std::vector<std::uint16_t>(output_.size(), 0xFFFF);
  }

 private:
  [[nodiscard]] std::vector<float> values(int first, int parts) const {
    std::vector<float> all(parts * length_);
    for (std::size_t i = 0; i < all.size(); ++i) {
      const std::uint64_t word = (first * length_ + i + 1) * 0x9E37'79B9'7F4A'7C15 >> 40U;
      all[i] = word % 3 == 0 ? (word % 2 == 0 ? 1e8F : -1e8F) : static_cast<float>(word % 7);
    }
    return all;
  }

  [[nodiscard]] std::vector<std::uint16_t> take_output() const {
    std::vector<std::uint16_t> found = output_.read();
    output_.write(std::vector<std::uint16_t>(found.size()));
    return found;
  }

  Communicator& comm_;
  Kind kind_;
  std::vector<int> counts_;
  std::size_t length_;
  cudaStream_t stream_;
  OnDevice<float> input_;
  OnDevice<std::uint16_t> output_;
  std::optional<Accumulator> accumulator_;
};

using enum PartsCall::Kind;

void expect_all_dealings_right(Communicator& comm) {
  const OwnStream stream;
  Random random(comm.size());
  std::deque<PartsCall> calls;
  for (const std::size_t count : {0, 7, 512, 9'001}) {
    for (const PartsCall::Kind kind : {all_reduce, reduce, reduce_scatter, accumulated}) {
      std::vector<int> counts(comm.size(), 2);
      calls.emplace_back(comm, kind, counts, count, stream.get());
      for (int& each : counts) each = static_cast<int>(random() % 3 * (random() % 6));
      ++counts[random() % counts.size()];
      calls.emplace_back(comm, kind, counts, count, stream.get());
    }
  }
  for (const bool in_graph : {false, true}) {
    const IssuedCalls issued(in_graph, stream.get(), [&] {
      for (PartsCall& each : calls) each.call();
    });
    comm.synchronize();
    for (std::size_t i = 0; i < calls.size(); ++i)
      EXPECT_TRUE(calls[i].is_right()) << "call " << i << (in_graph ? ", in a graph" : "");
  }
  meet();
}

TEST_P(PartsCalls, AreRightInEveryPlacement) {
  for (const Cluster& cluster :
       {Cluster{"a"}, {"aaa"}, {"aab"}, {.layout = "aaaa", .threads = 2}}) {
    on_hosts(cluster, [](Communicator& comm) {
      expect_all_dealings_right(comm);
      Communicator sliced = twin_of(comm, {Algorithm::two_shot});
      expect_all_dealings_right(sliced);
    });
  }
}

TEST_P(PartsCalls, TakeSeveralRounds) {
  on_hosts({.layout = "aa", .multiprocessors = 2}, [](Communicator& parent) {
    const OwnStream stream;
    for (const Algorithm algorithm : {Algorithm::one_shot, Algorithm::two_shot}) {
      Communicator comm = twin_of(parent, {algorithm});
      PartsCall call(comm, all_reduce, {3, 1}, 400'001, stream.get());
      call.call();
      EXPECT_TRUE(call.is_right());
      EXPECT_EQ(comm.last_choice(), (Choice{algorithm, Protocol::simple}));
      meet();
    }
  });
}

/// One rank has a group, so its kernel serves a call on its host and one across hosts at once. The
/// others make the same calls one by one, in both orders.
TEST_P(PartsCalls, ShareALaunchWithOtherCommunicators) {
  on_hosts({"aab"}, [](Communicator& world) {
    const OwnStream stream;
    Communicator host = world.split(world.host_of(world.rank()), 0);
    for (const bool host_first : {false, true}) {
      PartsCall near(host, all_reduce, std::vector<int>(host.size(), 2), 512, stream.get());
      PartsCall far(world, all_reduce, {1, 2, 2}, 512, stream.get());
      const auto calls = [&] {
        (host_first ? near : far).call();
        (host_first ? far : near).call();
      };
      world.rank() == 0 ? group(calls) : calls();
      EXPECT_TRUE(near.is_right() && far.is_right());
      meet();
    }
  });
}

TEST_P(PartsCalls, NameRanksThatDisagreeAndFillTheOutput) {
  const auto body = [](Communicator& parent) {
    const OwnStream stream;
    for (const bool in_graph : {false, true}) {
      Communicator comm = twin_of(parent);
      PartsCall call(comm, all_reduce, comm.rank() == 0 ? std::vector{2, 2} : std::vector{1, 3},
                     512, stream.get());
      const IssuedCalls issued(in_graph, stream.get(), [&] { call.call(); });
      await_failure(comm, ErrorKind::mismatch,
                    {"rank 0 passed all_reduce(512 × float32, avg, to bfloat16, 4 parts dealt",
                     "rank 1 passed all_reduce(512 × float32, avg, to bfloat16, 4 parts dealt"});
      EXPECT_TRUE(call.is_filled());
      meet();
    }
  };
  for (const Cluster& cluster : {Cluster{"aa"}, {"ab"}, {.layout = "aa", .threads = 2}})
    on_hosts(cluster, body);
}

TEST_P(PartsCalls, NameAKilledRankEvenIfItHasNoParts) {
  for (const char* layout : {"aaa", "aab"}) {
    on_hosts({.layout = layout, .victims = {2}}, [](Communicator& comm) {
      const OwnStream stream;
      PartsCall call(comm, reduce_scatter, {3, 2, 0}, 512, stream.get());
      call.call();
      EXPECT_TRUE(call.is_right());
      meet();
      if (comm.rank() == 2) die();
      const IssuedCalls issued(false, stream.get(), [&] { call.call(); });
      EXPECT_EQ(await_failure(comm, ErrorKind::peer_lost, {"rank 2 died"}).ranks(), std::vector{2});
      EXPECT_TRUE(call.is_filled());
      Communicator survivors = comm.shrink({}, {}, {.check_retry = false});
      EXPECT_EQ(survivors.survivors()[0].finished_collectives, 1U);
      expect_working(survivors);
    });
  }
}

}  // namespace
}  // namespace allfold::testing
