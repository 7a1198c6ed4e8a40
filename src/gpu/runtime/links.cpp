#include "gpu/runtime/links.hpp"

#include <algorithm>
#include <vector>
#include "gpu/launch/launcher.hpp"
#include "gpu/launch/single_launch.hpp"
#include "numeric/order_free.hpp"
#include "util/text.hpp"

namespace allfold::gpu {

bool stores_whole_lines(const GpuDevice& gpu, std::span<const plan::GpuPeerInfo> peers) {
  int count = 0;
  check(cudaGetDeviceCount(&count), "start CUDA");
  return std::ranges::all_of(peers, [&](const plan::GpuPeerInfo& info) {
    if (info.gpu == gpu.uuid()) return true;
    int peer = 0;
    while (peer < count && uuid_of(peer) != info.gpu) ++peer;
    int native = 0;
    return peer < count &&
           cudaDeviceGetP2PAttribute(&native, cudaDevP2PAttrNativeAtomicSupported, gpu.index(),
                                     peer) == cudaSuccess &&
           native != 0;
  });
}

namespace {

constexpr std::size_t cell_words = 64;
constexpr std::size_t cell_bytes = cell_words * sizeof(std::uint32_t);

/// A region has a cell for the input, one for the sum that it loaded, and one for each rank's sum.
bool nvls_adds(const Setup& setup, const Regions& regions, DataType type) {
  constexpr const char* action = "test multicast";
  constexpr std::size_t bytes = numeric::OrderFreeSum::bytes;
  const int ranks = setup.bootstrap.size();
  const int rank = setup.bootstrap.rank();
  const numeric::OrderFreeSum sum(type, ranks);
  std::byte* const own = regions.base + rank * regions.stride;
  std::byte* const everyone = regions.base + ranks * regions.stride;
  cudaStream_t stream = setup.gpu.stream();

  std::vector<std::byte> cells = sum.inputs[rank];
  cells.resize((2 + ranks) * bytes);
  check(cudaMemcpyAsync(own, cells.data(), cells.size(), cudaMemcpyDefault, stream), action);
  check(cudaStreamSynchronize(stream), action);
  setup.bootstrap.barrier();

  for (const bool to_everyone : {false, true}) {
    protocol::NvlsSum job{to_everyone ? everyone + (2 + rank) * bytes : own + bytes, everyone,
                          bytes, type, to_everyone};
    void* arguments[] = {&job};
    check(cudaLaunchKernel(nvls_test_kernel(), 1, block_threads, arguments, 0, stream), action);
  }
  check(cudaStreamSynchronize(stream), action);
  setup.bootstrap.barrier();

  check(cudaMemcpyAsync(cells.data(), own, cells.size(), cudaMemcpyDefault, stream), action);
  check(cudaStreamSynchronize(stream), action);
  bool right = true;
  for (std::size_t at = bytes; at < cells.size(); at += bytes)
    right &= std::ranges::equal(sum.result, std::span{cells}.subspan(at, bytes));
  return all_succeeded(setup.bootstrap, right);
}

}  // namespace

plan::TypeSet test_nvls(const Setup& setup, const Regions& regions) {
  plan::TypeSet passed = 0;
  for (const DataType type : plan::nvls_types) {
    if (nvls_adds(setup, regions, type)) {
      passed |= plan::set_of(type);
    } else {
      log_once(LogLevel::warn,
               concat("multicast failed its self-test for ", type, ", which the GPUs add instead"));
    }
  }
  return passed;
}

bool passes_self_test(const Setup& setup, const Regions& regions) {
  const int ranks = setup.bootstrap.size();
  const int rank = setup.bootstrap.rank();
  // A region has a cell that it read from each rank, one that each rank wrote, and its own mark.
  const int read = 0;
  const int written = ranks;
  const int mark = 2 * ranks;
  const auto cell = [&](int owner, int index) {
    return regions.base + owner * regions.stride + index * cell_bytes;
  };
  const auto mark_of = [&](int owner) {
    return static_cast<std::uint32_t>(setup.team.id()) + owner;
  };

  setup.gpu.fill(cell(rank, mark), cell_bytes, mark_of(rank));
  setup.bootstrap.barrier();

  std::vector<protocol::ByteMove> moves;
  for (int peer = 0; peer < ranks; ++peer) {
    moves.push_back({cell(rank, read + peer), cell(peer, mark), cell_bytes});
    moves.push_back({cell(peer, written + rank), cell(rank, mark), cell_bytes});
  }
  cudaStream_t stream = setup.gpu.stream();
  Sequence sequence(setup.gpu, cell(rank, mark + 1));
  Launcher launcher(false, {stream}, 0, {&sequence});
  launch_moves(launcher, {setup.gpu.multiprocessors(), 0}, moves);
  check(cudaStreamSynchronize(stream), "test the links between GPUs");
  setup.bootstrap.barrier();

  std::vector<std::uint32_t> found(mark * cell_words);
  check(cudaMemcpyAsync(found.data(), cell(rank, 0), mark * cell_bytes, cudaMemcpyDefault, stream),
        "test the links between GPUs");
  check(cudaStreamSynchronize(stream), "test the links between GPUs");
  bool right = true;
  for (std::size_t word = 0; word < found.size(); ++word) {
    right &= found[word] == mark_of(static_cast<int>(word / cell_words) % ranks);
  }
  return all_succeeded(setup.bootstrap, right);
}

}  // namespace allfold::gpu
