#include "gpu/launch/enqueue.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include "gpu/launch/crew.hpp"
#include "gpu/launch/fused.hpp"
#include "gpu/launch/tasks.hpp"
#include "util/stack_memory.hpp"

namespace allfold::gpu {
namespace {

using Wave = std::vector<Order>;

std::vector<cudaStream_t> streams_of(std::span<const Order> orders, std::span<const Order> pairs) {
  std::vector<cudaStream_t> streams;
  for (const std::span<const Order> list : {orders, pairs}) {
    for (const Order& order : list) {
      if (std::ranges::find(streams, order.stream) == streams.end())
        streams.push_back(order.stream);
    }
  }
  return streams;
}

/// Wave k has each rank's k-th collective, which may read what the one before wrote. There is
/// always a last wave, for the sends and receives to join.
std::vector<Wave> waves_of(std::span<const Order> orders) {
  std::vector<Wave> waves(1);
  StackMemory memory;
  std::pmr::map<const Rank*, std::size_t> collectives(&memory);
  for (const Order& order : orders) {
    if (is_point_to_point(order.call->kind)) continue;
    const std::size_t wave = collectives[order.rank]++;
    if (wave == waves.size()) waves.emplace_back();
    waves[wave].push_back(order);
  }
  return waves;
}

/// Launches the collectives that have all their ranks in the wave, and returns the others.
Wave launch_fused(Launcher& launcher, Wave wave) {
  std::ranges::sort(wave, {}, [](const Order& order) {
    return std::pair{order.rank->team.id(), order.rank->index()};
  });
  Wave left;
  for (auto first = wave.begin(); first != wave.end();) {
    const auto last = std::find_if(first, wave.end(), [&](const Order& order) {
      return order.rank->team.id() != first->rank->team.id();
    });
    if (last - first != first->rank->size() || !try_fused_collective(launcher, {first, last})) {
      left.insert(left.end(), first, last);
    }
    first = last;
  }
  return left;
}

/// Whether an earlier call may fail on the GPU, and leave garbage for this rank to send.
bool may_have_failed(const Rank& rank) {
  return !rank.crew->has_every_rank() || rank.sequence.ever_captured() || rank.has_disagreed;
}

/// Copies the pairs that cannot fail, and adds the others to `tasks`, whose kernel will notice.
void launch_pairs(Launcher& launcher, std::span<const Order> pairs, Wave& tasks) {
  std::vector<protocol::Move> moves;
  for (std::size_t i = 0; i < pairs.size(); i += 2) {
    const Call& send = *pairs[i].call;
    const Call& receive = *pairs[i + 1].call;
    Rank& sender = *pairs[i].rank;
    Rank& receiver = *pairs[i + 1].rank;
    const bool agree = send.type == receive.type && send.count == receive.count;
    if (!agree) sender.has_disagreed = receiver.has_disagreed = true;
    if (agree && (&sender == &receiver || !may_have_failed(sender))) {
      moves.push_back({receive.output, send.input, send.count * size_of(send.type)});
      ++sender.fused.of(send);
      ++receiver.fused.of(receive);
    } else {
      tasks.insert(tasks.end(), {pairs[i], pairs[i + 1]});
    }
  }
  if (moves.empty()) return;
  const Capacity capacity = pairs[0].rank->capacity_for(static_cast<int>(moves.size()));
  launch_moves(launcher, capacity, std::move(moves));
}

}  // namespace

std::vector<Sequence*> own_sequences(std::span<const Order> orders, std::span<const Order> pairs) {
  std::vector<Sequence*> sequences;
  for (const std::span<const Order> list : {orders, pairs}) {
    for (const Order& order : list) {
      Sequence* sequence = &order.rank->sequence;
      if (std::ranges::find(sequences, sequence) == sequences.end()) sequences.push_back(sequence);
    }
  }
  return sequences;
}

Batch::Batch(std::span<const Order> orders, std::span<const Order> pairs,
             std::vector<Sequence*> sequences)
    : orders_(orders), pairs_(pairs) {
  plan_waves();
  const OnGpu on(first().rank->gpu);
  launcher_.emplace(first().rank->starts_early, streams_of(orders, pairs), first().capture,
                    std::move(sequences));
}

void Batch::plan_waves() {
  waves_ = waves_of(orders_);
  if (waves_.size() == 1) return;
  // Communicators whose ranks are all here go first, so as never to be queued behind a wait.
  std::map<std::uint64_t, int> ranks_here;
  for (const Order& order : waves_[0]) ++ranks_here[order.rank->team.id()];
  const auto is_closed = [&](const Order& order) {
    const Rank& rank = *order.rank;
    return ranks_here[rank.team.id()] == rank.size() &&
           (rank.size() == 1 || rank.station.topology.shared_addresses);
  };
  std::vector<Order> sorted(orders_.begin(), orders_.end());
  std::erase_if(sorted, [](const Order& order) { return is_point_to_point(order.call->kind); });
  const auto open = std::stable_partition(sorted.begin(), sorted.end(), is_closed);
  if (open == sorted.begin()) return;
  waves_ = waves_of({sorted.begin(), open});
  first_open_ = waves_.size();
  if (open != sorted.end())
    std::ranges::move(waves_of({open, sorted.end()}), std::back_inserter(waves_));
}

void Batch::launch_all_but_last() {
  Wave all;
  for (; next_ + 1 < waves_.size(); ++next_)
    all.insert(all.end(), waves_[next_].begin(), waves_[next_].end());
  launch_tasks(*launcher_, all, /*is_alone=*/false);
}

bool Batch::launch_next() {
  const OnGpu on(first().rank->gpu);
  Launcher& launcher = *launcher_;
  if (next_ <= first_open_) launcher.discount_entries();
  if (launcher.room_in_queue() <= 0) launch_all_but_last();
  Wave tasks = launch_fused(launcher, std::move(waves_[next_]));
  const bool is_last = ++next_ == waves_.size();
  if (is_last) {
    launch_pairs(launcher, pairs_, tasks);
    std::ranges::copy_if(orders_, std::back_inserter(tasks),
                         [](const Order& order) { return is_point_to_point(order.call->kind); });
  }
  launch_tasks(launcher, tasks, /*is_alone=*/waves_.size() == 1);
  if (is_last) launcher.finish();
  return is_last;
}

}  // namespace allfold::gpu
