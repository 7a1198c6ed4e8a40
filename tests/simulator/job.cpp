#include "simulator/job.hpp"

#include <algorithm>
#include <deque>

#include "gpu/device/algorithms/epilogue.hpp"
#include "gpu/device/algorithms/fixed_rank_ll.hpp"
#include "gpu/device/algorithms/ll.hpp"
#include "gpu/device/algorithms/run.hpp"
#include "gpu/launch/prepare_norm.hpp"
#include "plan/gpu_placement.hpp"
#include "simulator/block.hpp"
#include "simulator/host_kernels.hpp"
#include "util/math.hpp"

namespace allfold::simulator {
namespace {

using algorithms::PreparedTask;
using protocol::Mailbox;
using testing::Bytes;
using testing::Scenario;

/// The host stops the job if no kernel has ended for this many turns.
constexpr std::uint64_t most_idle_turns = 150'000;

/// Small enough that short messages take several rounds.
plan::Geometry random_geometry(std::uint32_t ranks, bool ll128, testing::Random& random) {
  const auto up_to = [&](std::uint32_t most) {
    return static_cast<std::uint32_t>(1 + random() % most);
  };
  return {ranks,    up_to(3),      16 * ranks * up_to(3), 16 * up_to(4),
          up_to(3), 16 * up_to(3), ll128 ? up_to(2) : 0};
}

struct Rank {
  [[nodiscard]] bool makes_offer(std::size_t call) const {
    return call < offers.size() && (offers[call] || (fused[call] && fused[call]->makes_offer));
  }

  /// For each scenario, the rank's memory and its tasks: one, or a send and a receive.
  std::vector<Bytes> memories;
  std::vector<std::vector<PreparedTask>> tasks;
  /// For each scenario.
  std::vector<std::optional<algorithms::ZeroCopyTask>> offers;
  std::vector<std::optional<algorithms::NormTask>> fused;
  std::deque<BlockState> blocks;
  Machine::Barrier end_of_kernel;
  /// Whether it has the blocks and threads for the LL kernels. Others run the same calls without.
  bool uses_ll_kernels = false;
};

template <bool Ll128>
bool run_ll(SimulatedBlock& block, const PreparedTask& prepared, int channel) {
  const algorithms::GpuTask& task = prepared.task;
  const Signature& call = task.at.signature;
  const auto reduce = [&](const protocol::Vector* values) {
    return reduce_vectors(call.type(), call.op(), task.at.ranks(), values, nullptr);
  };
  if (prepared.fallback == plan::GpuKernel::ll)
    return algorithms::LlCollective<SimulatedBlock, Ll128>(block, task, channel).run(reduce);
  return protocol::with_most_ranks(
      task.at.ranks(), [&]<int Most>(std::integral_constant<int, Most>) {
        return algorithms::has_whole_vectors(task)
                   ? algorithms::fixed_rank_ll<Most, true>(block, task, channel, reduce)
                   : algorithms::fixed_rank_ll<Most, false>(block, task, channel, reduce);
      });
}

class Job {
 public:
  Job(const Setting& setting, const std::vector<Scenario>& scenarios)
      : setting_(setting),
        scenarios_(scenarios),
        random_(setting.seed),
        machine_(random_()),
        geometry_(random_geometry(setting.ranks, has_ll128(), random_)),
        words_((setting.ranks + 1) * stride() / sizeof words_[0],
               random_() % (SimulatedBlock::epoch_mask + 1)),
        scratch_(geometry_, aligned_words(), stride() - alignof(protocol::EpochCell)),
        mailboxes_(setting.ranks),
        ranks_(setting.ranks) {
    for (int rank = 0; rank < setting.ranks; ++rank) {
      mailboxes_[rank].limit_nanoseconds = 100 * most_idle_turns;
      mailboxes_[rank].arrived = words_.back();
      scratch_.clear_epoch_flags(rank);
      scratch_.progress(rank) = {};
      prepare(rank);
      if (rank != setting.absent) start(rank);
    }
  }

