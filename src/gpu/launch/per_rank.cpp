#include "gpu/launch/enqueue.hpp"

#include <algorithm>
#include <cstring>
#include <limits>
#include <map>
#include <set>
#include <tuple>
#include <vector>

#include "gpu/memory/ipc_exporter.hpp"
#include "gpu/runtime/remote_hosts.hpp"
#include "util/bytes.hpp"

namespace allfold::gpu {
namespace {

using algorithms::PreparedTask;

/// Tasks that must run in order, on the same blocks: a rank's collectives, or its sends to one
/// peer, or its receives from one.
struct TaskChain {
  std::vector<PreparedTask> tasks;
  int first_block = 0;
  int blocks = 1;
  /// If its calls leave the host: their rank, and the first of its blocks' slots.
  const GpuRank* remote_from = nullptr;
  int first_slot = 0;

  [[nodiscard]] CallKind kind() const { return tasks[0].task.kind(); }
  [[nodiscard]] bool needs_message_slots() const {
    return remote_from != nullptr && tasks[0].task.is_message();
  }
  /// A peer that pauses moves all the channels of a collective in step. It would deadlock with a
  /// block that runs several of them one after another.
  [[nodiscard]] bool may_have_pausing_peers() const {
    return !tasks[0].task.is_message() && (remote_from != nullptr || tasks[0].task.at.time_sliced);
  }
};

/// A send's chain and its receive's differ only in the last field, so all ranks order them alike.
using ChainKey =
    std::tuple<std::uint64_t /*communicator*/, int /*distance*/, int /*sender*/, int /*activity*/>;
using TaskChains = std::map<ChainKey, TaskChain>;

ChainKey key_of(const LaunchRequest& request) {
  const GpuRank& rank = *request.rank;
  const Call& call = *request.call;
  const int sender = call.kind == CallKind::recv ? call.peer : rank.index();
  const int receiver = call.kind == CallKind::send ? call.peer : rank.index();
  return {rank.communicator(), (receiver - sender + rank.size()) % rank.size(), sender,
          protocol::Mailbox::activity(call.kind)};
}

/// How many blocks the launch may keep waiting: the shares of its ranks in any one communicator.
int budget_of(std::span<const LaunchRequest> requests) {
  std::set<const GpuRank*> ranks;
  std::map<std::uint64_t, int> by_communicator;
  int budget = 0;
  for (const LaunchRequest& request : requests) {
    if (!ranks.insert(request.rank).second) continue;
    int& total = by_communicator[request.rank->communicator()];
    total += static_cast<int>(request.rank->device_comm.at.scratch.geometry().channels);
    budget = std::max(budget, total);
  }
  return budget;
}

/// Shares out each rank's slots for sends, and for receives, among its chains. False if it has
/// fewer slots than chains.
bool fit_message_slots(TaskChains& chains) {
  std::map<std::pair<const GpuRank*, CallKind>, std::vector<TaskChain*>> sharers;
  for (auto& [key, chain] : chains) {
    if (chain.needs_message_slots()) sharers[{chain.remote_from, chain.kind()}].push_back(&chain);
  }
  for (const auto& [key, list] : sharers) {
    const int each = protocol::message_slots / static_cast<int>(list.size());
    if (each == 0) return false;
    for (int index = 0; TaskChain * chain : list) {
      chain->blocks = std::min(chain->blocks, each);
      chain->first_slot = protocol::first_slot_for(key.second) + each * index++;
    }
  }
  return true;
}

/// Gives each chain a block of its own, and shares out the rest. Returns the number used. That
/// exceeds `budget`, but not `resident`, for the chains that need all their blocks.
int spread(TaskChains& chains, int budget, int resident) {
  int needed = 0;
  for (const auto& [key, chain] : chains)
    needed += chain.may_have_pausing_peers() ? chain.blocks : 1;
  const auto yields = [&](const TaskChain& chain) {
    return !chain.may_have_pausing_peers() || needed > resident;
  };
  int wanted = 0;
  int spare = budget;
  for (const auto& [key, chain] : chains) {
    wanted += yields(chain) ? chain.blocks - 1 : 0;
    spare = std::max(spare - (yields(chain) ? 1 : chain.blocks), 0);
  }
  int blocks = 0;
  for (auto& [key, chain] : chains) {
    if (wanted > spare && yields(chain)) chain.blocks = 1 + (chain.blocks - 1) * spare / wanted;
    chain.first_block = blocks;
    blocks += chain.blocks;
  }
  return blocks;
}

/// With more chains than blocks, they take turns in the order of their keys. No block serves two
/// activities, so the first unfinished pair of chains always has both ends running.
int share_blocks(TaskChains& chains, int budget) {
  constexpr int activities = protocol::Mailbox::activities;
  int each = std::max(budget / activities, 1);
  if (std::ranges::any_of(chains,
                          [](const auto& entry) { return entry.second.needs_message_slots(); }))
    each = std::min(each, protocol::message_slots);
  int seen[activities] = {};
  const auto collectives = std::ranges::count_if(
      chains, [](const auto& entry) { return !entry.second.tasks[0].task.is_message(); });
  for (auto& [key, chain] : chains) {
    const int activity = std::get<3>(key);
    const int place = seen[activity]++ % each;
    chain.first_block = activity * each + place;
    if (chain.needs_message_slots())
      chain.first_slot = protocol::first_slot_for(chain.kind()) + place;
    chain.blocks =
        collectives == 1 && chain.may_have_pausing_peers() ? std::min(chain.blocks, each) : 1;
  }
  return each * activities;
}

/// The generic kernel's payload, for `count` tasks that start at `step`. A block that serves
/// several ranks takes the first collective of each before any second one, as separate launches
/// would.
std::vector<std::byte> describe(const TaskChains& chains, std::size_t count, int step, bool pause) {
  std::vector<std::byte> work(count * sizeof(Assignment));
  std::size_t at = 0;
  const auto add = [&](const TaskChain& chain, std::size_t index) {
    const PreparedTask& prepared = chain.tasks[index];
    const auto pieces = std::as_bytes(std::span{prepared.route.uneven()});
    const bool needs_barrier = chain.blocks > 1 || !prepared.task.is_message();
    Assignment assignment{.task = prepared.task,
                          .uneven_at = pieces.empty() ? 0 : static_cast<std::uint32_t>(work.size()),
                          .first_block = static_cast<std::uint16_t>(chain.first_block),
                          .blocks = static_cast<std::uint16_t>(chain.blocks)};
    assignment.task.is_followed = needs_barrier && index + 1 < chain.tasks.size();
    assignment.task.first_step = step;
    assignment.task.pause = pause;
    work.insert(work.end(), pieces.begin(), pieces.end());
    if (prepared.planned != nullptr) {
      assignment.task.program_at = algorithms::put_program(
          work, *prepared.planned, chain.first_slot,
          count == 1 && chain.blocks >= prepared.task.channels, prepared.inputs);
    }
    if (prepared.task.has_parts != 0) {
      work.resize(round_up(work.size(), alignof(algorithms::PartsProgram)));
      assignment.task.program_at = work.size();
      put_items(work, prepared.parts_program);
      work.resize(round_up(work.size(), alignof(ByteRange)));
    }
    std::memcpy(&work[at], &assignment, sizeof assignment);
    at += sizeof assignment;
  };
  for (std::size_t batch = 0; at < count * sizeof(Assignment); ++batch) {
    for (const auto& [key, chain] : chains) {
      if (!is_point_to_point(chain.kind())) {
        if (batch < chain.tasks.size()) add(chain, batch);
      } else if (batch == 0) {
        for (std::size_t index = 0; index < chain.tasks.size(); ++index) add(chain, index);
      }
    }
  }
  if (work.size() > std::numeric_limits<std::int32_t>::max())
    throw ResourceError("the group's calls take more than 2 GiB to describe: split the group");
  return work;
}

/// While a stream waits at one call's gate, nothing else in the launch moves, and a peer may need
/// it to. So only a lone call pauses, or one rank's messages to other hosts once all are under way.
int pauses_of(const TaskChains& chains, bool take_turns) {
  const auto& [first_key, first] = *chains.begin();
  int pauses = first.tasks[0].pauses;
  for (const auto& [key, chain] : chains) {
    if (std::get<0>(key) != std::get<0>(first_key) || chain.tasks.size() > 1) return 0;
    const PreparedTask& prepared = chain.tasks[0];
    if (chain.remote_from != first.remote_from) return 0;
    if (chain.remote_from != nullptr) {
      const bool starts_at_once = chain.needs_message_slots() && prepared.pauses == 1;
      if (take_turns || chain.blocks < prepared.task.channels ||
          (chains.size() > 1 && !starts_at_once))
        return 0;
    }
    pauses = std::min(pauses, prepared.pauses);
  }
  return pauses;
}

/// Nothing unless the peers can use the task's buffers.
std::optional<algorithms::ZeroCopyTask> export_buffers(Launcher& launcher, const GpuRank& rank,
                                                       const PreparedTask& prepared) {
  if (rank.exporter == nullptr) return prepared.with_offer({}, {});
  return rank.exporter->offer(prepared, launcher);
}

void launch_generic(Launcher& launcher, TaskChains& chains, std::span<const LaunchRequest> requests,
                    bool is_only_launch) {
  const int budget = budget_of(requests);
  const int resident = budget * blocks_per_multiprocessor;
  const bool spans_hosts = std::ranges::any_of(
      requests, [](const LaunchRequest& request) { return request.planned != nullptr; });
  const bool has_parts = std::ranges::any_of(requests, [](const LaunchRequest& request) {
    return request.call->parts && !request.planned;
  });
  const bool has_room =
      std::ssize(chains) <= resident && (!spans_hosts || fit_message_slots(chains));
  const int blocks = has_room ? spread(chains, budget, resident) : share_blocks(chains, resident);
  const int pauses = pauses_of(chains, !has_room);
  const auto count = static_cast<int>(requests.size());
  for (int step = 0;; ++step) {
    const bool pause =
        step < pauses && ((is_only_launch && !spans_hosts) || launcher.room_in_queue() > 0);
    const std::vector<std::byte> work = describe(chains, count, step, pause);
    if (has_parts || spans_hosts) {
      launcher.launch<MultihostPayload>(has_parts ? mixed_kernel() : multihost_kernel(), blocks,
                                        work, count);
    } else {
      launcher.launch(generic_kernel(), blocks, work, count);
    }
    if (!pause) return;
    launcher.wait_at(chains.begin()->second.tasks[0].gate_after(step));
  }
}

PreparedTask prepare_across_hosts(Launcher& launcher, const LaunchRequest& request) {
  // Below this, asking the driver about a buffer takes longer than staging it.
  constexpr std::size_t least_zero_copy_bytes = 64 << 10;
  GpuRank& rank = *request.rank;
  PreparedTask prepared(rank.device_comm, rank.schedules->proxy(), *request.call, request.serial,
                        *request.planned);
  if (request.planned->allows_zero_copy && rank.device_comm.topology.can_zero_copy &&
      prepared.task.span >= least_zero_copy_bytes) {
    std::optional<algorithms::Shifts> shifts;
    if (rank.exporter == nullptr) {
      shifts.emplace();
    } else if (any_allocation_is_registered()) {
      shifts = rank.exporter->export_buffer(request.call->input, true, launcher);
    }
    if (shifts) prepared.offer_input(*shifts);
  }
  rank.remote->expect_call(prepared.task.channels, prepared.task.span, launcher.is_captured());
  return prepared;
}

PreparedTask prepare(Launcher& launcher, const LaunchRequest& request, bool is_alone) {
  const GpuRank& rank = *request.rank;
  if (rank.schedules == nullptr) return {rank.device_comm, *request.call, request.serial, is_alone};
  if (request.planned) return prepare_across_hosts(launcher, request);
  return {rank.device_comm, algorithms::within_host(*request.call, rank.schedules->hosts()),
          request.serial, is_alone};
}

}  // namespace

void launch_per_rank(Launcher& launcher, std::span<const LaunchRequest> requests,
                     bool is_only_launch) {
  if (requests.empty()) return;
  TaskChains chains;
  for (const LaunchRequest& request : requests) {
    TaskChain& chain = chains[key_of(request)];
    const algorithms::GpuTask& task =
        chain.tasks.emplace_back(prepare(launcher, request, requests.size() == 1)).task;
    if (request.planned) chain.remote_from = request.rank;
    chain.blocks = std::max(chain.blocks, task.channels);
    if (!task.is_message()) request.rank->note_choice(task.choice);
  }

  // Calls that share a launch all select the generic kernel, so the first speaks for them.
  const PreparedTask& first = chains.begin()->second.tasks[0];
  if (first.kernel == plan::GpuKernel::zero_copy) {
    GpuRank& rank = *requests[0].rank;
    if (const auto offer = export_buffers(launcher, rank, first)) {
      launcher.launch_zero_copy(*offer);
      return rank.note_offer(first.choice, first.task.at.call);
    }
  }
  switch (first.fallback) {
    case plan::GpuKernel::ll: return launcher.launch_ll(first.task);
    case plan::GpuKernel::fixed_rank_ll: return launcher.launch_fixed_rank_ll(first.task);
    case plan::GpuKernel::fixed_rank_parts:
      return launcher.launch_short_parts(first.short_parts(*requests[0].call));
    case plan::GpuKernel::parts: return launcher.launch_parts(first.lone_parts());
    default: return launch_generic(launcher, chains, requests, is_only_launch);
  }
}

}  // namespace allfold::gpu
