#include "gpu/launch/tasks.hpp"

#include <algorithm>
#include <cstring>
#include <limits>
#include <map>
#include <set>
#include <tuple>
#include <vector>

#include "gpu/device/algorithms/express.hpp"
#include "gpu/memory/lender.hpp"

namespace allfold::gpu {
namespace {

using algorithms::PreparedTask;

/// Tasks that must run in order, on the same blocks: a rank's collectives, or its sends to one
/// peer, or its receives from one.
struct Strand {
  std::vector<PreparedTask> tasks;
  int first_block = 0;
  int blocks = 1;
};

/// A send's strand and its receive's differ only in the last field, so all ranks order them alike.
using StrandKey =
    std::tuple<std::uint64_t /*job*/, int /*distance*/, int /*sender*/, int /*activity*/>;
using Strands = std::map<StrandKey, Strand>;

StrandKey key_of(const Order& order) {
  const Rank& rank = *order.rank;
  const Call& call = *order.call;
  const int sender = call.kind == CallKind::recv ? call.peer : rank.index();
  const int receiver = call.kind == CallKind::send ? call.peer : rank.index();
  return {rank.team.id(), (receiver - sender + rank.size()) % rank.size(), sender,
          protocol::Mailbox::activity(call.kind)};
}

/// How many blocks the launch may keep waiting: the shares of its ranks in any one communicator.
int budget_of(std::span<const Order> orders) {
  std::set<const Rank*> ranks;
  std::map<std::uint64_t, int> by_job;
  int budget = 0;
  for (const Order& order : orders) {
    if (!ranks.insert(order.rank).second) continue;
    int& total = by_job[order.rank->team.id()];
    total += static_cast<int>(order.rank->station.at.scratch.geometry().channels);
    budget = std::max(budget, total);
  }
  return budget;
}

/// Gives each strand a block of its own, and shares out the rest. Returns the number used.
int spread(Strands& strands, int budget) {
  int wanted = 0;
  for (const auto& [key, strand] : strands) wanted += strand.blocks - 1;
  const int spare = std::max(budget - static_cast<int>(strands.size()), 0);
  int blocks = 0;
  for (auto& [key, strand] : strands) {
    if (wanted > spare) strand.blocks = 1 + (strand.blocks - 1) * spare / wanted;
    strand.first_block = blocks;
    blocks += strand.blocks;
  }
  return blocks;
}

/// With more strands than blocks, they take turns in the order of their keys. No block serves two
/// activities, so the first unfinished pair of strands always has both ends running.
int take_turns(Strands& strands, int budget) {
  constexpr int activities = protocol::Mailbox::activities;
  const int each = std::max(budget / activities, 1);
  int seen[activities] = {};
  for (auto& [key, strand] : strands) {
    const int activity = std::get<3>(key);
    strand.first_block = activity * each + seen[activity]++ % each;
    strand.blocks = 1;
  }
  return each * activities;
}

/// The task kernel's payload, for `count` tasks that start at `step`. A block that serves several
/// ranks takes the first collective of each before any second one, as separate launches would.
std::vector<std::byte> describe(const Strands& strands, std::size_t count, int step, bool pause) {
  std::vector<std::byte> work(count * sizeof(Assignment));
  std::size_t at = 0;
  const auto add = [&](const Strand& strand, std::size_t index) {
    const PreparedTask& prepared = strand.tasks[index];
    const auto pieces = std::as_bytes(std::span{prepared.route.uneven()});
    const bool needs_barrier = strand.blocks > 1 || !is_point_to_point(prepared.task.kind());
    Assignment assignment{.task = prepared.task,
                          .uneven_at = pieces.empty() ? 0 : static_cast<std::uint32_t>(work.size()),
                          .first_block = static_cast<std::uint16_t>(strand.first_block),
                          .blocks = static_cast<std::uint16_t>(strand.blocks)};
    assignment.task.is_followed = needs_barrier && index + 1 < strand.tasks.size();
    assignment.task.first_step = step;
    assignment.task.pause = pause;
    std::memcpy(&work[at], &assignment, sizeof assignment);
    at += sizeof assignment;
    work.insert(work.end(), pieces.begin(), pieces.end());
  };
  for (std::size_t wave = 0; at < count * sizeof(Assignment); ++wave) {
    for (const auto& [key, strand] : strands) {
      if (!is_point_to_point(strand.tasks[0].task.kind())) {
        if (wave < strand.tasks.size()) add(strand, wave);
      } else if (wave == 0) {
        for (std::size_t index = 0; index < strand.tasks.size(); ++index) add(strand, index);
      }
    }
  }
  if (work.size() > std::numeric_limits<std::uint32_t>::max())
    throw ResourceError("the group's calls take more than 4 GiB to describe: split the group");
  return work;
}

/// While a stream waits at one call's gate, nothing else in the launch moves, and a peer may need
/// it to. So only a lone collective pauses.
int pauses_of(const Strands& strands) {
  const auto& [first_key, first] = *strands.begin();
  int pauses = first.tasks[0].pauses;
  for (const auto& [key, strand] : strands) {
    if (std::get<0>(key) != std::get<0>(first_key) || strand.tasks.size() > 1) return 0;
    pauses = std::min(pauses, strand.tasks[0].pauses);
  }
  return pauses;
}

bool try_offer(Launcher& launcher, Rank& rank, const algorithms::Task& task) {
  if (!algorithms::should_offer(rank.station, task)) return false;
  const auto lent = rank.lender != nullptr ? rank.lender->offer(task, launcher)
                                           : algorithms::with_offer(task, {}, {});
  if (!lent) return false;
  launcher.launch_lent(*lent);
  rank.offered_kind = task.kind();
  rank.offered_call = task.at.call;
  return true;
}

}  // namespace

void launch_tasks(Launcher& launcher, std::span<const Order> orders, bool is_alone) {
  if (orders.empty()) return;
  Strands strands;
  for (const Order& order : orders) {
    Strand& strand = strands[key_of(order)];
    const algorithms::Task& task =
        strand.tasks.emplace_back(order.rank->station, *order.call, order.serial).task;
    strand.blocks = std::max(strand.blocks, task.channels);
    if (!is_point_to_point(task.kind())) order.rank->note_choice(task.choice);
  }
  const algorithms::Task& first = strands.begin()->second.tasks[0].task;
  if (orders.size() == 1 && try_offer(launcher, *orders[0].rank, first)) return;
  if (orders.size() == 1 && algorithms::can_go_express(first))
    return launcher.launch_express(first);

  const int budget = budget_of(orders);
  const int resident = budget * blocks_per_multiprocessor;
  const int blocks =
      std::ssize(strands) <= resident ? spread(strands, budget) : take_turns(strands, resident);
  const int pauses = pauses_of(strands);
  for (int step = 0;; ++step) {
    const bool pause = step < pauses && (is_alone || launcher.room_in_queue() > 0);
    launcher.launch(tasks_kernel(), blocks, describe(strands, orders.size(), step, pause),
                    static_cast<int>(orders.size()));
    if (!pause) return;
    launcher.wait_at(first.at.mailbox().gate);
  }
}

}  // namespace allfold::gpu
