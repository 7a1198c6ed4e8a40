#include "gpu/runtime/resources.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "gpu/launch/sequence.hpp"
#include "gpu/runtime/links.hpp"
#include "plan/gpu_rms_norm.hpp"
#include "plan/gpu_selector.hpp"
#include "util/math.hpp"
#include "util/text.hpp"

namespace allfold::gpu {
namespace {

enum HostMemoryPart : std::uint8_t { mailboxes_part, scratch_part, timing_part };

static_assert(plan::most_packet_bytes <= block_vector_bytes);

/// A region has the protocols' memory, then room for the rank's uploads and for its launch group's,
/// and then for a fused call's sums and partial results. Across hosts, the proxy's cursors and the
/// lanes' scratch memory follow.
std::size_t upload_at(const plan::Geometry& geometry, int index) {
  return round_up(geometry.region_bytes(), 4096) + index * Sequence::upload_bytes;
}

std::size_t sums_at(const plan::Geometry& geometry) {
  return round_up(upload_at(geometry, 2), 4096);
}

std::size_t partials_at(const plan::Geometry& geometry) {
  return sums_at(geometry) + plan::sums_scratch_bytes;
}

std::size_t cursors_at(const plan::Geometry& geometry) {
  return partials_at(geometry) + round_up(geometry.channels * plan::channel_partials_bytes, 4096);
}

std::size_t lane_scratch_at(const plan::Geometry& geometry, int ranks) {
  return cursors_at(geometry) + round_up(protocol::ProxyCursors::bytes_for(ranks), 4096);
}

std::size_t region_bytes_across_hosts(const plan::Geometry& geometry, int ranks) {
  const auto most = plan::LaneLimits::on_gpus(static_cast<int>(geometry.channels), 0, 1, true);
  return lane_scratch_at(geometry, ranks) + most.lanes * most.scratch_bytes;
}

/// The worst between any two ranks.
Interconnect find_interconnect(const Setup& setup, std::span<const plan::GpuPeerInfo> peers) {
  Interconnect worst = Interconnect::nvlink;
  if (!setup.placement.separate_gpus || setup.placement.through_host) return worst;
  for (const plan::GpuPeerInfo& peer : peers)
    worst = std::min(worst, setup.gpu.interconnect_to(peer.gpu));
  return std::ranges::min(setup.bootstrap.all_gather(worst));
}

/// Across host bridges or through an IOMMU, peer access over PCIe can be slower than host memory.
bool host_memory_is_faster(const Setup& setup, const Regions& on_gpus) {
  // Only peer access has zero-copy and suspend, so it wins a close race.
  constexpr double margin = 1.25;
  const Seconds peer = time_links(setup, on_gpus);
  const Seconds host = time_links(setup, share_host_memory(setup, timing_part, timed_region_bytes));
  const bool is_faster = host * margin < peer;
  if (setup.team.rank() == 0) {
    log_once(LogLevel::info,
             concat("over PCIe, a test exchange took ", std::lround(peer.count() * 1e6),
                    " µs with peer access and ", std::lround(host.count() * 1e6),
                    " µs through host memory, so the GPUs use ",
                    is_faster ? "host memory" : "peer access"));
  }
  return is_faster;
}

/// Scratch memory on the GPUs. It has no `base`, on any rank, if host memory is to serve instead.
Regions try_gpu_scratch(const Setup& setup, std::size_t bytes, Interconnect interconnect,
                        bool is_forced) {
  const auto give_up = [](const char* reason) {
    log_once(LogLevel::warn,
             concat(reason, ", so their data goes through host memory, which is slower"));
    return Regions{};
  };
  Regions regions = share_gpu_memory(setup, bytes);
  if (regions.base == nullptr || interconnect == Interconnect::none)
    return give_up("the GPU ranks cannot map each other's memory");
  if (setup.placement.separate_gpus && !passes_self_test(setup, regions))
    return give_up("peer access between the GPUs failed its self-test");
  if (interconnect == Interconnect::pcie && !is_forced && host_memory_is_faster(setup, regions))
    return {};
  return regions;
}

/// Returns the types that NVLS adds.
plan::TypeSet try_multicast(const Setup& setup, Regions& scratch) {
  if (!all_succeeded(setup, supports_multicast(setup.gpu))) {
    log_once(LogLevel::info, "the GPUs have no multicast, so relaxed mode changes nothing");
    return 0;
  }
  if (const std::optional<Error> refusal = map_multicast(setup, scratch)) {
    log_once(LogLevel::warn, concat(refusal->what(), "; the GPUs add instead"));
    return 0;
  }
  return test_nvls(setup, scratch);
}

/// Those of the communicator's ranks that are on this host, or else the others.
std::vector<plan::GpuPeerInfo> select_peers(std::span<const plan::GpuPeerInfo> everyone,
                                            const health::Team& team, bool on_host) {
  std::vector<plan::GpuPeerInfo> peers;
  for (int rank = 0, members = 0; rank < std::ssize(everyone); ++rank) {
    const bool is_member = members < team.size() && team.in_communicator(members) == rank;
    members += is_member ? 1 : 0;
    if (is_member == on_host) peers.push_back(everyone[rank]);
  }
  return peers;
}

void start_region(const Setup& setup, std::byte* region) {
  const plan::Geometry& geometry = setup.placement.geometry;
  const std::uint32_t epoch = setup.placement.first_epoch;
  setup.gpu.fill(region, geometry.progress_at(), epoch);
  setup.gpu.fill(region + geometry.progress_at(), sizeof(protocol::DeviceProgress), 0);
  setup.gpu.fill(region + partials_at(geometry), geometry.channels * plan::channel_partials_bytes,
                 0);
  struct alignas(protocol::EpochCell) EpochLine {
    std::array<std::uint32_t, sizeof(protocol::EpochCell) / sizeof epoch> words;
  };
  std::vector<EpochLine> controls(geometry.inboxes_at() / sizeof(EpochLine));
  for (EpochLine& line : controls) line.words.fill(epoch);
  protocol::GpuScratch(geometry, reinterpret_cast<std::byte*>(controls.data()), 0)
      .clear_epoch_flags(0);
  setup.gpu.copy(region, controls.data(), geometry.inboxes_at(), "fill scratch memory");
}

}  // namespace

plan::GpuPeerInfo describe_rank(const GpuDevice& gpu, const Settings& settings) {
  return {.process = process_token(),
          .gpu = gpu.uuid(),
          .multiprocessors = gpu.multiprocessors(),
          .under_mps = gpu.is_under_mps(),
          .link = settings.gpu_link,
          .block_limit = settings.gpu_blocks,
          .first_epoch = static_cast<std::uint32_t>(settings.first_epoch)};
}

RankResources::RankResources(bootstrap::Bootstrap& bootstrap, const health::Team& team,
                             const GpuDevice& gpu, std::span<const plan::GpuPeerInfo> everyone,
                             const Options& options, const Settings& settings)
    : team_(team),
      gpu_(gpu),
      peers_(select_peers(everyone, team, true)),
      placement_(peers_, team.rank(), select_peers(everyone, team, false)) {
  const bool spans_hosts = everyone.size() != peers_.size();
  log_once(LogLevel::info, placement_.describe());
  const Setup setup = this->setup(bootstrap);
  mailboxes_ = share_host_memory(setup, mailboxes_part, sizeof(protocol::Mailbox));

  const std::size_t bytes =
      spans_hosts ? region_bytes_across_hosts(placement_.geometry, team.monitor().size())
                  : cursors_at(placement_.geometry);
  const Interconnect interconnect = find_interconnect(setup, peers_);
  const bool is_forced = std::ranges::count(peers_, GpuLink::peer, &plan::GpuPeerInfo::link) != 0;
  if (!placement_.through_host) scratch_ = try_gpu_scratch(setup, bytes, interconnect, is_forced);
  plan::Links links{.peer_access = scratch_.base != nullptr};
  if (!links.peer_access) scratch_ = share_host_memory(setup, scratch_part, bytes);
  links.whole_lines = links.peer_access && interconnect == Interconnect::nvlink;
  if (*options.relaxed && !spans_hosts && placement_.may_multicast() && links.peer_access)
    links.multicast = try_multicast(setup, scratch_);

  device_comm_.topology = placement_.topology(settings.thresholds, *options.relaxed, links);
  // Across hosts, only messages take these kernels' own algorithms.
  if (!spans_hosts) device_comm_.forced = {options.algorithm, options.protocol};
  plan::check_forced(device_comm_.topology, device_comm_.forced);
  device_comm_.sums_scratch = scratch_.of(team.rank()) + sums_at(placement_.geometry);
  device_comm_.row_partials =
      reinterpret_cast<std::uint64_t*>(scratch_.of(team.rank()) + partials_at(placement_.geometry));
  auto& at = device_comm_.at;
  at.scratch = {placement_.geometry, scratch_.base, static_cast<std::uint32_t>(scratch_.stride)};
  at.mailboxes = reinterpret_cast<protocol::Mailbox*>(mailboxes_.base);
  at.rank = team.rank();
  at.system_scope = placement_.separate_gpus || !links.peer_access;
  at.time_sliced = placement_.time_sliced;
  start_region(setup, scratch_.of(team.rank()));
  if (spans_hosts) gpu.fill(proxy_cursors(), lane_scratch() - proxy_cursors(), 0);
}

RankResources::~RankResources() {
  // After a failure, a late peer's kernel may yet find this rank's hop, and use the view.
  if (!scratch_.multicast || team_.failed()) return;
  const OnGpu on(gpu_);
  const RelaxedCapture relaxed;
  unmap_multicast(gpu_, scratch_);
}

std::byte* RankResources::own_uploads() const {
  return scratch_.of(team_.rank()) + upload_at(placement_.geometry, 0);
}

std::shared_ptr<std::byte> RankResources::shared_uploads() const {
  return {scratch_.keeper,
          scratch_.of(placement_.launch_group.front()) + upload_at(placement_.geometry, 1)};
}

std::byte* RankResources::proxy_cursors() const {
  return scratch_.of(team_.rank()) + cursors_at(placement_.geometry);
}

std::byte* RankResources::lane_scratch() const {
  return scratch_.of(team_.rank()) + lane_scratch_at(placement_.geometry, team_.monitor().size());
}

void RankResources::suspend(bootstrap::Bootstrap& bootstrap) {
  // A peer's last kernel may still write to this rank's region.
  bootstrap.barrier();
  saved_.resize(scratch_.stride);
  gpu_.copy(saved_.data(), scratch_.of(team_.rank()), saved_.size(), "copy scratch memory");
  unmap_multicast(gpu_, scratch_);
  unmap_gpu_memory(setup(bootstrap), scratch_);
}

std::optional<Error> RankResources::resume(bootstrap::Bootstrap& bootstrap) {
  if (auto shortage = remap_gpu_memory(setup(bootstrap), scratch_)) return shortage;
  if (device_comm_.topology.multicast != 0) {
    if (const std::optional<Error> refusal = map_multicast(setup(bootstrap), scratch_))
      throw CudaError(concat("resume: ", refusal->what()), refusal->ranks());
  }
  gpu_.copy(scratch_.of(team_.rank()), saved_.data(), saved_.size(), "copy scratch memory");
  bootstrap.barrier();
  saved_ = std::vector<std::byte>();
  return std::nullopt;
}

}  // namespace allfold::gpu
