#include "gpu/launch/group.hpp"

#include <algorithm>
#include <list>
#include <span>
#include <utility>

#include "gpu/launch/crew.hpp"
#include "gpu/launch/enqueue.hpp"
#include "gpu/memory/rest.hpp"

namespace allfold::gpu {
namespace {

/// Sorts by `key`, keeping issue order within one, and returns the runs of equal keys.
template <class Key>
std::vector<std::span<Order>> split_by(std::span<Order> orders, const Key& key) {
  if (orders.size() > 1) std::ranges::stable_sort(orders, {}, key);
  std::vector<std::span<Order>> runs;
  for (auto first = orders.begin(); first != orders.end(); first += std::ssize(runs.back())) {
    const auto differs = [&](const Order& order) { return key(order) != key(*first); };
    runs.emplace_back(first, std::find_if(first, orders.end(), differs));
  }
  return runs;
}

Crew& crew_of(const Seat& seat) { return *seat.order.rank->crew; }

void meet(std::span<Order> orders) {
  // By job, so that every process launches for several communicators in the same order.
  const auto crews = split_by(orders, [](const Order& order) {
    return std::pair{order.rank->team.id(), order.rank->gpu.index()};
  });
  std::vector<Seat> seats(orders.size());
  for (std::size_t i = 0; i < orders.size(); ++i) seats[i].order = orders[i];
  std::size_t arrived = 0;
  try {
    for (const std::span<Order> crew : crews) {
      crew_of(seats[arrived]).arrive(std::span{seats}.subspan(arrived, crew.size()));
      arrived += crew.size();
    }
    for (const Seat& seat : seats) crew_of(seat).wait(seat, seats.size() == 1);
  } catch (...) {
    for (std::size_t i = 0, at = 0; at < arrived; at += crews[i++].size())
      crew_of(seats[at]).withdraw(std::span{seats}.subspan(at, crews[i].size()));
    throw;
  }
}

void launch_alone(std::span<Order> orders) {
  const auto place = [](const Order& order) {
    return std::pair{order.rank->gpu.index(), order.capture};
  };
  if (orders.empty()) return;
  const auto launching = hold_launching();
  if (orders.size() == 1) return Batch(orders, {}, {&orders[0].rank->sequence}).launch_all();
  std::list<Batch> batches;
  for (const std::span<Order> run : split_by(orders, place))
    batches.emplace_back(run, std::span<const Order>{}, own_sequences(run));
  // In turn, so that no GPU's queue fills with kernels whose partners are yet to be launched.
  while (!batches.empty()) {
    for (auto batch = batches.begin(); batch != batches.end();)
      batch = batch->launch_next() ? batches.erase(batch) : std::next(batch);
  }
}

}  // namespace

Order make_order(Rank& rank, const Call& call) {
  // A send can finish without waiting, and so without noticing.
  if (call.kind == CallKind::send) rank.team.check_receiver(call);
  auto* stream = static_cast<cudaStream_t>(call.stream.handle);
  const auto find_capture = [&] {
    const OnGpu on(rank.gpu);
    return capture_of(stream);
  };
  const std::uint64_t capture = call.capture ? *call.capture : find_capture();
  const std::uint64_t number =
      call.is_unordered_capture() ? 0 : ++(capture != 0 ? rank.captured : rank.eager).of(call);
  return {&rank, &call, stream, capture, protocol::Serial::make(number, capture != 0)};
}

void run_orders(std::vector<Order> orders) {
  // Each rank replays its graph when it likes, so captured calls do not meet.
  const auto alone = std::stable_partition(orders.begin(), orders.end(), [](const Order& order) {
    return order.capture == 0 && order.rank->crew->meets(*order.call);
  });
  meet({orders.begin(), alone});
  launch_alone({alone, orders.end()});
}

}  // namespace allfold::gpu
