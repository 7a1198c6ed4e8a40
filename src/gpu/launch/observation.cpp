#include "gpu/launch/observation.hpp"

#include <algorithm>

#include "gpu/memory/deferred_free.hpp"
#include "gpu/runtime/backend.hpp"

namespace allfold::gpu {
namespace {

void launch_stamps(Launcher& launcher, std::span<const LaunchRequest> requests, bool is_end) {
  for (const LaunchRequest& request : requests) {
    const GpuRank* const rank = request.rank;
    const Call* const call = request.call;
    if (rank->stamps == nullptr) continue;
    const algorithms::StampRecord record{
        call->signature, call->number,           call->bytes,
        is_end,          launcher.is_captured(), rank->device_comm.at.mark};
    launcher.launch_with(stamp_kernel(), 1, 1,
                         algorithms::Stamp{record, rank->stamps, &rank->device_comm.at.progress()});
  }
}

bool is_scanned(const LaunchRequest& request) {
  return request.rank->team.monitor().checks_finite() && reduces_floats(*request.call);
}

void launch_scans(Launcher& launcher, const GpuRank& rank, const Call& call) {
  constexpr std::size_t least_share = std::size_t{16} * block_threads;
  const std::size_t most_blocks = std::size_t{8} * rank.gpu.multiprocessors();
  for (const ScannedRun& run : runs_of_input(call, rank.index(), rank.size())) {
    launcher.launch_with(scan_kernel(), std::min(divide_up(run.count, least_share), most_blocks),
                         block_threads,
                         algorithms::InputScan{run, &rank.device_comm.at.progress().non_finite});
  }
}

}  // namespace

bool is_observed(std::span<const LaunchRequest> requests) {
  return std::ranges::any_of(requests, [](const LaunchRequest& request) {
    return request.rank->team.monitor().is_observed();
  });
}

void launch_before(Launcher& launcher, std::span<const LaunchRequest> requests) {
  launch_stamps(launcher, requests, false);
  std::vector<protocol::Endpoint> scanned;
  for (const LaunchRequest& request : requests) {
    if (!is_scanned(request)) continue;
    launch_scans(launcher, *request.rank, *request.call);
    protocol::Endpoint& at = scanned.emplace_back(request.rank->device_comm.at);
    at.call = request.call->number;
    at.signature = request.call->signature;
  }
  // Ranks that share the launch must all have reported before any of them waits.
  for (const protocol::Endpoint& at : scanned) launcher.launch_with(report_scan_kernel(), 1, 1, at);
  for (const protocol::Endpoint& at : scanned)
    launcher.launch_with(hold_scanned_kernel(), 1, block_threads, at);
}

void launch_after(Launcher& launcher, std::span<const LaunchRequest> requests) {
  launch_stamps(launcher, requests, true);
}

void digest_blocks(const numeric::DigestedBuffer& buffer, std::uint64_t* digests, int device,
                   Stream stream) {
  if (buffer.bytes == 0) return;
  const OnGpu on(GpuDevice::get(device));
  const auto launching = hold_launching();
  numeric::DigestedBuffer work = buffer;
  void* arguments[] = {&work, static_cast<void*>(&digests)};
  launch_plainly(digest_kernel(), buffer.blocks(), block_threads, arguments,
                 static_cast<cudaStream_t>(stream.handle));
}

bool is_capturing(int device, Stream stream) {
  const OnGpu on(GpuDevice::get(device));
  return capture_of(static_cast<cudaStream_t>(stream.handle)) != 0;
}

}  // namespace allfold::gpu
