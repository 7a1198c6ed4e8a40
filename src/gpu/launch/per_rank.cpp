#include "gpu/launch/enqueue.hpp"

#include <algorithm>
#include <cstring>
#include <limits>
#include <map>
#include <set>
#include <tuple>
#include <vector>

#include "gpu/memory/ipc_exporter.hpp"

namespace allfold::gpu {
namespace {

using algorithms::PreparedTask;

/// Tasks that must run in order, on the same blocks: a rank's collectives, or its sends to one
/// peer, or its receives from one.
struct TaskChain {
  std::vector<PreparedTask> tasks;
  int first_block = 0;
  int blocks = 1;
};

/// A send's chain and its receive's differ only in the last field, so all ranks order them alike.
using ChainKey =
    std::tuple<std::uint64_t /*team*/, int /*distance*/, int /*sender*/, int /*activity*/>;
using TaskChains = std::map<ChainKey, TaskChain>;

ChainKey key_of(const LaunchRequest& request) {
  const GpuRank& rank = *request.rank;
  const Call& call = *request.call;
  const int sender = call.kind == CallKind::recv ? call.peer : rank.index();
  const int receiver = call.kind == CallKind::send ? call.peer : rank.index();
  return {rank.team.id(), (receiver - sender + rank.size()) % rank.size(), sender,
          protocol::Mailbox::activity(call.kind)};
}

/// How many blocks the launch may keep waiting: the shares of its ranks in any one communicator.
int budget_of(std::span<const LaunchRequest> requests) {
  std::set<const GpuRank*> ranks;
  std::map<std::uint64_t, int> by_team;
  int budget = 0;
  for (const LaunchRequest& request : requests) {
    if (!ranks.insert(request.rank).second) continue;
    int& total = by_team[request.rank->team.id()];
    total += static_cast<int>(request.rank->device_comm.at.scratch.geometry().channels);
    budget = std::max(budget, total);
  }
  return budget;
}

/// Gives each chain a block of its own, and shares out the rest. Returns the number used.
int spread(TaskChains& chains, int budget) {
  int wanted = 0;
  for (const auto& [key, chain] : chains) wanted += chain.blocks - 1;
  const int spare = std::max(budget - static_cast<int>(chains.size()), 0);
  int blocks = 0;
  for (auto& [key, chain] : chains) {
    if (wanted > spare) chain.blocks = 1 + (chain.blocks - 1) * spare / wanted;
    chain.first_block = blocks;
    blocks += chain.blocks;
  }
  return blocks;
}

/// With more chains than blocks, they take turns in the order of their keys. No block serves two
/// activities, so the first unfinished pair of chains always has both ends running.
int share_blocks(TaskChains& chains, int budget) {
  constexpr int activities = protocol::Mailbox::activities;
  const int each = std::max(budget / activities, 1);
  int seen[activities] = {};
  for (auto& [key, chain] : chains) {
    const int activity = std::get<3>(key);
    chain.first_block = activity * each + seen[activity]++ % each;
    chain.blocks = 1;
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
    const bool needs_barrier = chain.blocks > 1 || !is_point_to_point(prepared.task.kind());
    Assignment assignment{.task = prepared.task,
                          .uneven_at = pieces.empty() ? 0 : static_cast<std::uint32_t>(work.size()),
                          .first_block = static_cast<std::uint16_t>(chain.first_block),
                          .blocks = static_cast<std::uint16_t>(chain.blocks)};
    assignment.task.is_followed = needs_barrier && index + 1 < chain.tasks.size();
    assignment.task.first_step = step;
    assignment.task.pause = pause;
    std::memcpy(&work[at], &assignment, sizeof assignment);
    at += sizeof assignment;
    work.insert(work.end(), pieces.begin(), pieces.end());
  };
  for (std::size_t batch = 0; at < count * sizeof(Assignment); ++batch) {
    for (const auto& [key, chain] : chains) {
      if (!is_point_to_point(chain.tasks[0].task.kind())) {
        if (batch < chain.tasks.size()) add(chain, batch);
      } else if (batch == 0) {
        for (std::size_t index = 0; index < chain.tasks.size(); ++index) add(chain, index);
      }
    }
  }
  if (work.size() > std::numeric_limits<std::uint32_t>::max())
    throw ResourceError("the group's calls take more than 4 GiB to describe: split the group");
  return work;
}

/// While a stream waits at one call's gate, nothing else in the launch moves, and a peer may need
/// it to. So only a lone collective pauses.
int pauses_of(const TaskChains& chains) {
  const auto& [first_key, first] = *chains.begin();
  int pauses = first.tasks[0].pauses;
  for (const auto& [key, chain] : chains) {
    if (std::get<0>(key) != std::get<0>(first_key) || chain.tasks.size() > 1) return 0;
    pauses = std::min(pauses, chain.tasks[0].pauses);
  }
  return pauses;
}

/// Nothing unless the peers can use the task's buffers.
std::optional<algorithms::ZeroCopyTask> export_buffers(Launcher& launcher, const GpuRank& rank,
                                                       const algorithms::GpuTask& task) {
  if (rank.exporter == nullptr) return algorithms::with_offer(task, {}, {});
  return rank.exporter->offer(task, launcher);
}

void launch_generic(Launcher& launcher, TaskChains& chains, std::span<const LaunchRequest> requests,
                    bool is_only_launch) {
  const int budget = budget_of(requests);
  const int resident = budget * blocks_per_multiprocessor;
  const int blocks =
      std::ssize(chains) <= resident ? spread(chains, budget) : share_blocks(chains, resident);
  const int pauses = pauses_of(chains);
  for (int step = 0;; ++step) {
    const bool pause = step < pauses && (is_only_launch || launcher.room_in_queue() > 0);
    launcher.launch(generic_kernel(), blocks, describe(chains, requests.size(), step, pause),
                    static_cast<int>(requests.size()));
    if (!pause) return;
    launcher.wait_at(chains.begin()->second.tasks[0].task.at.mailbox().gate);
  }
}

}  // namespace

void launch_per_rank(Launcher& launcher, std::span<const LaunchRequest> requests,
                     bool is_only_launch) {
  if (requests.empty()) return;
  TaskChains chains;
  for (const LaunchRequest& request : requests) {
    TaskChain& chain = chains[key_of(request)];
    const algorithms::GpuTask& task = chain.tasks
                                          .emplace_back(request.rank->device_comm, *request.call,
                                                        request.serial, requests.size() == 1)
                                          .task;
    chain.blocks = std::max(chain.blocks, task.channels);
    if (!is_point_to_point(task.kind())) request.rank->note_choice(task.choice);
  }

  // Calls that share a launch all select the generic kernel, so the first speaks for them.
  const PreparedTask& first = chains.begin()->second.tasks[0];
  if (first.kernel == plan::GpuKernel::zero_copy) {
    GpuRank& rank = *requests[0].rank;
    if (const auto offer = export_buffers(launcher, rank, first.task)) {
      launcher.launch_zero_copy(*offer);
      rank.offered_choice = first.choice;
      rank.offered_call = first.task.at.call;
      return;
    }
  }
  switch (first.fallback) {
    case plan::GpuKernel::ll: return launcher.launch_ll(first.task);
    case plan::GpuKernel::fixed_rank_ll: return launcher.launch_fixed_rank_ll(first.task);
    default: return launch_generic(launcher, chains, requests, is_only_launch);
  }
}

}  // namespace allfold::gpu
