#include "gpu/runtime/resources.hpp"

#include <array>

#include "gpu/launch/sequence.hpp"
#include "gpu/runtime/links.hpp"
#include "plan/gpu_selector.hpp"
#include "util/math.hpp"
#include "util/text.hpp"

namespace allfold::gpu {
namespace {

enum HostMemoryPart : std::uint8_t { mailboxes_part, scratch_part };

static_assert(plan::most_packet_bytes <= block_vector_bytes);

/// A region has the protocols' memory, then room for the rank's uploads and for its launch group's.
std::size_t upload_at(const plan::Geometry& geometry, int index) {
  return round_up(geometry.region_bytes(), 4096) + index * Sequence::upload_bytes;
}

Regions share_scratch(const Setup& setup) {
  const std::size_t bytes = upload_at(setup.placement.geometry, 2);
  if (!setup.placement.through_host) {
    Regions regions = share_gpu_memory(setup, bytes);
    const bool mapped = regions.base != nullptr;
    if (mapped && (!setup.placement.separate_gpus || passes_self_test(setup, regions)))
      return regions;
    log_once(LogLevel::warn, concat(mapped ? "peer access between the GPUs failed its self-test"
                                           : "the GPU ranks cannot map each other's memory",
                                    ", so their data goes through host memory, which is slower"));
  }
  return share_host_memory(setup, scratch_part, bytes);
}

plan::GpuPeerInfo describe_rank(const GpuDevice& gpu, const Settings& settings) {
  return {.process = process_token(),
          .gpu = gpu.uuid(),
          .multiprocessors = gpu.multiprocessors(),
          .under_mps = under_mps(gpu.index()),
          .link = settings.gpu_link,
          .block_limit = settings.gpu_blocks,
          .first_epoch = static_cast<std::uint32_t>(settings.first_epoch)};
}

void start_region(const Setup& setup, std::byte* region) {
  const plan::Geometry& geometry = setup.placement.geometry;
  const std::uint32_t epoch = setup.placement.first_epoch;
  setup.gpu.fill(region, geometry.progress_at(), epoch);
  setup.gpu.fill(region + geometry.progress_at(), sizeof(protocol::DeviceProgress), 0);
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

RankResources::RankResources(bootstrap::Bootstrap& bootstrap, const health::Team& team,
                             const GpuDevice& gpu, const Options& options, const Settings& settings)
    : team_(team),
      gpu_(gpu),
      peers_(bootstrap.all_gather(describe_rank(gpu, settings))),
      placement_(peers_, team.rank()) {
  log_once(LogLevel::info, placement_.describe());
  const Setup setup = this->setup(bootstrap);
  mailboxes_ = share_host_memory(setup, mailboxes_part, sizeof(protocol::Mailbox));
  scratch_ = share_scratch(setup);

  plan::Links links{.peer_access = scratch_.on_host == nullptr};
  links.whole_lines =
      links.peer_access &&
      (!placement_.separate_gpus || all_succeeded(bootstrap, stores_whole_lines(gpu, peers_)));
  if (*options.relaxed && placement_.may_multicast() && links.peer_access)
    multicast_ = map_multicast(setup, scratch_, team);
  if (multicast_) links.multicast = test_nvls(setup, scratch_);

  device_comm_.topology = placement_.topology(settings.thresholds, *options.relaxed, links);
  device_comm_.forced = {options.algorithm, options.protocol};
  plan::check_forced(device_comm_.topology, device_comm_.forced);
  auto& at = device_comm_.at;
  at.scratch = {placement_.geometry, scratch_.base, static_cast<std::uint32_t>(scratch_.stride)};
  at.mailboxes = reinterpret_cast<protocol::Mailbox*>(mailboxes_.base);
  at.rank = team.rank();
  at.system_scope = placement_.separate_gpus || !links.peer_access;
  at.time_sliced = placement_.time_sliced;
  start_region(setup, scratch_.of(team.rank()));
}

std::byte* RankResources::own_uploads() const {
  return scratch_.of(team_.rank()) + upload_at(placement_.geometry, 0);
}

std::byte* RankResources::shared_uploads() const {
  return scratch_.of(placement_.launch_group.front()) + upload_at(placement_.geometry, 1);
}

void RankResources::suspend(bootstrap::Bootstrap& bootstrap) {
  // A peer's last kernel may still write to this rank's region.
  bootstrap.barrier();
  saved_.resize(scratch_.stride);
  gpu_.copy(saved_.data(), scratch_.of(team_.rank()), saved_.size(), "copy scratch memory");
  multicast_.reset();
  unmap_gpu_memory(setup(bootstrap), scratch_);
}

std::optional<Error> RankResources::resume(bootstrap::Bootstrap& bootstrap) {
  if (auto shortage = remap_gpu_memory(setup(bootstrap), scratch_)) return shortage;
  if (device_comm_.topology.multicast != 0) {
    multicast_ = map_multicast(setup(bootstrap), scratch_, team_);
    if (!multicast_) throw CudaError("resume: multicast can no longer be set up");
  }
  gpu_.copy(scratch_.of(team_.rank()), saved_.data(), saved_.size(), "copy scratch memory");
  bootstrap.barrier();
  saved_ = std::vector<std::byte>();
  return std::nullopt;
}

}  // namespace allfold::gpu
