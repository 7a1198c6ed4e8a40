#include "gpu/runtime/proxy_resources.hpp"

#include <algorithm>

#include "gpu/memory/deferred_free.hpp"
#include "util/math.hpp"
#include "util/text.hpp"

namespace allfold::gpu {
namespace {

/// What a rank's scratch memory has room for.
struct LaneRoom {
  std::size_t staging_bytes;
  std::uint32_t blocks;
  std::uint32_t is_on_gpu;
};

LaneRoom room_in(const RankResources& local) {
  const plan::Geometry& geometry = local.placement().geometry;
  return {geometry.ranks == 1 ? SIZE_MAX : std::size_t{geometry.channels} * geometry.slot_bytes,
          geometry.channels, local.gpu_memory_bytes() != 0 ? 1U : 0U};
}

/// Null unless a NIC may write to this GPU, and its kernels then see the writes with no flush.
std::shared_ptr<std::byte> allocate_for_nic(const GpuDevice& gpu, std::size_t bytes) {
  // Over NVLink-C2C, the proxy's word could overtake what the NIC writes over PCIe.
  if (gpu.attribute(CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES) != 0)
    return nullptr;
  void* memory = nullptr;
  if (gpu.attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING) <
          CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER ||
      cudaMalloc(&memory, bytes) != cudaSuccess)
    return nullptr;
  return freed_when_idle(gpu, memory, cudaFree);
}

}  // namespace

ProxyResources::ProxyResources(bootstrap::Bootstrap& bootstrap, const GpuDevice& gpu,
                               const RankResources& local, std::unique_ptr<RemoteHosts> remote,
                               const Options& options, const Settings& settings)
    : remote_(std::move(remote)) {
  LaneRoom least = room_in(local);
  for (const LaneRoom& room : bootstrap.all_gather(least)) {
    least.staging_bytes = std::min(least.staging_bytes, room.staging_bytes);
    least.blocks = std::min(least.blocks, room.blocks);
    all_use_gpu_memory_ &= room.is_on_gpu != 0;
  }
  plan::MultihostTopology topology{plan::Hosts(bootstrap.hosts())};
  topology.on_gpus = topology.stages_transfers = true;
  topology.limits = plan::LaneLimits::on_gpus(static_cast<int>(least.blocks), least.staging_bytes,
                                              remote_->connections(), remote_->uses_rdma());
  topology.force(options.algorithm, options.protocol);
  topology.thresholds = settings.thresholds;

  protocol::ProxyEndpoint proxy =
      algorithms::proxy_endpoint(topology.limits, bootstrap.rank(), bootstrap.size());
  const std::size_t mailbox_bytes =
      round_up(protocol::ProxyMailbox::bytes_for(bootstrap.size()), 4096);
  const std::size_t network_bytes = proxy.network_at(protocol::proxy_slots);
  pinned_ = allocate_pinned(gpu, mailbox_bytes + network_bytes);
  if (remote_->may_reach_gpu_memory()) on_gpu_ = allocate_for_nic(gpu, network_bytes);
  if (on_gpu_) gpu.fill(on_gpu_.get(), network_bytes, 0);

  const ProxyMemory memory{reinterpret_cast<protocol::ProxyMailbox*>(pinned_.get()),
                           {pinned_.get() + mailbox_bytes, network_bytes},
                           {on_gpu_.get(), on_gpu_ ? network_bytes : 0},
                           [&gpu](void* to, const void* from, std::size_t bytes) {
                             gpu.copy(to, from, bytes, "test the NIC's way to the GPU");
                           },
                           local.placement().time_sliced};
  if (!remote_->start(bootstrap, memory)) on_gpu_.reset();

  std::byte* mapped = nullptr;
  check(cudaHostGetDevicePointer(reinterpret_cast<void**>(&mapped), pinned_.get(), 0),
        "map host memory");
  proxy.mailbox = reinterpret_cast<protocol::ProxyMailbox*>(mapped);
  proxy.cursors = reinterpret_cast<protocol::ProxyCursors*>(local.proxy_cursors());
  proxy.network = mapped + mailbox_bytes;
  proxy.network_on_gpu = on_gpu_.get();
  proxy.scratch = local.lane_scratch();
  schedules_ = std::make_unique<algorithms::Schedules>(std::move(topology), proxy,
                                                       remote_->most_copied_bytes());
}

}  // namespace allfold::gpu
