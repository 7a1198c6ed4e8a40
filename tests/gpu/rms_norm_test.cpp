// The all-reduce with RMSNorm on GPUs, on one host and on several.
#include <deque>

#include "gpu/hosts.hpp"
#include "util/text.hpp"

namespace allfold::testing {
namespace {

/// One rank's copy of a scenario's memory.
class OwnPart {
 public:
  /// Memory from Allfold's allocator `is_registered`.
  OwnPart(Part part, bool is_registered, cudaStream_t stream)
      : part_(std::move(part)), stream_(stream) {
    void* address = nullptr;
    if (is_registered) {
      memory_ = {allocate(part_.memory.size(), Device::cuda(0)), deallocate};
    } else {
      EXPECT_CUDA(cudaMalloc(&address, part_.memory.size()));
      memory_ = {address, cudaFree};
    }
    reset();
  }

  void reset() const { copy(memory_.get(), part_.memory.data(), part_.memory.size(), stream_); }
  void call(Communicator& comm) const {
    make_call(comm, part_, static_cast<std::byte*>(memory_.get()), stream_);
  }
  /// These two wait for the stream.
  [[nodiscard]] bool is_right() const { return read() == part_.expected; }
  [[nodiscard]] bool is_filled() const { return read() == part_.after_failure(); }

 private:
  [[nodiscard]] Bytes read() const {
    Bytes found(part_.memory.size());
    copy(found.data(), memory_.get(), found.size(), stream_);
    return found;
  }

