// Keyed collectives give the bits that the numeric rules define, in whatever order they come.
#include <algorithm>
#include <bit>
#include <cstring>
#include <memory>
#include <random>
#include <thread>

#include "allfold/communicator.hpp"
#include "allfold/group.hpp"
#include "keyed/fixture.hpp"

namespace allfold::test {
namespace {

enum class Call : std::uint8_t {
  all_reduce,
  reduce,
  reduce_scatter,
  all_gather,
  all_to_all,
  broadcast
};
enum class Output : std::uint8_t { apart, in_place, none_on_sender };

struct Job {
  Call call;
  /// Elements in one piece.
  std::size_t count;
  DataType type = DataType::float32;
  Op op = Op::sum;
  int root = 0;
  Output output = Output::apart;
};

template <class T>
T fold(const T* values, std::size_t count, Op op) {
  if (count == 1) return values[0];
  const std::size_t half = std::bit_floor(count - 1);
  const T a = fold(values, half, op);
  const T b = fold(values + half, count - half, op);
  if (op == Op::sum) return a + b;
  if (op == Op::prod) return a * b;
  return op == Op::min ? std::min(a, b) : std::max(a, b);
}

/// All buffers of many jobs in one block, with gaps, and what it must hold afterwards.
class Workload {
 public:
  Workload(int size, const std::vector<Job>& jobs) : size_(size), jobs_(jobs) {
    for (const Job& job : jobs) {
      if (job.type == DataType::float32) {
        lay_out<float>(job);
      } else {
        lay_out<double>(job);
      }
    }
  }

  /// Every node's threads submit its participants in an order of their own.
  void run(const Options& options, int nodes, int threads_a_node, OutcomeLog& outcomes) {
    const Allocation<std::byte> memory = allocate_array<std::byte>(before_.size(), *options.device);
    allfold::copy(memory.get(), before_.data(), before_.size());
    Collective common{.key = "", .size = size_, .local_size = size_ / nodes};
    if (nodes > 1) common.communicator_key = UniqueId::generate_local();

    std::vector<std::vector<std::size_t>> shares(nodes * threads_a_node);
    for (std::size_t i = 0; i < places_.size(); ++i) {
      // Ranks take turns among the nodes, so that a node's ranks are not neighbours.
      shares[i % size_ % nodes * threads_a_node + random_() % threads_a_node].push_back(i);
    }
    std::deque<Manager> managers;
    for (int node = 0; node < nodes; ++node) managers.emplace_back(options);
    std::vector<std::thread> threads;
    for (std::size_t t = 0; t < shares.size(); ++t) {
      std::shuffle(shares[t].begin(), shares[t].end(), random_);
      threads.emplace_back([&, t] {
        for (const std::size_t i : shares[t])
          submit(managers[t / threads_a_node], common, i, memory.get(), outcomes.callback());
      });
    }
    for (std::thread& thread : threads) thread.join();
    outcomes.expect_success();

    std::vector<std::byte> got(after_.size());
    allfold::copy(got.data(), memory.get(), got.size());
    if (std::memcmp(got.data(), after_.data(), got.size()) == 0) return;
    const std::size_t at =
        std::mismatch(got.begin(), got.end(), after_.begin()).first - got.begin();
    std::size_t i = 0;
    while (i + 1 < places_.size() && places_[i + 1].start <= at) ++i;
    ADD_FAILURE() << "job " << i / size_ << " is wrong on rank " << i % size_;
  }

 private:
  /// In bytes, then in elements.
  struct Place {
    std::size_t start, input, output;
    std::size_t inputs, outputs;
  };

  std::size_t take(std::size_t bytes) {
    const std::size_t start = before_.size();
    before_.resize(start + (bytes + 15) / 8 * 8, std::byte{0x5A});
    return start;
  }

