#include "gpu/runtime/position.hpp"

#include <memory>
#include <vector>

#include "gpu/launch/launch_group.hpp"

namespace allfold::gpu {

Position read_position(const GpuRank& rank) {
  const OnGpu on(rank.gpu);
  const RelaxedCapture relaxed;
  const protocol::Endpoint& at = rank.device_comm.at;
  const auto fetch = [&](auto* to, const auto* from, std::size_t count) {
    rank.gpu.copy(to, from, count * sizeof *to, "read how far the calls have come");
  };
  const auto progress = std::make_unique<protocol::DeviceProgress>();
  fetch(progress.get(), &at.progress(), 1);
  if (rank.launch_group->has_every_rank())
    fetch(&progress->single_launch, &at.scratch.progress(0).single_launch, 1);
  // For each peer, its sends and then its receives.
  std::vector<protocol::CallCounter> messages(std::size_t{2} * rank.size());
  if (rank.schedules != nullptr)
    fetch(messages.data(), &rank.schedules->proxy().cursors->messages(CallKind::send, 0),
          messages.size());
  for (int member = 0; member < rank.team.size(); ++member) {
    const std::size_t peer = rank.team.in_communicator(member);
    messages[2 * peer] = progress->sends[member];
    messages[2 * peer + 1] = progress->receives[member];
  }

  Position position;
  const auto finished = [&](const protocol::CallCounter& counter) {
    if (counter.first_failed != 0 &&
        (position.failed_call == 0 || counter.call < position.failed_call))
      position.failed_call = counter.call;
    return counter.finished();
  };
  position.collectives = finished(progress->collectives) - progress->extra_batches +
                         progress->single_launch.calls + rank.single_launch.collectives;
  position.failed_collective = progress->collectives.signature;
  for (std::size_t peer = 0; peer < messages.size() / 2; ++peer) {
    position.sent.push_back(finished(messages[2 * peer]) + rank.single_launch.sends[peer]);
    position.received.push_back(finished(messages[2 * peer + 1]) +
                                rank.single_launch.receives[peer]);
  }
  return position;
}

}  // namespace allfold::gpu
