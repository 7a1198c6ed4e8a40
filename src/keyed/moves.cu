#include "keyed/moves.hpp"

namespace allfold::keyed {
namespace {

/// Copies whole words, and returns how many bytes that was.
template <class Word>
__device__ size_t copy_words(const Move& move, size_t start) {
  auto* to = reinterpret_cast<Word*>(static_cast<char*>(move.to) + start);
  const auto* from = reinterpret_cast<const Word*>(static_cast<const char*>(move.from) + start);
  const size_t count = (move.bytes - start) / sizeof(Word);
  for (size_t i = threadIdx.x; i < count; i += threads_per_move) to[i] = from[i];
  return count * sizeof(Word);
}

__global__ void __launch_bounds__(threads_per_move)
    run_list(const __grid_constant__ MoveList list) {
  const Move move = list.moves[blockIdx.x];
  const size_t low_bits = reinterpret_cast<size_t>(move.to) | reinterpret_cast<size_t>(move.from);
  size_t done = 0;
  if (low_bits % sizeof(uint4) == 0) done += copy_words<uint4>(move, done);
  if (low_bits % sizeof(unsigned) == 0) done += copy_words<unsigned>(move, done);
  copy_words<char>(move, done);
}

}  // namespace

const void* move_list_kernel() { return reinterpret_cast<const void*>(run_list); }

}  // namespace allfold::keyed
