#include "keyed/batch_copy.hpp"

namespace allfold::keyed {
namespace {

/// Copies whole words, and returns how many bytes that was.
template <class Word>
__device__ size_t copy_words(const CopyRange& range, size_t start) {
  auto* to = reinterpret_cast<Word*>(static_cast<char*>(range.to) + start);
  const auto* from = reinterpret_cast<const Word*>(static_cast<const char*>(range.from) + start);
  const size_t count = (range.bytes - start) / sizeof(Word);
  for (size_t i = threadIdx.x; i < count; i += threads_per_copy) to[i] = from[i];
  return count * sizeof(Word);
}

__global__ void __launch_bounds__(threads_per_copy)
    run_list(const __grid_constant__ CopyList list) {
  const CopyRange range = list.copies[blockIdx.x];
  const size_t low_bits = reinterpret_cast<size_t>(range.to) | reinterpret_cast<size_t>(range.from);
  size_t done = 0;
  if (low_bits % sizeof(uint4) == 0) done += copy_words<uint4>(range, done);
  if (low_bits % sizeof(unsigned) == 0) done += copy_words<unsigned>(range, done);
  copy_words<char>(range, done);
}

}  // namespace

const void* copy_list_kernel() { return reinterpret_cast<const void*>(run_list); }

}  // namespace allfold::keyed
