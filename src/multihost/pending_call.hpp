// One call of a CPU rank, from its submission to its end. A send or a receive within the host is a
// coroutine of the CPU engine. Any other call runs its schedule in lanes, and an all-reduce with
// RMSNorm does so for each block of its rows.
#pragma once

#include <algorithm>
#include <list>
#include <map>
#include <memory>
#include <optional>

#include "core/completion.hpp"
#include "cpu/row_blocks.hpp"
#include "multihost/lane.hpp"

namespace allfold::multihost {

class PendingCall {
 public:
  /// `collective` counts the rank's collectives, and is 0 for a send or a receive.
  PendingCall(MultihostContext& context, Call call, std::uint64_t collective,
              std::shared_ptr<Completion> completion);
  PendingCall(const PendingCall&) = delete;
  PendingCall& operator=(const PendingCall&) = delete;

  /// As far as it can go without waiting; true if it has moved.
  bool advance(cpu::Receiving receiving);
  [[nodiscard]] bool finished() const;
  /// Once it has finished.
  void count_time();
  [[nodiscard]] bool stays_on_host() const { return !chunked_; }
  [[nodiscard]] bool has_transfers() const;
  /// Whether `test` holds for any of the conditions on which it waits for ranks of this host.
  template <class Test>
  [[nodiscard]] bool any_condition(const Test& test) const {
    if (coroutine_.started()) return test(coroutine_.condition());
    return std::ranges::any_of(
        lanes_, [&](const CpuLane& lane) { return lane.hop() != nullptr && test(*lane.hop()); });
  }
  [[nodiscard]] bool is_released_by_host() const {
    return any_condition([](const cpu::Condition& condition) { return condition.met(); });
  }
  /// The ranks that it waits for, and whether it is sending to each.
  [[nodiscard]] std::map<int, bool> awaited() const;
  /// Throws if a rank of this host has come to one of its hops in another call.
  void check_arrivals() const;
  /// Of a collective.
  [[nodiscard]] Choice choice() const;

  /// Once it has begun, it holds the value of its scalar, whose memory the output may overwrite.
  Call call;
  const std::uint64_t collective;
  const std::shared_ptr<Completion> completion;
  /// When it was first seen to be blocked; unset until then.
  Clock::time_point since{};

 private:
  /// For the call, or the sum of its current block.
  void plan_chunks(const Call& part);
  void begin();
  bool advance_lanes();
  bool advance_on_host(cpu::Receiving receiving);

  MultihostContext& context_;
  /// When it began, or if it stays on the host, when it had waited for a moment. Until then 0.
  std::int64_t began_ = 0;
  int fruitless_tries_ = 0;
  bool holds_non_finite_ = false;
  std::optional<health::TracedScope> traced_;
  /// Only in a fused call.
  std::optional<cpu::RowBlocks> blocks_;
  std::optional<ChunkedCall> chunked_;
  /// Empty until the call, or its next block, begins.
  std::pmr::list<CpuLane> lanes_;
  /// If it stays on the host: the call with its peer's number there.
  Call on_host_;
  cpu::CallCoroutine coroutine_;
};

}  // namespace allfold::multihost
