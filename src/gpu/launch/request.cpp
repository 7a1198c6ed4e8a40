#include "gpu/launch/request.hpp"

#include <algorithm>
#include <list>
#include <span>
#include <utility>

#include "gpu/launch/enqueue.hpp"
#include "gpu/launch/launch_group.hpp"
#include "gpu/memory/deferred_free.hpp"

namespace allfold::gpu {
namespace {

/// Sorts by `key`, keeping issue order within one, and returns the runs of equal keys.
template <class Key>
std::vector<std::span<LaunchRequest>> split_by(std::span<LaunchRequest> requests, const Key& key) {
  if (requests.size() > 1) std::ranges::stable_sort(requests, {}, key);
  std::vector<std::span<LaunchRequest>> runs;
  for (auto first = requests.begin(); first != requests.end(); first += std::ssize(runs.back())) {
    const auto differs = [&](const LaunchRequest& request) { return key(request) != key(*first); };
    runs.emplace_back(first, std::find_if(first, requests.end(), differs));
  }
  return runs;
}

LaunchGroup& launch_group_of(const WaitingRequest& waiter) {
  return *waiter.request.rank->launch_group;
}

void wait_for_partners(std::span<LaunchRequest> requests) {
  // By communicator, so that every process launches for several in the same order.
  const auto launch_groups = split_by(requests, [](const LaunchRequest& request) {
    return std::pair{request.rank->communicator(), request.rank->gpu.index()};
  });
  std::vector<WaitingRequest> waiters(requests.size());
  for (std::size_t i = 0; i < requests.size(); ++i) waiters[i].request = requests[i];
  std::size_t arrived = 0;
  try {
    for (const std::span<LaunchRequest> launch_group : launch_groups) {
      launch_group_of(waiters[arrived])
          .arrive(std::span{waiters}.subspan(arrived, launch_group.size()));
      arrived += launch_group.size();
    }
    for (const WaitingRequest& waiter : waiters)
      launch_group_of(waiter).wait(waiter, waiters.size() == 1);
  } catch (...) {
    for (std::size_t i = 0, at = 0; at < arrived; at += launch_groups[i++].size())
      launch_group_of(waiters[at])
          .withdraw(std::span{waiters}.subspan(at, launch_groups[i].size()));
    throw;
  }
}

void launch_alone(std::span<LaunchRequest> requests) {
  const auto place = [](const LaunchRequest& request) {
    return std::pair{request.rank->gpu.index(), request.capture};
  };
  if (requests.empty()) return;
  const auto launching = hold_launching();
  if (requests.size() == 1)
    return Enqueuer(requests, {}, {&requests[0].rank->sequence}).launch_all();
  std::list<Enqueuer> enqueuers;
  for (const std::span<LaunchRequest> run : split_by(requests, place))
    enqueuers.emplace_back(run, std::span<const LaunchRequest>{}, own_sequences(run));
  // In turn, so that no GPU's queue fills with kernels whose partners are yet to be launched.
  while (!enqueuers.empty()) {
    for (auto enqueuer = enqueuers.begin(); enqueuer != enqueuers.end();)
      enqueuer = enqueuer->launch_next() ? enqueuers.erase(enqueuer) : std::next(enqueuer);
  }
}

}  // namespace

LaunchRequest make_request(GpuRank& rank, const Call& call) {
  // A send can finish without waiting, and so without noticing.
  if (call.kind == CallKind::send) rank.team.monitor().check_receiver(call.peer, call);
  auto planned = rank.schedules != nullptr ? rank.schedules->find(call) : nullptr;
  auto* stream = static_cast<cudaStream_t>(call.stream.handle);
  const auto find_capture = [&] {
    const OnGpu on(rank.gpu);
    return capture_of(stream);
  };
  const std::uint64_t capture = call.capture ? *call.capture : find_capture();
  const std::uint64_t number =
      call.is_unordered_capture() ? 0 : ++(capture != 0 ? rank.captured : rank.eager).of(call);
  health::Counters& counters = rank.team.monitor().counters();
  capture != 0 ? counters.count_capture() : counters.count(call);
  return {&rank,
          &call,
          stream,
          capture,
          protocol::Serial::make(number, capture != 0),
          std::move(planned)};
}

void submit_requests(std::vector<LaunchRequest> requests) {
  // Each rank replays its graph when it likes, so captured calls do not wait for partners.
  const auto alone =
      std::stable_partition(requests.begin(), requests.end(), [](const LaunchRequest& request) {
        return request.capture == 0 && request.rank->launch_group->has_partners(*request.call);
      });
  wait_for_partners({requests.begin(), alone});
  launch_alone({alone, requests.end()});
}

}  // namespace allfold::gpu
