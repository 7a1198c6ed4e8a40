#include "cpu/hops.hpp"

#include "util/math.hpp"

namespace allfold::cpu {

Hops::Hops(bootstrap::Bootstrap& bootstrap, const CpuEngine& engine, int lanes,
           std::size_t slot_bytes)
    : rank_(engine.rank),
      ranks_(engine.size),
      slot_at_(round_up(sizeof(HopHeader) + ranks_ * sizeof(std::uint64_t),
                        2 * engine.scratch.cache_line())),
      stride_(slot_at_ + slot_bytes),
      memory_(ranks_ == 1 ? nullptr
                          : bootstrap.share_memory("allfold-hops", 2 * stride_ * ranks_ * lanes)),
      rounds_(lanes, engine.round) {}

Condition Hops::post(int lane, const HopNotice& notice) {
  HopHeader& own = next_header(lane);
  const std::uint64_t round = ++rounds_[lane];
  own.notice = notice;
  own.round.store(round, std::memory_order_release);
  return {&header(lane, 0, round).round, round, 0, ranks_, static_cast<std::uint32_t>(2 * stride_)};
}

}  // namespace allfold::cpu
