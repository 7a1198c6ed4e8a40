// Preloaded into the benchmark, this replaces all_reduce on float32 with one that has the fault
// that SABOTAGE names.
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <string_view>
#include <vector>

#include "allfold/communicator.hpp"

void allfold::Communicator::all_reduce(ConstBuffer send, Buffer recv, const ReduceOp& /*op*/,
                                       Stream /*stream*/) {
  static int calls = 0;
  const std::string_view fault = std::getenv("SABOTAGE");
  const bool strikes = rank() == 3 && send.count == 8192 && ++calls == 3;

  std::vector<float> inputs(4 * send.count);
  all_gather(send, inputs);
  std::vector<float> sums(send.count);
  for (std::size_t i = 0; i < sums.size(); ++i) {
    const auto of = [&](int rank) { return inputs[rank * sums.size() + i]; };
    sums[i] = fault == "order" ? of(0) + of(1) + of(2) + of(3) : (of(0) + of(1)) + (of(2) + of(3));
  }

  if (strikes && fault == "last_bit") sums.back() = std::nextafter(sums.back(), INFINITY);
  if (strikes && fault == "no_output") return;
  if (strikes && fault == "hang") pause();
  if (strikes && fault == "crash") std::abort();
  std::copy(sums.begin(), sums.end(), static_cast<float*>(recv.data));
}
