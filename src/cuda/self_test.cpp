#include "cuda/self_test.hpp"

#include <vector>

#include "cuda/fused.hpp"
#include "cuda/launcher.hpp"

namespace allfold::cuda {
namespace {

constexpr std::size_t cell_words = 64;
constexpr std::size_t cell_bytes = cell_words * sizeof(std::uint32_t);

}  // namespace

bool passes_self_test(const Setup& setup, const Regions& regions) {
  const int ranks = setup.rendezvous.size();
  const int rank = setup.rendezvous.rank();
  // A region has a cell that it read from each rank, one that each rank wrote, and its own mark.
  const int read = 0;
  const int written = ranks;
  const int mark = 2 * ranks;
  const auto cell = [&](int owner, int index) {
    return regions.base + owner * regions.stride + index * cell_bytes;
  };
  const auto mark_of = [&](int owner) { return static_cast<std::uint32_t>(setup.job) + owner; };

  setup.gpu.fill(cell(rank, mark), cell_bytes, mark_of(rank));
  setup.rendezvous.barrier();

  std::vector<protocol::Move> moves;
  for (int peer = 0; peer < ranks; ++peer) {
    moves.push_back({cell(rank, read + peer), cell(peer, mark), cell_bytes});
    moves.push_back({cell(peer, written + rank), cell(rank, mark), cell_bytes});
  }
  cudaStream_t stream = setup.gpu.stream();
  Sequence sequence(cell(rank, mark + 1));
  Launcher launcher({stream}, 0, {&sequence});
  launch_moves(launcher, {setup.gpu.multiprocessors(), 0}, moves);
  check(cudaStreamSynchronize(stream), "test the links between GPUs");
  setup.rendezvous.barrier();

  std::vector<std::uint32_t> found(mark * cell_words);
  check(cudaMemcpyAsync(found.data(), cell(rank, 0), mark * cell_bytes, cudaMemcpyDefault, stream),
        "test the links between GPUs");
  check(cudaStreamSynchronize(stream), "test the links between GPUs");
  bool right = true;
  for (std::size_t word = 0; word < found.size(); ++word) {
    right &= found[word] == mark_of(static_cast<int>(word / cell_words) % ranks);
  }
  return all_succeeded(setup.rendezvous, right);
}

}  // namespace allfold::cuda
