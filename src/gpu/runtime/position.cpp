#include "gpu/runtime/position.hpp"

#include <memory>

#include "gpu/launch/launch_group.hpp"

namespace allfold::gpu {

Position read_position(const GpuRank& rank) {
  constexpr const char* action = "read how far the calls have come";
  const OnGpu on(rank.gpu);
  const RelaxedCapture relaxed;
  const protocol::GpuScratch& scratch = rank.device_comm.at.scratch;
  const auto progress = std::make_unique<protocol::DeviceProgress>();
  const auto fetch = [&](auto& to, const auto& from) {
    check(cudaMemcpyAsync(&to, &from, sizeof to, cudaMemcpyDefault, rank.gpu.stream()), action);
    check(cudaStreamSynchronize(rank.gpu.stream()), action);
  };
  fetch(*progress, scratch.progress(rank.index()));
  if (rank.launch_group->has_every_rank())
    fetch(progress->single_launch, scratch.progress(0).single_launch);

  Position position;
  const auto finished = [&](const protocol::CallCounter& counter) {
    if (counter.first_failed != 0 &&
        (position.failed_call == 0 || counter.call < position.failed_call))
      position.failed_call = counter.call;
    return counter.finished();
  };
  position.collectives =
      finished(progress->collectives) + progress->single_launch + rank.single_launch.collectives;
  position.failed_collective = progress->collectives.signature;
  for (int peer = 0; peer < rank.size(); ++peer) {
    position.sent.push_back(finished(progress->sends[peer]) + rank.single_launch.sends[peer]);
    position.received.push_back(finished(progress->receives[peer]) +
                                rank.single_launch.receives[peer]);
  }
  return position;
}

}  // namespace allfold::gpu