  Outcome run() {
    machine_.run([&] { watch(); });
    for (std::size_t call = scenarios_.size(); call-- > 0;) {
      for (const testing::Part& part : scenarios_[call]) judge(call, part);
    }
    for (int rank = 0; rank < setting_.ranks; ++rank) judge_progress(rank);
    return outcome_;
  }

 private:
  [[nodiscard]] bool has_ll128() const {
    return setting_.forced.protocol == Protocol::ll128 || setting_.thresholds.ll128_up_to.is_set();
  }
  [[nodiscard]] std::uint32_t stride() const { return geometry_.region_bytes() / 128 * 128 + 256; }
  std::byte* aligned_words() {
    auto* first = reinterpret_cast<std::byte*>(words_.data());
    return first + -reinterpret_cast<std::uintptr_t>(first) % alignof(protocol::EpochCell);
  }

  void prepare(int rank) {
    algorithms::DeviceComm device_comm{.topology = plan::topology_of(geometry_),
                                       .forced = setting_.forced};
    device_comm.topology.shared_addresses = !setting_.time_sliced && !setting_.multicast &&
                                            (setting_.offers == 0 || setting_.seed % 4 == 0);
    device_comm.topology.can_zero_copy = setting_.offers != 0;
    device_comm.topology.time_sliced = setting_.time_sliced;
    device_comm.topology.separate_gpus = device_comm.topology.relaxed = setting_.multicast;
    device_comm.topology.multicast = setting_.multicast ? plan::all_nvls_types : 0;
    device_comm.topology.thresholds = setting_.thresholds;
    device_comm.at = {scratch_, mailboxes_.data(), 0, {}, rank, false, setting_.time_sliced};
    for (const Scenario& scenario : scenarios_) {
      Bytes& memory = ranks_[rank].memories.emplace_back(scenario[rank].memory);
      auto& tasks = ranks_[rank].tasks.emplace_back();
      auto& offer = ranks_[rank].offers.emplace_back();
      auto& fused = ranks_[rank].fused.emplace_back();
      const bool is_registered = setting_.offers != 0 && random_() % 100 < setting_.offers;
      for (Call call : scenario[rank].calls_at(memory.data())) {
        call.number = ranks_[rank].tasks.size();
        const auto serial = protocol::Serial::make(
            call.number + (rank == setting_.out_of_step ? 1 : 0), setting_.is_captured);
        tasks.emplace_back(device_comm, call, serial, /*is_alone=*/true);
        if (call.norm) fused = prepare_fused(device_comm, call, serial, is_registered);
      }
      if (!fused && tasks[0].kernel == plan::GpuKernel::zero_copy && is_registered)
        offer = tasks[0].with_offer({}, {});
      const std::size_t index = ranks_[rank].offers.size() - 1;
      if (index > 0 && ranks_[rank].makes_offer(index - 1) && ranks_[rank].makes_offer(index))
        (fused ? fused->task : offer->task).predecessor = algorithms::Predecessor::zero_copy;
      if (rank == 0) outcome_.choices.push_back(tasks[0].task.choice);
    }
  }

  algorithms::NormTask prepare_fused(const algorithms::DeviceComm& comm, const Call& call,
                                     protocol::Serial serial, bool is_registered) {
    const auto plan = plan::plan_fused_kernel(*call.norm, comm.topology, comm.forced).value();
    algorithms::NormTask fused = make_norm_task(comm, call, serial, plan);
    const auto algorithm =
        zero_copy_algorithm(*call.norm, plan, comm.topology, comm.forced, setting_.is_captured);
    if (algorithm && is_registered)
      add_offer(fused, *algorithm, [](const void*) { return algorithms::Shifts{}; });
    outcome_.fused_offers += fused.makes_offer ? 1 : 0;
    return fused;
  }

