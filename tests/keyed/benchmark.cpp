// Times 1,000 keyed all-reduces of 1 KiB on 4 ranks, beside the same calls on plain communicators.
//
// Usage: keyed_benchmark [cpu|cuda] [ROUNDS]
#include <algorithm>
#include <array>
#include <atomic>
#include <barrier>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

#include "allfold/communicator.hpp"
#include "allfold/group.hpp"
#include "allfold/manager.hpp"
#include "allfold/memory.hpp"
#include "allfold/system.hpp"

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace {

using namespace allfold;
using Clock = std::chrono::steady_clock;

constexpr int ranks = 4;
constexpr int calls = 1000;
constexpr std::size_t count = 256;

enum Way : std::uint8_t { plain_threads, plain_groups, keyed_one_node, keyed_two_nodes, ways };
constexpr std::array way_names{"plain, a thread for each rank", "plain, one thread and groups",
                               "keyed, 1 node of 4", "keyed, 2 nodes of 2"};

Stream make_stream([[maybe_unused]] Device device) {
#ifdef WITH_CUDA
  cudaStream_t stream = nullptr;
  if (device.is_cuda() &&
      (cudaSetDevice(device.index()) != cudaSuccess ||
       cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) != cudaSuccess))
    throw CudaError("could not create a stream");
  return stream;
#else
  return {};
#endif
}

/// Every call has buffers of its own, and every rank a thread, a stream and an order of its own.
class Benchmark {
 public:
  explicit Benchmark(Device device)
      : comms_(Communicator::create_all(ranks, {device})),
        managers_{Manager({device}), Manager({device})} {
    const UniqueId communicator_key = UniqueId::generate_local();
    for (int call = 0; call < calls; ++call) {
      const std::string key = "gradient " + std::to_string(call);
      collectives_[0].push_back({key, ranks});
      collectives_[1].push_back({key, ranks, ranks / 2, communicator_key});
    }
    for (int rank = 0; rank < ranks; ++rank) {
      inputs_[rank] = allocate_array<float>(calls * count, device);
      outputs_[rank] = allocate_array<float>(calls * count, device);
      streams_[rank] = make_stream(device);
      std::iota(orders_[rank].begin(), orders_[rank].end(), 0);
      std::shuffle(orders_[rank].begin(), orders_[rank].end(), std::mt19937(rank));
    }
  }

  /// Milliseconds from the first call until every result is complete.
  double time(Way way) {
    ++turn_;
    pending_ = ranks * calls;
    std::array<Clock::time_point, ranks> starts;
    std::array<Clock::time_point, ranks> ends;
    std::barrier gate(ranks);
    std::array<std::thread, ranks> threads;
    for (int rank = 0; rank < ranks; ++rank) {
      threads[rank] = std::thread([&, rank] {
        std::vector<float> values(calls * count);
        for (std::size_t i = 0; i < values.size(); ++i) values[i] = value(i) + rank;
        copy(inputs_[rank].get(), values.data(), values.size() * sizeof(float), streams_[rank]);
        gate.arrive_and_wait();
        starts[rank] = Clock::now();
        run(way, rank);
        ends[rank] = Clock::now();
        gate.arrive_and_wait();
        copy(values.data(), outputs_[rank].get(), values.size() * sizeof(float), streams_[rank]);
        for (std::size_t i = 0; i < values.size(); ++i) {
          if (values[i] != ranks * value(i) + 6) wrong_ = true;
        }
      });
    }
    for (std::thread& thread : threads) thread.join();
    if (wrong_) throw std::runtime_error(std::string{way_names[way]} + ": a result is wrong");
    const Clock::duration taken = std::ranges::max(ends) - std::ranges::min(starts);
    return std::chrono::duration<double, std::milli>{taken}.count();
  }

 private:
  [[nodiscard]] float value(std::size_t index) const { return static_cast<float>(index + turn_); }
  ConstBuffer input(int rank, int call) { return {&inputs_[rank][call * count], count}; }
  Buffer output(int rank, int call) { return {&outputs_[rank][call * count], count}; }

  void plain_call(int rank, int call) {
    comms_[rank].all_reduce(input(rank, call), output(rank, call), Op::sum, streams_[rank]);
  }

  void run(Way way, int rank) {
    if (way == plain_threads) {
      for (int call = 0; call < calls; ++call) plain_call(rank, call);
      comms_[rank].synchronize();
    } else if (way == plain_groups) {
      if (rank != 0) return;
      for (int call = 0; call < calls; ++call) {
        group([&] {
          for (int each = 0; each < ranks; ++each) plain_call(each, call);
        });
      }
      for (Communicator& comm : comms_) comm.synchronize();
    } else {
      run_keyed(way == keyed_two_nodes, rank);
    }
  }

  void run_keyed(bool two_nodes, int rank) {
    const auto on_done = [this](const Manager::Outcome& outcome) {
      if (outcome.error) wrong_ = true;
      if (--pending_ == 0) pending_.notify_all();
    };
    Manager& manager = managers_[two_nodes ? rank / 2 : 0];
    for (const int call : orders_[rank]) {
      manager.all_reduce(collectives_[two_nodes ? 1 : 0][call],
                         {input(rank, call), output(rank, call), rank, {}, streams_[rank]}, Op::sum,
                         on_done);
    }
    for (int left = pending_; left != 0; left = pending_) pending_.wait(left);
  }

  std::array<Allocation<float>, ranks> inputs_, outputs_;
  std::array<Stream, ranks> streams_;
  std::array<std::array<int, calls>, ranks> orders_{};
  std::array<std::vector<Manager::Collective>, 2> collectives_;
  int turn_ = 0;
  std::atomic<int> pending_{0};
  std::atomic<bool> wrong_{false};
  std::vector<Communicator> comms_;
  std::array<Manager, 2> managers_;
};

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const Device device = Device::parse(argc > 1 ? argv[1] : "cpu");
    const long rounds = std::max(argc > 2 ? std::strtol(argv[2], nullptr, 10) : 51, 1L);
    Benchmark benchmark(device);
    std::array<std::vector<double>, ways> times;
    // The first round makes the managers' communicators. The ways take turns to go first.
    for (long round = -1; round < rounds; ++round) {
      for (int i = 0; i < ways; ++i) {
        const auto way = static_cast<Way>((round + 1 + i) % ways);
        const double taken = benchmark.time(way);
        if (round >= 0) times[way].push_back(taken);
      }
    }
    std::printf("%d all-reduces of 1 KiB on %d ranks, %s, median of %ld rounds\n", calls, ranks,
                device.is_cpu() ? "cpu" : gpu_info(device.index()).name.c_str(), rounds);
    const double best = std::min(median(times[plain_threads]), median(times[plain_groups]));
    for (int way = 0; way < ways; ++way) {
      std::printf("%-30s %7.2f ms %6.2f × the faster plain way\n", way_names[way],
                  median(times[way]), median(times[way]) / best);
    }
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
