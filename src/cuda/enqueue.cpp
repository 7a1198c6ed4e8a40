#include "cuda/enqueue.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include "cuda/fused.hpp"
#include "cuda/rest.hpp"
#include "cuda/tasks.hpp"

namespace allfold::cuda {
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
  std::map<const Rank*, std::size_t> collectives;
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
    return std::pair{order.rank->session.job(), order.rank->index()};
  });
  Wave left;
  for (auto first = wave.begin(); first != wave.end();) {
    const auto last = std::find_if(first, wave.end(), [&](const Order& order) {
      return order.rank->session.job() != first->rank->session.job();
    });
    if (last - first != first->rank->size() || !try_fused_collective(launcher, {first, last})) {
      left.insert(left.end(), first, last);
    }
    first = last;
  }
  return left;
}

/// Copies the pairs that agree, and adds the others to `tasks`, whose kernel will report them.
void launch_pairs(Launcher& launcher, std::span<const Order> pairs, Wave& tasks) {
  std::vector<protocol::Move> moves;
  for (std::size_t i = 0; i < pairs.size(); i += 2) {
    const Call& send = *pairs[i].call;
    const Call& receive = *pairs[i + 1].call;
    if (send.type == receive.type && send.count == receive.count) {
      moves.push_back({receive.output, send.input, send.count * size_of(send.type)});
    } else {
      tasks.insert(tasks.end(), {pairs[i], pairs[i + 1]});
    }
  }
  if (moves.empty()) return;
  const Capacity capacity = pairs[0].rank->capacity_for(static_cast<int>(moves.size()));
  launch_moves(launcher, capacity, std::move(moves));
}

}  // namespace

void enqueue(std::span<const Order> orders, std::span<const Order> pairs,
             std::vector<Sequence*> sequences) {
  const Order& first = orders.empty() ? pairs[0] : orders[0];
  const OnGpu on(first.rank->gpu);
  const auto launching = hold_launching();
  Launcher launcher(first.rank->starts_early, streams_of(orders, pairs), first.capture,
                    std::move(sequences));
  std::vector<Wave> waves = waves_of(orders);
  for (Wave& wave : waves) {
    const bool is_last = &wave == &waves.back();
    Wave tasks = launch_fused(launcher, std::move(wave));
    if (is_last) {
      launch_pairs(launcher, pairs, tasks);
      std::ranges::copy_if(orders, std::back_inserter(tasks),
                           [](const Order& order) { return is_point_to_point(order.call->kind); });
    }
    launch_tasks(launcher, tasks);
  }
  launcher.finish();
}

}  // namespace allfold::cuda