  void start(int rank) {
    const bool uses_ll_kernels = ranks_[rank].uses_ll_kernels =
        setting_.ranks <= 4 && random_() % 2 == 0;
    const bool all_channels = uses_ll_kernels || setting_.offers != 0;
    const std::size_t enough =
        setting_.ranks * protocol::header_vectors +
        std::max(geometry_.packet_bytes / 16, geometry_.ll128_lines * protocol::ll128_lanes);
    const int blocks = all_channels ? 3 : 2 + static_cast<int>(random_() % 2);
    const int threads = static_cast<int>(round_up(all_channels ? enough : 2 + random_() % 5,
                                                  has_ll128() ? SimulatedBlock::warp_lanes : 1));
    const int slowness = random_() % 3 == 0 ? 4 : 1;
    ranks_[rank].end_of_kernel.threads = blocks * threads;
    for (int index = 0; index < blocks; ++index) {
      BlockState& state = ranks_[rank].blocks.emplace_back();
      state.barrier.threads = threads;
      for (int thread = 0; thread < threads; ++thread) {
        machine_.add_thread(rank * 8 + index, slowness * (1 + static_cast<int>(random_() % 2)),
                            [this, rank, index, thread, &state] {
                              SimulatedBlock block(machine_, state, thread, scratch_,
                                                   setting_.defect);
                              for (std::size_t call = 0; call < scenarios_.size(); ++call)
                                run_call(block, call, rank, index);
                              leave_view(rank);
                            });
      }
    }
  }

  /// A send and its receive have half of the blocks each.
  void run_call(SimulatedBlock& block, std::size_t call, int rank, int index) {
    const Rank& own = ranks_[rank];
    if (own.offers[call] || own.fused[call]) return run_lone_kernel(block, call, rank, index);
    const std::vector<PreparedTask>& tasks = ranks_[rank].tasks[call];
    const int count = static_cast<int>(tasks.size());
    const int blocks =
        (static_cast<int>(ranks_[rank].blocks.size()) - index % count + count - 1) / count;
    const PreparedTask& prepared = tasks[index % count];
    algorithms::GpuTask task = prepared.task;
    if (setting_.one_kernel) {
      task.is_followed = call + 1 < scenarios_.size();
      run_task(block, task, index, blocks);
      last_progress_ = machine_.now();
      return;
    }
    if (ranks_[rank].uses_ll_kernels && prepared.fallback != plan::GpuKernel::generic) {
      const auto run = task.choice.protocol == Protocol::ll128 ? run_ll<true> : run_ll<false>;
      if (index < task.channels) finish_share(block, task, index, run(block, prepared, index));
      return end_kernel(rank);
    }
    for (task.first_step = 0; task.first_step <= prepared.pauses; ++task.first_step) {
      if (task.first_step > 0) pass_gate(rank);
      task.pause = task.first_step < prepared.pauses;
      run_task(block, task, index / count, blocks);
      end_kernel(rank);
    }
  }

  /// The zero-copy kernel, or a fused call's.
  void run_lone_kernel(SimulatedBlock& block, std::size_t call, int rank, int channel) {
    const Rank& own = ranks_[rank];
    const auto& offer = own.offers[call];
    const algorithms::GpuTask& task = offer ? offer->task : own.fused[call]->task;
    const auto reduce = [&](std::span<const protocol::Vector> values) {
      const Signature& signature = task.at.signature;
      return reduce_vectors(signature.type(), signature.op(), setting_.ranks, values.data(),
                            nullptr);
    };
    if (channel >= task.channels) {
      block.await_earlier_kernels();
    } else if (!offer) {
      testing::run_whole_rows(block, *own.fused[call], channel);
    } else if (const bool is_declined = testing::run_offer(block, *offer, channel, reduce);
               block.thread() == 0) {
      ++(is_declined ? outcome_.declined : outcome_.accepted);
    }
    const auto end = [this, call, rank, is_first = channel == 0 && block.thread() == 0] {
      end_kernel(rank);
      // Peers' stores must have landed by now, and not only by the end of the job.
      if (is_first) judge(call, scenarios_[call][rank]);
    };
    if (!own.makes_offer(call) || !own.makes_offer(call + 1)) return end();
    block.sync_all(true);
    block.start_next_early(end);
  }

  /// Only NVLS loses the rank's slots, so they are wiped only if nothing else reads them.
  void leave_view(int rank) {
    if (!plan::is_multimem(outcome_.choices.back().algorithm)) return;
    std::fill_n(scratch_.slot(rank, 0, 0, 0), geometry_.channels * 2 * geometry_.slot_bytes,
                std::byte{});
  }

