#include "fake_cuda/job.hpp"

#include <cuda.h>
#include <sys/mman.h>
#include <unistd.h>

#include <fstream>
#include <sstream>

#include "util/posix.hpp"
#include "util/text.hpp"

namespace allfold::fake {
namespace {

constexpr unsigned process_deadline = 120;

std::shared_ptr<float> allocate_floats(std::size_t count, int gpu, Sums::Source source) {
  const std::size_t bytes = count * sizeof(float);
  if (source != Sums::Source::cuda_malloc) {
    void* memory = source == Sums::Source::allocate ? allocate(bytes, Device::cuda(gpu))
                                                    : allocate_exportable(bytes, Device::cuda(gpu));
    return {static_cast<float*>(memory), [](float* data) { deallocate(data); }};
  }
  const CurrentGpu current(gpu);
  void* memory = nullptr;
  EXPECT_CUDA(cudaMalloc(&memory, bytes));
  // The library may drop a registered buffer on a thread of its own, which has a context.
  const auto free_on_gpu = [gpu](float* data) {
    CUcontext before = nullptr;
    cuCtxGetCurrent(&before);
    cudaSetDevice(gpu);
    cudaFree(data);
    cuCtxSetCurrent(before);
  };
  return {static_cast<float*>(memory), free_on_gpu};
}

}  // namespace

std::string in_processes(const Machine& machine, int count, const std::function<void(int)>& body,
                         int exit_code) {
  const Descriptor log(memfd_create("log", 0));
  const std::string log_path = concat("/proc/self/fd/", log.get());
  std::vector<test::Child> children;
  children.reserve(count);
  for (int process = 0; process < count; ++process) {
    children.emplace_back([&] {
      alarm(process_deadline);
      ASSERT_NE(std::freopen(log_path.c_str(), "a", stderr), nullptr);
      std::setvbuf(stderr, nullptr, _IOLBF, 0);
      install(machine, process);
      body(process);
      check_for_leaks();
    });
  }
  std::vector<int> codes(exit_code == 0 ? count : 1);
  for (std::size_t process = 0; process < codes.size(); ++process)
    codes[process] = children[process].join();
  std::ostringstream printed;
  printed << std::ifstream(log_path).rdbuf();
  EXPECT_EQ(codes, std::vector<int>(codes.size(), exit_code)) << printed.str();
  return printed.str();
}

std::string name(Drivers drivers) {
  constexpr std::array names{"threads", "one_thread", "processes"};
  return names.at(static_cast<std::size_t>(drivers));
}

CurrentGpu::CurrentGpu(int ordinal) {
  CUcontext left_behind = nullptr;
  cuCtxGetCurrent(&left_behind);
  EXPECT_EQ(left_behind, nullptr);
  EXPECT_CUDA(cudaSetDevice(ordinal));
}

CurrentGpu::~CurrentGpu() { cuCtxSetCurrent(nullptr); }

LocalRank::LocalRank(Communicator joined) : comm(std::move(joined)) {
  const CurrentGpu current(gpu());
  own_stream.emplace();
}

void together(LocalRanks& ranks, const std::function<void(LocalRank&, int)>& visit) {
  if (ranks.size() == 1) return visit(ranks[0], 0);
  group([&] {
    for (int index = 0; index < std::ssize(ranks); ++index) visit(ranks[index], index);
  });
}

Options options_on(int ordinal, Options options) {
  options.device = Device::cuda(ordinal);
  if (!options.timeout) options.timeout = std::chrono::seconds{30};
  return options;
}

std::string on_gpus(const Machine& machine, const std::vector<int>& gpus, Drivers drivers,
                    const std::function<void(LocalRanks&)>& body, const Options& options) {
  const test::ScopedVariable log("ALLFOLD_LOG", "info");
  const int size = static_cast<int>(gpus.size());
  const UniqueId id = UniqueId::generate_local();
  const auto drive_rank = [&](int rank) {
    const int ordinal = machine.one_gpu_per_process ? 0 : gpus[rank];
    LocalRanks ranks;
    ranks.emplace_back(Communicator(size, rank, id, options_on(ordinal, options)));
    body(ranks);
  };
  if (drivers == Drivers::processes) return in_processes(machine, size, drive_rank);
  return in_processes(machine, 1, [&](int) {
    if (drivers == Drivers::threads) return test::in_parallel(size, drive_rank);
    std::vector<Device> devices(size, Device::cpu());
    std::ranges::transform(gpus, devices.begin(), Device::cuda);
    LocalRanks ranks;
    for (Communicator& comm : Communicator::create_all(devices, options_on(0, options)))
      ranks.emplace_back(std::move(comm));
    body(ranks);
  });
}

Sums::Sums(LocalRanks& ranks, std::size_t count, Source source) : ranks_(ranks), count_(count) {
  for (LocalRank& rank : ranks) {
    std::vector<float> values(2 * count);
    for (std::size_t i = 0; i < count; ++i) values[i] = (rank.comm.rank() + 1) * (i % 251);
    memory_.push_back(allocate_floats(2 * count, rank.gpu(), source));
    copy(memory_.back().get(), values.data(), values.size() * sizeof(float), rank.stream());
  }
}

void Sums::call(LocalRank& rank, int index) const {
  float* const data = memory_[index].get();
  rank.comm.all_reduce({data, count_}, {data + count_, count_}, Op::sum, rank.stream());
}

void Sums::call() const {
  together(ranks_, [&](LocalRank& rank, int index) { call(rank, index); });
}

void Sums::check() const {
  for (int index = 0; LocalRank & rank : ranks_) {
    rank.comm.synchronize();
    float* const output = memory_[index++].get() + count_;
    const int size = rank.comm.size();
    const int weight = size * (size + 1) / 2;
    std::size_t right = 0;
    // The CPU can read a fake GPU's memory.
    for (std::size_t i = 0; i < count_; ++i) right += output[i] == weight * (i % 251) ? 1 : 0;
    EXPECT_EQ(right, count_) << "rank " << rank.comm.rank();
    std::fill_n(output, count_, -1.0F);
  }
}

Choice Sums::run() const {
  call();
  check();
  return ranks_[0].comm.last_choice();
}

}  // namespace allfold::fake
