// The all-reduce with RMSNorm on one host.
#include "cpu/engine.hpp"
#include "cpu/row_blocks.hpp"

namespace allfold::cpu {

CallCoroutine normalize_in_blocks(CpuEngine& engine, const Call& call) {
  RowBlocks blocks(call, {engine.sums.get(), plan::cpu_sums_bytes}, engine.instruction_set);
  for (bool more = true; more; more = blocks.normalize()) {
    const CallCoroutine sum = engine.start(blocks.sum());
    while (!sum.finished()) {
      co_await sum.condition();
      sum.resume();
    }
  }
}

}  // namespace allfold::cpu