  template <class T>
  void lay_out(const Job& job) {
    const bool scatters = job.call == Call::reduce_scatter || job.call == Call::all_to_all;
    const bool gathers = job.call == Call::all_gather || job.call == Call::all_to_all;
    const std::size_t inputs = job.count * (scatters ? size_ : 1);
    const std::size_t outputs = job.count * (gathers ? size_ : 1);
    // Exponents this wide show a sum in another order.
    std::vector<T> storage(inputs * size_);
    T* const all = storage.data();
    for (std::size_t i = 0; i < inputs * size_; ++i) {
      state_ = state_ * 6364136223846793005U + 1442695040888963407U;
      const T fraction =
          static_cast<T>(static_cast<std::int32_t>(state_ >> 32U) | 1) / T{1U << 31U};
      all[i] = job.op == Op::prod ? 1 + fraction / 2 : fraction * T(1U << (state_ >> 28U) % 16);
    }
    std::vector<T> reduced(job.call <= Call::reduce_scatter ? inputs : 0);
    std::vector<T> operands(size_);
    for (std::size_t i = 0; i < reduced.size(); ++i) {
      T* const operand = operands.data();
      for (int rank = 0; rank < size_; ++rank) operand[rank] = all[rank * inputs + i];
      reduced[i] = fold(operand, size_, job.op);
    }

    for (int rank = 0; rank < size_; ++rank) {
      const std::size_t piece = job.count * sizeof(T);
      // Some float32 buffers are aligned for nothing wider.
      const std::size_t skew = sizeof(T) == 4 ? random_() % 2 * 4 : 0;
      Place place{take(std::max(inputs, outputs) * sizeof(T)), 0, 0, inputs, outputs};
      place.input = place.output = place.start + skew;
      if (job.output != Output::in_place) {
        place.output = take(outputs * sizeof(T));
      } else if (scatters != gathers) {
        (scatters ? place.output : place.input) += rank * piece;
      }
      const bool is_root = rank == job.root;
      if (job.call == Call::broadcast && !is_root) place.inputs = 0;
      if (job.call == Call::reduce && !is_root) place.outputs = 0;
      if (job.call == Call::broadcast && is_root && job.output == Output::none_on_sender)
        place.outputs = 0;
      places_.push_back(place);

      put(before_, place.input, all + rank * inputs, place.inputs);
      after_.insert(after_.end(), before_.begin() + std::ssize(after_), before_.end());
      for (int from = 0; gathers && from < size_; ++from) {
        put(after_, place.output + from * piece,
            all + from * inputs + (scatters ? rank * job.count : 0), job.count);
      }
      if (job.call == Call::broadcast) {
        put(after_, place.output, all + job.root * inputs, place.outputs);
      } else if (!gathers) {
        put(after_, place.output, reduced.data() + (scatters ? rank * job.count : 0),
            place.outputs);
      }
    }
  }

  template <class T>
  static void put(std::vector<std::byte>& image, std::size_t at, const T* values,
                  std::size_t count) {
    if (count > 0) std::memcpy(&image[at], values, count * sizeof(T));
  }

  void submit(Manager& manager, Collective collective, std::size_t index, std::byte* memory,
              Manager::Callback done) const {
    const Job& job = jobs_[index / size_];
    const Place& place = places_[index];
    const int rank = static_cast<int>(index % size_);
    collective.key = "job " + std::to_string(index / size_);
    // A broadcast's receivers need not know its source.
    if (job.call == Call::reduce || rank % 2 == 0) collective.root = job.root;
    Participant self{.input = {memory + place.input, place.inputs, job.type},
                     .output = {memory + place.output, place.outputs, job.type},
                     .rank = rank};
    if (place.outputs < job.count) self.output = {};
    switch (job.call) {
      case Call::all_reduce: return manager.all_reduce(collective, self, job.op, std::move(done));
      case Call::reduce: return manager.reduce(collective, self, job.op, std::move(done));
      case Call::reduce_scatter:
        return manager.reduce_scatter(collective, self, job.op, std::move(done));
      case Call::all_gather: return manager.all_gather(collective, self, std::move(done));
      case Call::all_to_all: return manager.all_to_all(collective, self, std::move(done));
      case Call::broadcast:
        if (rank == job.root) return manager.broadcast_send(collective, self, std::move(done));
        return manager.broadcast_recv(collective, self, std::move(done));
    }
  }

