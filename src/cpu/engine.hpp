// One rank's state in the CPU protocols. One thread at a time runs its calls.
#pragma once

#include <array>
#include <atomic>
#include <exception>
#include <memory>
#include <vector>

#include "allfold/rms_norm.hpp"
#include "core/call.hpp"
#include "core/settings.hpp"
#include "cpu/channels.hpp"
#include "cpu/copy.hpp"
#include "cpu/coroutine.hpp"
#include "cpu/scratch.hpp"
#include "cpu/zero_copy.hpp"
#include "health/team.hpp"
#include "numeric/cpu_reduce.hpp"
#include "plan/cpu_plan.hpp"

namespace allfold::cpu {

/// Whether a receive runs beside a send. In the background, one may be added at any time.
enum class Receiving : std::uint8_t { no, perhaps, yes };

/// Collective. Whether that is so on any machine.
bool has_more_ranks_than_cores(bootstrap::Bootstrap& bootstrap);

/// The sums of rows that are about to be normalized. The longest row fits.
struct alignas(plan::shortest_cache_line) RowSums {
  std::array<std::byte, RmsNorm::longest_row * sizeof(float)> bytes;
};

struct CpuEngine;

/// Runs the call's algorithm, with its trace and the check for NaN and infinity around it.
CallCoroutine observe(CpuEngine& engine, const Call& call, Receiving receiving);

struct CpuEngine {
  /// Collective.
  CpuEngine(bootstrap::Bootstrap& bootstrap, const health::Team& team, const Options& options,
            const Settings& settings);

  /// `call` must outlive the coroutine. Collectives run one at a time, as do the sends to one peer
  /// and the receives from one peer.
  CallCoroutine start(const Call& call, Receiving receiving = Receiving::no) {
    // A call that was queued behind a failed one would find the peers in the middle of that one.
    team.throw_if_failed();
    counters.begin(call, static_cast<std::uint32_t>(round));
    CallCoroutine started =
        is_observed ? observe(*this, call, receiving) : start_algorithm(call, receiving);
    // Only now, while the data is on its way to the peers.
    counters.count(call);
    return started;
  }
  /// The same without counting or observing it.
  CallCoroutine start_algorithm(const Call& call, Receiving receiving);

  /// Runs a short call to its end, which spares it the coroutine. Only a send is sure not to wait.
  /// For any other call it returns false, and has done nothing.
  bool try_run(const Call& call);

  [[nodiscard]] Condition next_cell_posted(int peer) {
    const std::uint64_t number = channels[peer].received + 1;
    return {&scratch.cell(peer, rank, number).number, number, peer};
  }

  /// Whether a message has begun to arrive that no receive has taken. Any thread.
  [[nodiscard]] bool has_message(int peer) const {
    const std::uint64_t next = scratch.credit(peer, rank).emptied.load() + 1;
    return scratch.cell(peer, rank, next).number.load() >= next;
  }

  /// After a change that a sleeping rank may be waiting for. Any thread.
  void wake(int peer) const {
    if (scratch.sleepers().load(std::memory_order_relaxed) != 0) wake_if_asleep(peer);
  }
  void wake_all() const {
    if (scratch.sleepers().load(std::memory_order_relaxed) == 0) return;
    for (int peer = 0; peer < size; ++peer) wake_if_asleep(peer);
  }
  /// Sleeps until woken, for at most `limit`, unless `has_work` finds that there is no need.
  void sleep(std::chrono::microseconds limit, const std::function<bool()>& has_work) const;

  /// Fails the communicator because a call was cut short. The call's buffers are free afterwards.
  void give_up(const Error& error) const;
  void give_up(const std::exception_ptr& thrown) const;

  const health::Team& team;
  health::Counters& counters;
  const bool is_observed;
  const int rank;
  const int size;
  /// Errors and signatures name this rank by this number. `rank` is its number in the team.
  const int communicator_rank;
  const InstructionSet instruction_set;
  const plan::CpuTopology topology;
  const CpuScratch scratch;
  ZeroCopy zero_copy;
  FramePool frames;
  std::atomic<Choice> last_choice{};

  /// The last round that this rank has posted.
  std::uint64_t round;
  /// How many rounds have been meant for the slots, and for the mailboxes, zero-copy ones included.
  /// The parity says which half of the double buffer comes next.
  std::uint64_t slot_phase = 0;
  std::uint64_t mailbox_phase = 0;
  OneWayStager one_way;
  /// A page costs nothing until it is touched.
  const std::unique_ptr<RowSums> sums = std::make_unique_for_overwrite<RowSums>();
  Channels channels;
  /// By rank, for the collective in progress.
  std::vector<RoundHeader::Offer> offers;
  std::vector<std::uint64_t> scalars;
  std::vector<std::size_t> piece_offsets;
  std::vector<const std::byte*> operands;

 private:
  void wake_if_asleep(int peer) const;

  /// By kind of call, `cpu_short_limit`.
  std::array<std::size_t, collective_table.size()> short_limits_{};
};

CallCoroutine exchange_packets(CpuEngine& engine, const Call& call, std::size_t step);
CallCoroutine one_shot(CpuEngine& engine, const Call& call, plan::CpuPlan plan);
CallCoroutine two_shot(CpuEngine& engine, const Call& call, plan::CpuPlan plan);
CallCoroutine reduce_parts(CpuEngine& engine, const Call& call);
CallCoroutine sum_and_normalize(CpuEngine& engine, const Call& call);
CallCoroutine send(CpuEngine& engine, const Call& call, Receiving receiving);
CallCoroutine receive(CpuEngine& engine, const Call& call);

// These run a call that takes one round or one cell to its end, without a coroutine. The last two
// return false if it turns out to need more, and have then done nothing.
void run_one_packet(CpuEngine& engine, const Call& call, std::size_t step);
bool try_send(CpuEngine& engine, const Call& call);
bool try_receive(CpuEngine& engine, const Call& call);

[[gnu::always_inline]] inline bool CpuEngine::try_run(const Call& call) {
  if (is_observed || call.norm || call.parts) return false;
  const std::size_t bytes = call.count * size_of(call.type);
  if (bytes >= short_limits_[static_cast<std::size_t>(call.kind)]) return false;
  team.throw_if_failed();
  counters.begin(call, static_cast<std::uint32_t>(round));
  if (!is_point_to_point(call.kind)) {
    run_one_packet(*this, call, plan::cpu_packed_bytes(bytes));
    return true;
  }
  if (!(call.kind == CallKind::send ? try_send(*this, call) : try_receive(*this, call)))
    return false;
  counters.count(call);
  return true;
}

}  // namespace allfold::cpu