  Part part_;
  cudaStream_t stream_;
  std::shared_ptr<void> memory_;
};

struct RowsShape {
  std::size_t rows;
  std::uint32_t length;
};

/// With 4 channels or with 66, some of these reach each kernel.
constexpr auto shapes = std::to_array<RowsShape>({{1, 4096},
                                                  {0, 64},
                                                  {2, 7168},
                                                  {1, 8},
                                                  {3, 7},
                                                  {4, 576},
                                                  {1, 7168},
                                                  {5, 4096},
                                                  {3, 4104},
                                                  {9, 576},
                                                  {300, 1},
                                                  {70, 64},
                                                  {3, 8200},
                                                  {18, 2048},
                                                  {2, 40000},
                                                  {600, 24}});

/// Fused calls of every shape, with plain ones between them, back to back on the stream.
/// `unregistered` of the ranks have memory that peers cannot use.
void expect_all_shapes_right(Communicator& comm, std::uint64_t seed, int unregistered) {
  const OwnStream stream;
  Random random(seed);
  std::deque<OwnPart> parts;
  std::vector<std::string> names;
  const auto add = [&](const auto& recipe) {
    parts.emplace_back(make_scenario(recipe, random)[comm.rank()], comm.rank() >= unregistered,
                       stream.get());
    names.push_back(describe(recipe));
  };
  for (const RowsShape shape : shapes) {
    add(random_fused_recipe(comm.size(), shape.rows, shape.length, random));
    constexpr std::array kinds{CallKind::all_reduce, CallKind::reduce_scatter,
                               CallKind::all_gather};
    if (random() % 2 == 0)
      add(Recipe{kinds.at(random() % 3), comm.size(), std::size_t{8} << random() % 12});
  }
  for (const bool in_graph : {false, true}) {
    const IssuedCalls calls(in_graph, stream.get(), [&] {
      for (const OwnPart& part : parts) part.call(comm);
    });
    comm.synchronize();
    for (std::size_t i = 0; i < parts.size(); ++i) {
      EXPECT_TRUE(parts[i].is_right()) << names[i] << (in_graph ? ", in a graph" : "");
      parts[i].reset();
    }
  }
  meet();
}

TEST_P(FusedCalls, AreRightOnOneHost) {
  for (const char* layout : {"aa", "aaa", "aaaaa"}) {
    on_hosts({layout}, [](Communicator& comm) {
      for (const int unregistered : {0, 1, comm.size()})
        expect_all_shapes_right(comm, comm.size() * 10 + unregistered, unregistered);
    });
  }
}

TEST_P(FusedCalls, AreRightAcrossHosts) {
  on_hosts({"aab"}, [](Communicator& comm) { expect_all_shapes_right(comm, 1, 1); });
}

TEST_P(FusedCalls, AreRightWithThreadsAsRanks) {
  for (const char* layout : {"aa", "aaaa"}) {
    on_hosts({.layout = layout, .threads = 2},
             [](Communicator& comm) { expect_all_shapes_right(comm, 2, 0); });
  }
}

TEST_P(FusedCalls, AreRightUnderEveryForcedChoiceAndAcrossAWrap) {
  const Variable wrap("ALLFOLD_FIRST_EPOCH", "4294967280");
  on_hosts({"aa"}, [](Communicator& parent) {
    std::uint64_t seed = 100;
    for (const Choice forced : {Choice{},
                                {Algorithm::one_shot},
                                {Algorithm::two_shot},
                                {.protocol = Protocol::ll},
                                {.protocol = Protocol::simple}}) {
      SCOPED_TRACE(concat(forced.algorithm, ", ", forced.protocol));
      Communicator comm = twin_of(parent, forced);
      expect_all_shapes_right(comm, ++seed, 0);
    }
  });
}

TEST_P(FusedCalls, UseRegisteredBuffersAndShareOutLongInputs) {
  on_hosts({"aa"}, [](Communicator& comm) {
    const OwnStream stream;
    const auto choice = [&](std::size_t rows, bool is_registered, bool in_graph) {
      Random random(rows);
      const OwnPart part(make_scenario(FusedRecipe{2, rows, 64}, random)[comm.rank()],
                         is_registered, stream.get());
      const IssuedCalls call(in_graph, stream.get(), [&] { part.call(comm); });
      comm.synchronize();
      EXPECT_TRUE(part.is_right());
      meet();
      return comm.last_choice();
    };
    using enum Protocol;
    const bool has_own_gpu = GetParam() == GpuSharing::own_gpus;
    const Protocol staged = has_own_gpu ? ll : simple;
    const Algorithm sliced = is_time_sliced() ? Algorithm::one_shot : Algorithm::two_shot;
    const Protocol in_place = is_time_sliced() ? simple : direct;
    EXPECT_EQ(choice(1, true, false), (Choice{Algorithm::one_shot, staged}));
    EXPECT_EQ(choice(1, false, true), (Choice{Algorithm::one_shot, staged}));
    EXPECT_EQ(choice(1, true, true), (Choice{Algorithm::one_shot, has_own_gpu ? ll : in_place}));
    EXPECT_EQ(choice(1000, false, false), (Choice{sliced, simple}));
    EXPECT_EQ(choice(1000, true, false), (Choice{sliced, in_place}));
  });
}

TEST_P(FusedCalls, RunInAGroupWithOtherCallsAndMessages) {
  for (const char* layout : {"aa", "ab"}) {
    on_hosts({layout}, [](Communicator& comm) {
      const OwnStream stream;
      Random random(3);
      Communicator other = twin_of(comm);
      std::deque<OwnPart> parts;
      const auto add = [&](const auto& recipe) {
        parts.emplace_back(make_scenario(recipe, random)[comm.rank()], true, stream.get());
      };
      add(Recipe{.kind = CallKind::send, .ranks = 2, .count = 100, .root = 1});
      add(FusedRecipe{2, 2, 512});
      add(Recipe{.ranks = 2, .count = 100});
      add(FusedRecipe{2, 50, 512});
      add(FusedRecipe{2, 3, 7});
      add(Recipe{.ranks = 2, .count = 100});
      // The ranks take the communicators in different orders.
      group([&] {
        for (std::size_t i = 0; i < parts.size(); ++i) {
          const std::size_t index = (i + (comm.rank() == 0 ? 0 : 3)) % parts.size();
          parts[index].call(index < 3 ? comm : other);
        }
      });
      comm.synchronize();
      other.synchronize();
      for (const OwnPart& part : parts) EXPECT_TRUE(part.is_right());
      meet();
    });
  }
}

TEST_P(FusedCalls, NameRanksThatDisagreeAndFillAllResults) {
  const auto body = [](Communicator& parent) {
    const OwnStream stream;
    const FusedRecipe usual{
        .ranks = 2, .rows = 2, .row_length = 512, .quantization = Quantization::row_scales};
    const auto expect = [&](const char* words, const std::function<void(Part&)>& change,
                            const FusedRecipe& odd) {
      for (const bool in_graph : {false, true}) {
        SCOPED_TRACE(concat(words, in_graph ? ", in a graph" : ""));
        Communicator comm = twin_of(parent);
        Random random(1);
        Part own = make_scenario(comm.rank() == 1 ? odd : usual, random)[comm.rank()];
        if (comm.rank() == 1) change(own);
        const OwnPart part(own, true, stream.get());
        const IssuedCalls call(in_graph, stream.get(), [&] { part.call(comm); });
        await_failure(comm, ErrorKind::mismatch,
                      {"rank 0 passed all_reduce_rms_norm(2 × 512 × bfloat16, eps 1e-05", words});
        EXPECT_TRUE(part.is_filled());
        meet();
      }
    };
    const auto nothing = [](Part&) {};
    expect(
        "eps 0.5", [](Part& part) { part.fused->norm.eps = 0.5; }, usual);
    expect("(700 × 512 ×", nothing, {2, 700, 512});
    expect("(4 × 256 ×", nothing, {2, 4, 256});
    expect(
        "rank 1 passed all_reduce(1024 ×",
        [&](Part& part) {
          Random random(2);
          part = make_scenario(Recipe{.ranks = 2, .count = 1024}, random)[1];
        },
        usual);
  };
  on_hosts({"aa"}, body);
  on_hosts({"ab"}, body);
  on_hosts({.layout = "aa", .threads = 2}, body);
}

/// The last rank dies after one call, and the others are in the next two.
test::RankBody kill_after_one_call(FusedRecipe recipe, bool in_graph) {
  return [=](Communicator& comm) {
    const OwnStream stream;
    Random random(4);
    const Part part = make_scenario(recipe, random)[comm.rank()];
    const std::array<OwnPart, 3> parts{
        {{part, true, stream.get()}, {part, true, stream.get()}, {part, true, stream.get()}}};
    const int victim = comm.size() - 1;
    const IssuedCalls first(in_graph, stream.get(), [&] { parts[0].call(comm); });
    comm.synchronize();
    EXPECT_TRUE(parts[0].is_right());
    const IssuedCalls rest(in_graph, stream.get(), [&] {
      for (int index = 1; index < 3 && comm.rank() != victim; ++index) parts.at(index).call(comm);
    });
    meet();
    if (comm.rank() == victim) die();
    const Error error = await_failure(comm, ErrorKind::peer_lost,
                                      {concat("rank ", victim, " died"), "all_reduce_rms_norm"});
    EXPECT_EQ(error.ranks(), std::vector{victim});
    EXPECT_TRUE(parts[1].is_filled() && parts[2].is_filled());
    Communicator survivors = comm.shrink({}, {}, {.check_retry = false});
    EXPECT_EQ(survivors.survivors()[0].finished_collectives, 1U);
    expect_working(survivors);
  };
}

TEST_P(FusedCalls, NameAKilledRankAndFillAllResults) {
  bool in_graph = false;
  for (const std::size_t rows : {1, 12, 600}) {
    in_graph = !in_graph;
    on_hosts({.layout = "aaa", .victims = {2}},
             kill_after_one_call({3, rows, 576, DataType::bfloat16, Quantization::row_scales},
                                 in_graph));
  }
}

/// Its sums do not fit in the scratch memory at once, and it still counts as one call.
TEST_P(FusedCalls, GoInBatchesAcrossHostsUntilARankIsKilled) {
  on_hosts(
      {.layout = "aab", .victims = {2}},
      kill_after_one_call({3, 17, 65536, DataType::float32, Quantization::scale_given}, false));
}

}  // namespace
}  // namespace allfold::testing
