#include "plan/gpu_placement.hpp"

#include <algorithm>
#include <set>

#include "allfold/error.hpp"
#include "util/math.hpp"
#include "util/text.hpp"

namespace allfold::plan {
namespace {

constexpr int kib = 1024;
constexpr int most_channels = 128;
/// Enough to fill the links between GPUs. The rest of each GPU stays free for computing.
constexpr int most_multi_gpu_channels = 32;
/// With the uploads and a fused call's sums, and in whole pages, that is under 64 MiB.
constexpr std::uint32_t longest_region = 59 * kib * kib;
constexpr std::uint32_t all_slots_bytes = 33 * kib * kib;
constexpr int all_queues_bytes = 16 * kib * kib;
constexpr int longest_queue_chunk = 128 * kib;
constexpr std::size_t ll128_lines_in_warp = 4;

bool same_launch_group(const GpuPeerInfo& a, const GpuPeerInfo& b) {
  return a.gpu == b.gpu && a.process == b.process;
}

bool run_together(const GpuPeerInfo& a, const GpuPeerInfo& b) {
  return same_launch_group(a, b) || (a.gpu == b.gpu && a.under_mps && b.under_mps);
}

/// Blocks that wait for each other must all be resident, with room left for the kernels ahead of a
/// late rank's. So the ranks on a GPU have at most one block for each multiprocessor among them.
int count_channels(std::span<const GpuPeerInfo> peers, std::span<const GpuPeerInfo> everyone,
                   int channels) {
  for (const GpuPeerInfo& info : peers) {
    const auto sharers = std::ranges::count_if(
        everyone, [&](const GpuPeerInfo& other) { return run_together(info, other); });
    channels = std::min(channels, info.multiprocessors / static_cast<int>(sharers));
  }
  return std::max(channels, 1);
}

Geometry make_geometry(std::uint32_t ranks, std::uint32_t channels, std::uint32_t longest_slot) {
  const std::uint32_t queues = std::clamp(channels / 2, 1U, 32U);
  const std::size_t queue_bytes = round_down(all_queues_bytes / (ranks * queues * 2), 128);
  const std::size_t packet_bytes =
      std::min(round_down(unpacked_bytes / ranks, 128), most_packet_bytes);
  const std::size_t ll128_lines = round_down(packet_bytes / ll128_line_bytes, ll128_lines_in_warp);
  Geometry geometry{.ranks = ranks,
                    .channels = channels,
                    .slot_bytes = 0,
                    .packet_bytes = static_cast<std::uint32_t>(packet_bytes),
                    .queues = queues,
                    .queue_bytes = std::min<std::uint32_t>(queue_bytes, longest_queue_chunk),
                    .ll128_lines = static_cast<std::uint32_t>(ll128_lines)};
  const std::uint32_t room = std::min(all_slots_bytes, longest_region - geometry.region_bytes());
  const std::uint32_t slot_bytes = std::min(room / (2 * channels), longest_slot);
  geometry.slot_bytes = static_cast<std::uint32_t>(round_down(slot_bytes / ranks, 128) * ranks);
  return geometry;
}

/// Across hosts a slot holds a whole chunk, and a rank that is alone on its host stages nothing.
std::uint32_t longest_slot_for(int ranks, bool spans_hosts) {
  if (!spans_hosts) return 512 * kib;
  return ranks == 1 ? kib : kib * kib;
}

}  // namespace

std::map<std::array<char, 16>, int> count_turns(std::span<const GpuPeerInfo> everyone) {
  std::set<std::pair<std::array<char, 16>, std::uint64_t>> seen;
  std::map<std::array<char, 16>, int> turns;
  for (const GpuPeerInfo& info : everyone) {
    if (seen.emplace(info.gpu, info.under_mps ? 0 : info.process).second) ++turns[info.gpu];
  }
  return turns;
}

GpuPlacement::GpuPlacement(std::span<const GpuPeerInfo> peers, int rank,
                           std::span<const GpuPeerInfo> elsewhere)
    : first_epoch(peers[0].first_epoch) {
  const int ranks = static_cast<int>(peers.size());
  if (ranks > max_gpu_ranks) {
    throw InvalidArgumentError(
        concat(elsewhere.empty() ? "size is " : "this host's share of the size is ", ranks,
               ", but a communicator on GPUs has at most ", max_gpu_ranks, " ranks",
               elsewhere.empty() ? "" : " on a host"));
  }
  std::vector everyone(peers.begin(), peers.end());
  everyone.insert(everyone.end(), elsewhere.begin(), elsewhere.end());
  const GpuPeerInfo& own = peers[rank];
  for (int peer = 0; peer < ranks; ++peer) {
    const GpuPeerInfo& info = peers[peer];
    if (same_launch_group(info, own)) launch_group.push_back(peer);
    leads_process &= peer >= rank || info.process != own.process;
    one_process &= info.process == own.process;
    separate_gpus |= info.gpu != own.gpu || info.link != GpuLink::automatic;
    through_host |= info.link == GpuLink::host;
    if (info.block_limit > 0 && (block_limit == 0 || info.block_limit < block_limit))
      block_limit = info.block_limit;
    own_gpus &= std::ranges::count(peers, info.gpu, &GpuPeerInfo::gpu) == 1;
    shares_launches |= std::ranges::any_of(peers.first(peer), [&](const GpuPeerInfo& other) {
      return same_launch_group(info, other);
    });
    time_sliced |= std::ranges::any_of(everyone, [&](const GpuPeerInfo& other) {
      return info.gpu == other.gpu && !run_together(info, other);
    });
  }
  shared_addresses = one_process && !separate_gpus;
  const int most = separate_gpus || !elsewhere.empty() ? most_multi_gpu_channels : most_channels;
  geometry = make_geometry(
      ranks, count_channels(peers, everyone, block_limit > 0 ? std::min(block_limit, most) : most),
      longest_slot_for(ranks, !elsewhere.empty()));
}

GpuTopology topology_of(const Geometry& geometry) {
  return {.ranks = static_cast<int>(geometry.ranks),
          .channels = static_cast<int>(geometry.channels),
          .slot_bytes = geometry.slot_bytes,
          .piece_bytes = geometry.piece_bytes(),
          .packet_bytes = geometry.packet_bytes,
          .queues = static_cast<int>(geometry.queues),
          .queue_bytes = geometry.queue_bytes,
          .ll128_bytes = std::size_t{geometry.ll128_lines} * ll128_data_bytes};
}

GpuTopology GpuPlacement::topology(const Thresholds& thresholds, bool relaxed,
                                   const Links& links) const {
  GpuTopology result = topology_of(geometry);
  result.shared_addresses = shared_addresses;
  result.shares_launches = shares_launches;
  result.time_sliced = time_sliced;
  result.separate_gpus = separate_gpus;
  result.relaxed = relaxed;
  result.multicast = links.multicast;
  result.can_zero_copy =
      links.peer_access && !time_sliced && result.ranks > 1 && result.ranks <= most_zero_copy_ranks;
  if (!links.whole_lines) result.ll128_bytes = 0;
  result.thresholds = thresholds;
  return result;
}

std::string GpuPlacement::describe() const {
  const char* sharing = time_sliced     ? "time-sliced processes on a GPU (MPS would be faster)"
                        : separate_gpus ? "separate GPUs"
                        : one_process   ? "one process on one GPU"
                                        : "processes under MPS";
  return concat(geometry.ranks, " GPU ranks: ", sharing, "; up to ", geometry.channels,
                " blocks and ", format_bytes(geometry.region_bytes()), " of ",
                through_host ? "host" : "GPU", " memory a rank");
}

}  // namespace allfold::plan