  void pass_gate(int rank) {
    while (mailboxes_[rank].gate != 1) machine_.yield();
    // The stream passes once, for all threads.
    machine_.sync(ranks_[rank].end_of_kernel, true);
  }

  void end_kernel(int rank) {
    machine_.fence();
    machine_.sync(ranks_[rank].end_of_kernel, true);
    last_progress_ = machine_.now();
  }

  /// What the watchdogs do.
  void watch() {
    if (setting_.abort_at && machine_.now() > *setting_.abort_at) {
      const bool is_stuck = machine_.now() - last_progress_ > most_idle_turns / 8;
      for (Mailbox& mailbox : mailboxes_) {
        if (&mailbox == mailboxes_.data() || is_stuck || mailbox.stop != 0)
          mailbox.stop = mailbox.gate = 1;
      }
      return;
    }
    if (!outcome_.mismatch && !outcome_.stuck_on) {
      for_each_stall([&](int, const protocol::StallReport& stall) {
        if (stall.disagrees != 0) outcome_.mismatch = stall;
      });
      if (machine_.now() - last_progress_ > most_idle_turns) note_awaited();
      return;
    }
    for (Mailbox& mailbox : mailboxes_) mailbox.stop = mailbox.gate = 1;
  }

  void note_awaited() {
    auto& ranks = outcome_.stuck_on.emplace();
    for_each_stall([&](int peer, const protocol::StallReport& stall) {
      if (stall.waited_nanoseconds != 0 && std::ranges::count(ranks, peer) == 0)
        ranks.push_back(peer);
    });
  }

  template <class Visit>
  void for_each_stall(const Visit& visit) const {
    for (const Mailbox& mailbox : mailboxes_) {
      for (const auto& stalls : mailbox.stalls) {
        for (int peer = 0; peer < setting_.ranks; ++peer) visit(peer, stalls[peer]);
      }
    }
  }

  void judge(std::size_t call, const testing::Part& part) {
    Bytes memory = ranks_[part.rank].memories[call];
    if (memory != part.expected) outcome_.wrong_call = call;
    for (const ByteRange range : part.results)
      std::copy_n(&part.memory[range.offset], range.bytes, &memory[range.offset]);
    outcome_.overran |= memory != part.memory;
  }

  void judge_progress(int rank) {
    const std::uint64_t finished = scratch_.progress(rank).collectives.finished();
    outcome_.finished.push_back(finished);
    if (rank == setting_.absent) return;
    std::uint64_t collectives = 0;
    for (std::size_t call = 0; call < scenarios_.size(); ++call) {
      const algorithms::GpuTask& task = ranks_[rank].tasks[call][0].task;
      if (is_point_to_point(task.kind())) continue;
      const testing::Part& part = scenarios_[call][rank];
      const Bytes& memory = ranks_[rank].memories[call];
      Bytes right = ++collectives <= finished ? part.expected : part.memory;
      if (collectives > finished && part.fused) {
        right = part.after_failure();
      } else if (collectives > finished) {
        algorithms::for_each_written(task.kind(), task.route, task.input, task.output, rank,
                                     setting_.ranks, [&](const std::byte* data, std::size_t bytes) {
                                       std::fill_n(right.begin() + (data - memory.data()), bytes,
                                                   std::byte{0xFF});
                                     });
      }
      outcome_.misleads |= memory != right;
    }
  }

  const Setting& setting_;
  const std::vector<Scenario>& scenarios_;
  testing::Random random_;
  Machine machine_;
  plan::Geometry geometry_;
  /// The scratch memory, filled with the first epoch.
  std::vector<std::uint32_t> words_;
  protocol::GpuScratch scratch_;
  std::vector<Mailbox> mailboxes_;
  std::vector<Rank> ranks_;
  std::uint64_t last_progress_ = 0;
  Outcome outcome_;
};

}  // namespace

Outcome run_job(const Setting& setting, const std::vector<Scenario>& scenarios) {
  return Job(setting, scenarios).run();
}

}  // namespace allfold::simulator
