#include "gpu/runtime/position.hpp"

#include <memory>

#include "gpu/launch/crew.hpp"

namespace allfold::gpu {

Position read_position(const Rank& rank) {
  constexpr const char* action = "read how far the calls have come";
  const OnGpu on(rank.gpu);
  const RelaxedCapture relaxed;
  const protocol::Scratch& scratch = rank.station.at.scratch;
  const auto progress = std::make_unique<protocol::Progress>();
  const auto fetch = [&](auto& to, const auto& from) {
    check(cudaMemcpyAsync(&to, &from, sizeof to, cudaMemcpyDefault, rank.gpu.stream()), action);
    check(cudaStreamSynchronize(rank.gpu.stream()), action);
  };
  fetch(*progress, scratch.progress(rank.index()));
  if (rank.crew->has_every_rank()) fetch(progress->fused, scratch.progress(0).fused);

  Position position;
  const auto finished = [&](const protocol::Tally& tally) {
    if (tally.first_failed != 0 && (position.failed_call == 0 || tally.call < position.failed_call))
      position.failed_call = tally.call;
    return tally.finished();
  };
  position.collectives = finished(progress->collectives) + progress->fused + rank.fused.collectives;
  position.failed_collective = progress->collectives.signature;
  for (int peer = 0; peer < rank.size(); ++peer) {
    position.sent.push_back(finished(progress->sends[peer]) + rank.fused.sends[peer]);
    position.received.push_back(finished(progress->receives[peer]) + rank.fused.receives[peer]);
  }
  return position;
}

}  // namespace allfold::gpu