  int size_;
  std::vector<Job> jobs_;
  std::mt19937 random_{7};
  std::uint64_t state_ = 7;
  /// By job, then rank.
  std::vector<Place> places_;
  std::vector<std::byte> before_, after_;
};

constexpr std::array float_types{DataType::float32, DataType::float64};
constexpr std::array plain_ops{Op::sum, Op::prod, Op::max, Op::min};

std::vector<Job> mixed_jobs(int size, int how_many, std::size_t longest) {
  std::mt19937 random(how_many);
  std::vector<Job> jobs;
  jobs.reserve(how_many);
  for (int i = 0; i < how_many; ++i) {
    jobs.push_back({static_cast<Call>(i % 6), random() % (longest + 1), float_types[random() % 2],
                    plain_ops[random() % 4], static_cast<int>(random() % size),
                    static_cast<Output>(random() % 3)});
  }
  return jobs;
}

class KeyedResults : public OnEachDevice {};

TEST_P(KeyedResults, EachOperatorInBothFloatTypes) {
  std::vector<Job> jobs;
  for (const DataType type : float_types) {
    for (const Op op : plain_ops) {
      for (const std::size_t count : {1, 6, 257, 3000})
        jobs.push_back({Call::all_reduce, count, type, op});
      jobs.push_back({Call::reduce, 33, type, op, 2});
      jobs.push_back({Call::reduce_scatter, 33, type, op});
    }
  }
  Workload(4, jobs).run(options(), 1, 1, outcomes);
}

TEST_P(KeyedResults, BroadcastFromEachRankInEachForm) {
  std::vector<Job> jobs;
  for (int root = 0; root < 4; ++root) {
    for (const Output output : {Output::apart, Output::in_place, Output::none_on_sender}) {
      for (const std::size_t count : {0, 5, 100, 2000})
        jobs.push_back({Call::broadcast, count, DataType::float32, Op::sum, root, output});
    }
  }
  Workload workload(4, jobs);
  for (const int nodes : {1, 2}) workload.run(options(), nodes, 2, outcomes);
}

TEST_P(KeyedResults, EachCollectiveTooLongToPack) {
  std::vector<Job> jobs;
  for (int call = 0; call < 6; ++call) {
    // The first is long enough for the CPU's ranks to get a thread each.
    const std::size_t count = call == 0 ? 66'000 : call == 1 || call == 5 ? 8400 : 2100;
    jobs.push_back({static_cast<Call>(call), count, DataType::float64, Op::sum, 1,
                    static_cast<Output>(call % 3)});
  }
  Workload workload(4, jobs);
  for (const int nodes : {1, 2}) workload.run(options(), nodes, 1, outcomes);
}

TEST_P(KeyedResults, ThousandsShuffledFromManyThreadsOnOneNodeOfFourAndOnTwoOfTwo) {
  Workload workload(4, mixed_jobs(4, 3000, 12));
  workload.run(options(), 1, 8, outcomes);
  workload.run(options(), 2, 4, outcomes);
}

TEST_P(KeyedResults, TwoNodesOfFourInDifferentOrders) {
  Workload(8, mixed_jobs(8, 300, 40)).run(options(), 2, 3, outcomes);
}

TEST_P(KeyedResults, FourNodesOfEightInDifferentOrders) {
  Workload(32, mixed_jobs(32, 36, 20)).run(options(), 4, 2, outcomes);
}

TEST_P(KeyedResults, OneRankAndThreeNodesOfOne) {
  Workload(1, mixed_jobs(1, 60, 9)).run(options(), 1, 1, outcomes);
  Workload(3, mixed_jobs(3, 60, 9)).run(options(), 3, 1, outcomes);
}

TEST_P(KeyedResults, PackingChangesNoBitOfAnyType) {
  constexpr int size = 3;
  constexpr std::size_t slot = 128;
  std::vector<std::pair<DataType, Op>> jobs;
  for (const DataType type : all_data_types) {
    for (const Op op : {Op::sum, Op::min, Op::avg, Op::bit_xor}) {
      if (supports(type, op)) jobs.insert(jobs.end(), 3, {type, op});
    }
  }
  std::mt19937 random(1);
  std::vector<std::byte> expected(jobs.size() * size * slot);
  for (std::size_t i = 0; i < expected.size(); ++i) {
    const bool is_bool = jobs[i / (size * slot)].first == DataType::boolean;
    expected[i] = static_cast<std::byte>(random() % (is_bool ? 2 : 256));
  }
  const Allocation<std::byte> memory = allocate_array<std::byte>(expected.size(), device());
  allfold::copy(memory.get(), expected.data(), expected.size());
  const auto buffer = [&](std::byte* base, std::size_t job, int rank) {
    const DataType type = jobs[job].first;
    return Buffer{base + (job * size + rank) * slot + rank * size_of(type), 3 + job % 3 * 5, type};
  };

  std::vector<Communicator> comms = Communicator::create_all(size, {Device::cpu()});
  for (std::size_t job = 0; job < jobs.size(); ++job) {
    group([&] {
      for (int rank = 0; rank < size; ++rank)
        comms[rank].all_reduce(buffer(expected.data(), job, rank), jobs[job].second);
    });
  }
  Manager manager(options());
  for (int rank = 0; rank < size; ++rank) {
    for (std::size_t job = 0; job < jobs.size(); ++job) {
      const Buffer own = buffer(memory.get(), job, rank);
      manager.all_reduce({std::to_string(job), size}, {own, own, rank}, jobs[job].second,
                         outcomes.callback());
    }
  }
  outcomes.expect_success();
  std::vector<std::byte> got(expected.size());
  allfold::copy(got.data(), memory.get(), got.size());
  EXPECT_TRUE(got == expected);
}

TEST_P(KeyedResults, ManagerAssignsRanks) {
  Manager manager(options());
  const std::array gathered{upload({0, 0, 0}), upload({0, 0, 0}), upload({0, 0, 0})};
  auto first = manager.all_gather({"gather", 3}, {upload({10}), gathered[0]});
  auto second = manager.all_gather({"gather", 3}, {upload({20}), gathered[1], 0});
  auto third = manager.all_gather({"gather", 3}, {upload({30}), gathered[2]});
  EXPECT_EQ((std::array{first.get(), second.get(), third.get()}), (std::array{1, 0, 2}));
  for (const Buffer& buffer : gathered)
    EXPECT_EQ(download(buffer), (std::vector<float>{20, 10, 30}));

  const Buffer sum = upload({0});
  const Collective reduction{.key = "reduce", .size = 2, .root = 0};
  first = manager.reduce(reduction, {upload({1})}, Op::sum);
  EXPECT_EQ(manager.reduce(reduction, {upload({2}), sum}, Op::sum).get(), 0);
  EXPECT_EQ(first.get(), 1);

  const Buffer received = upload({0});
  first = manager.broadcast_recv({"broadcast", 2}, {.output = received});
  EXPECT_EQ(manager.broadcast_send({"broadcast", 2}, {sum}).get(), 1);
  first.get();
  EXPECT_EQ(download(received), std::vector<float>{3});
}

TEST_P(KeyedResults, EachParticipantHasItsOwnScalar) {
  const std::array buffers{upload({1}), upload({1}), upload({2}), upload({2})};
  Manager manager(options());
  for (int i = 0; i < 4; ++i) {
    manager.all_reduce({i < 2 ? "a" : "b", 2}, {buffers[i], buffers[i], i % 2},
                       ReduceOp::premul_sum(i + 1), outcomes.callback());
  }
  outcomes.expect_success();
  EXPECT_EQ(download(buffers[0]), std::vector<float>{3});
  EXPECT_EQ(download(buffers[3]), std::vector<float>{14});
}

TEST_P(KeyedResults, CallbacksUseTheirKeyAgain) {
  for (const int nodes : {1, 2}) {
    const std::array buffers{upload({1}), upload({0})};
    const Collective collective{"step", 2, 2 / nodes, UniqueId::generate_local()};
    std::function<void(int, int)> step;
    std::array managers{Manager(options()), Manager(options())};
    step = [&](int rank, int left) {
      managers[rank % nodes].all_reduce(collective, {buffers[rank], buffers[rank], rank}, Op::sum,
                                        [&, rank, left, done = outcomes.callback()](auto& outcome) {
                                          if (left > 1 && !outcome.error) step(rank, left - 1);
                                          done(outcome);
                                        });
    };
    for (const int rank : {0, 1}) step(rank, 20);
    outcomes.expect_success();
    EXPECT_EQ(download(buffers[1]), std::vector<float>{1 << 19});
  }
}

TEST_P(KeyedResults, NodesNeedNotReachEachOthersFirstKeyOrCommunicator) {
  const std::array keys{UniqueId::generate_local(), Manager::generate_communicator_key()};
  std::array managers{Manager(options()), Manager(options())};
  std::vector<Buffer> buffers;
  const auto submit = [&](int node, int i) {
    const Buffer buffer = buffers.emplace_back(upload({static_cast<float>(node + 1)}));
    return managers[node].all_reduce({std::to_string(i), 2, 1, keys[i % 2]}, {buffer, buffer, node},
                                     Op::sum);
  };
  std::vector<std::future<int>> eager;
  eager.reserve(4);
  for (int i = 0; i < 4; ++i) eager.push_back(submit(0, i));
  for (int i = 3; i >= 0; --i) submit(1, i).get();
  for (auto& future : eager) future.get();
  for (const Buffer& buffer : buffers) EXPECT_EQ(download(buffer), std::vector<float>{3});
}

TEST_P(KeyedResults, ReadySignalHoldsANodeBack) {
  const std::array buffers{upload({1}), upload({2})};
  const std::array others{upload({0}), upload({0})};
  const Collective unheld{"other", 2, 1, UniqueId::generate_local()};
  Collective held = unheld;
  held.key = "held";
  held.wait_for_ready = true;
  std::array managers{Manager(options()), Manager(options())};

  managers[0].signal_ready("held");
  std::array<std::future<int>, 2> futures;
  for (const int node : {0, 1}) {
    futures[node] = managers[node].all_reduce(held, {buffers[node], buffers[node], node}, Op::sum);
    managers[node].all_reduce(unheld, {others[node], others[node], node}, Op::sum,
                              outcomes.callback());
  }
  outcomes.expect_success();
  EXPECT_EQ(download(buffers[0]), std::vector<float>{1});
  managers[1].signal_ready("held");
  for (auto& future : futures) future.get();
  EXPECT_EQ(download(buffers[0]), std::vector<float>{3});
}

INSTANTIATE_TEST_SUITE_P(, KeyedResults, testing::Bool(), device_name);

TEST(KeyedSender, MayBeReadOnly) {
  static constexpr std::array<float, 1 << 18> constants{1, 2, 3};
  std::vector<float> received(constants.size());
  Manager manager({.device = Device::cpu()});
  for (const std::size_t count : {3, 2000, 1 << 18}) {
    auto sent = manager.broadcast_send({"weights", 2}, {{constants.data(), count}});
    manager.broadcast_recv({"weights", 2}, {.output = {received.data(), count}}).get();
    sent.get();
    EXPECT_EQ(std::exchange(received[2], 0), 3);
  }
}

}  // namespace
}  // namespace allfold::test
