// Set-up and teardown of a rank on a GPU.
#include <nvtx3/nvToolsExt.h>

#include <array>
#include <list>
#include <set>
#include <utility>

#include <memory>
#include "core/failure.hpp"
#include "gpu/launch/launch_group.hpp"
#include "gpu/launch/request.hpp"
#include "gpu/memory/ipc_exporter.hpp"
#include "gpu/memory/memory.hpp"
#include "gpu/memory/shared.hpp"
#include "gpu/runtime/backend.hpp"
#include "gpu/runtime/links.hpp"
#include "gpu/runtime/watchdog.hpp"
#include "health/local_backend.hpp"
#include "plan/gpu_selector.hpp"
#include "util/back_off.hpp"
#include "util/math.hpp"
#include "util/process.hpp"
#include "util/text.hpp"

namespace allfold::gpu {
namespace {

enum HostMemoryPart : std::uint8_t { mailboxes_part, scratch_part };

static_assert(plan::most_packet_bytes <= block_vector_bytes);

struct Multicast {
  std::shared_ptr<void> keeper;
  plan::TypeSet types = 0;
};

/// Marks a call for profilers.
class ProfiledRange {
 public:
  explicit ProfiledRange(std::string_view name) {
    std::array<char, 32> title{"allfold::"};
    constexpr std::size_t start = sizeof "allfold::" - 1;
    name.copy(&title[start], title.size() - start - 1);
    nvtxRangePushA(title.data());
  }
  ProfiledRange(const ProfiledRange&) = delete;
  ProfiledRange& operator=(const ProfiledRange&) = delete;
  ~ProfiledRange() { nvtxRangePop(); }
};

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

Multicast try_multicast(const Setup& setup, const Regions& scratch, const health::Team& team,
                        bool relaxed) {
  if (!relaxed || !setup.placement.may_multicast() || scratch.on_host != nullptr) return {};
  Multicast multicast{.keeper = map_multicast(setup, scratch, team)};
  if (!multicast.keeper) return {};
  multicast.types = test_nvls(setup, scratch);
  for (const DataType type : plan::nvls_types) {
    if ((multicast.types & plan::set_of(type)) != 0) continue;
    log_once(LogLevel::warn,
             concat("multicast failed its self-test for ", type, ", which the GPUs add instead"));
  }
  return multicast;
}

plan::GpuTopology find_topology(const Setup& setup, const Regions& scratch, plan::TypeSet multicast,
                                const Options& options, const Thresholds& thresholds) {
  const bool peer_access = scratch.on_host == nullptr;
  const bool whole_lines =
      peer_access && (!setup.placement.separate_gpus ||
                      all_succeeded(setup.bootstrap, stores_whole_lines(setup.gpu, setup.peers)));
  const plan::GpuTopology topology =
      setup.placement.topology(thresholds, *options.relaxed, {peer_access, whole_lines, multicast});
  plan::check_forced(topology, {options.algorithm, options.protocol});
  return topology;
}

algorithms::DeviceComm make_device_comm(const Setup& setup, const Regions& scratch,
                                        const Regions& mailboxes, const plan::GpuTopology& topology,
                                        Choice forced) {
  const plan::GpuPlacement& placement = setup.placement;
  algorithms::DeviceComm device_comm{.topology = topology, .forced = forced};
  device_comm.at.scratch = {placement.geometry, scratch.base,
                            static_cast<std::uint32_t>(scratch.stride)};
  device_comm.at.mailboxes = reinterpret_cast<protocol::Mailbox*>(mailboxes.base);
  device_comm.at.rank = setup.bootstrap.rank();
  device_comm.at.system_scope = placement.separate_gpus || scratch.on_host != nullptr;
  device_comm.at.time_sliced = placement.time_sliced;
  return device_comm;
}

void start_region(const Setup& setup, std::byte* region) {
  constexpr const char* action = "fill scratch memory";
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
  check(cudaMemcpyAsync(region, controls.data(), geometry.inboxes_at(), cudaMemcpyDefault,
                        setup.gpu.stream()),
        action);
  check(cudaStreamSynchronize(setup.gpu.stream()), action);
}

GraphPolicy graph_policy(const Setup& setup, const Settings& settings) {
  return {.is_ordered = settings.gpu_graph_order,
          .needs_other_threads =
              std::ranges::count(setup.peers, process_token(), &plan::GpuPeerInfo::process) > 1};
}

/// Needs the rank's launches to have finished.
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

class GpuBackend final : public health::LocalBackend {
 public:
  GpuBackend(const Setup& setup, health::Team ranks, const Options& options,
             const Settings& settings)
      : LocalBackend(BackendKind::gpu, std::move(ranks)),
        checks_capture_order_(*options.check_capture_order),
        placement_(setup.placement),
        peers_(setup.peers.begin(), setup.peers.end()),
        buffers_(setup.gpu),
        mailboxes_(share_host_memory(setup, mailboxes_part, sizeof(protocol::Mailbox))),
        scratch_(share_scratch(setup)),
        multicast_(try_multicast(setup, scratch_, team(), *options.relaxed)),
        launch_group_(once_in_process<LaunchGroup>(
            setup.team_id, setup.gpu.index(), setup.gpu, setup.placement.launch_group,
            team().size(), upload(setup, setup.placement.launch_group.front(), 1))),
        rank_{team(),
              setup.gpu,
              setup.placement.block_limit,
              settings.gpu_early_start && supports_pdl(),
              make_device_comm(
                  setup, scratch_, mailboxes_,
                  find_topology(setup, scratch_, multicast_.types, options, settings.thresholds),
                  {options.algorithm, options.protocol}),
              launch_group_.get(),
              Sequence(setup.gpu, upload(setup, team().rank(), 0), graph_policy(setup, settings),
                       &launch_group_->sequence())},
        watchdog_(team(), reinterpret_cast<protocol::Mailbox*>(mailboxes_.on_host),
                  setup.placement.first_epoch, settings.failure_grace) {
    const plan::GpuTopology& topology = rank_.device_comm.topology;
    if (topology.can_zero_copy && !topology.shared_addresses) {
      exporter_ = IpcExporter::start(setup, team(), {&rank_.sequence, &launch_group_->sequence()});
      rank_.exporter = exporter_.get();
    }
    start_region(setup, rank_.device_comm.at.scratch.region(team().rank()));
    setup.bootstrap.barrier();
  }

  ~GpuBackend() override {
    try {
      wait_for_kernels([] {});
      const OnGpu on(rank_.gpu);
      const RelaxedCapture relaxed;
      if (rank_.sequence.has_unordered_graphs()) cudaDeviceSynchronize();
    } catch (const Error&) {
      // CUDA has failed or is shutting down, so no kernel is left to wait for.
    }
  }

  void check_buffer(const char* argument, const void* data, std::size_t bytes,
                    std::optional<Stream> stream) override {
    if (!stream) return buffers_.require_reachable(argument, data, bytes);
    buffers_.require_reachable(argument, data, bytes, static_cast<cudaStream_t>(stream->handle));
  }

  [[nodiscard]] std::shared_ptr<void> register_buffer(
      const void* data, const std::shared_ptr<const void>& owner) override {
    return register_memory(data, owner);
  }

  void begin_call(Call& call) override {
    if (checks_capture_order_) return;
    try {
      const OnGpu on(rank_.gpu);
      call.capture = capture_of(static_cast<cudaStream_t>(call.stream.handle));
    } catch (const Error&) {
      // The launch will say why.
    }
  }

  void end_call(const Call& call, bool throws) noexcept override {
    if (!throws || !team().failed()) return;
    hold().set(nullptr);
    fill_output(call, team().rank(), team().size(), rank_.gpu.index());
  }

  void run(const Call& call) override {
    const ProfiledRange range(name(call.kind));
    StreamHold::Calling calling(hold());
    submit_requests({request_for(call)});
    calling.finish();
  }
  void run_group(std::span<const Submission> calls) override try {
    const ProfiledRange range("group");
    std::vector<LaunchRequest> requests;
    requests.reserve(calls.size());
    std::list<StreamHold::Calling> callings;
    std::vector<GpuBackend*> backends;
    for (const Submission& submission : calls) {
      auto* backend = &backend_of<GpuBackend>(submission);
      requests.push_back(backend->request_for(*submission.call));
      if (!backend->hold().is_on() || std::ranges::count(backends, backend) != 0) continue;
      backends.push_back(backend);
      callings.emplace_back(backend->hold());
    }
    submit_requests(std::move(requests));
    for (StreamHold::Calling& calling : callings) calling.finish();
  } catch (...) {
    if (is_refusal(std::current_exception())) throw;
    for (const Submission& submission : calls) {
      health::Monitor& monitor = backend_of<GpuBackend>(submission).team().monitor();
      monitor.fail(in_group_with(std::current_exception(), monitor.rank()));
      submission.backend->notice_failure();
    }
    throw;
  }

  void drain() override {
    wait_for_kernels(check_interrupt);
    watchdog_.collect_reports();
    if (rank_.team.failed()) hold().set(nullptr);
  }
  void notice_failure() noexcept override {
    hold().set(nullptr);
    watchdog_.collect_reports();
  }
  void set_hold(const HoldWatcher& watcher) override { hold().set(watcher); }
  [[nodiscard]] std::optional<Position> position() override {
    return saved_ ? saved_->position : read_position(rank_);
  }
  [[nodiscard]] std::size_t gpu_memory_bytes() const override {
    return scratch_.range != nullptr ? scratch_.stride : 0;
  }

  // The addresses stay reserved and the contents come back, so captured graphs remain valid.
  void suspend(bootstrap::Bootstrap& bootstrap) override {
    const OnGpu on(rank_.gpu);
    const RelaxedCapture relaxed;
    if (rank_.sequence.has_unordered_graphs()) check(cudaDeviceSynchronize(), "finish the graphs");
    // A peer's last kernel may still write to this rank's region.
    bootstrap.barrier();
    Saved saved{std::vector<std::byte>(scratch_.stride), read_position(rank_)};
    copy_region(saved.region.data(), own_region());
    saved_ = std::move(saved);
    multicast_.keeper.reset();
    unmap_gpu_memory(setup_at(bootstrap), scratch_);
  }
  [[nodiscard]] std::optional<Error> resume(bootstrap::Bootstrap& bootstrap) override {
    const OnGpu on(rank_.gpu);
    const RelaxedCapture relaxed;
    const Setup setup = setup_at(bootstrap);
    if (auto shortage = remap_gpu_memory(setup, scratch_)) return shortage;
    if (multicast_.types != 0) {
      multicast_.keeper = map_multicast(setup, scratch_, rank_.team);
      if (!multicast_.keeper) throw CudaError("resume: multicast can no longer be set up");
    }
    copy_region(own_region(), saved_->region.data());
    bootstrap.barrier();
    saved_.reset();
    return std::nullopt;
  }

  [[nodiscard]] Choice last_choice() const override {
    const std::uint64_t offered = rank_.offered_call;
    if (offered == 0 || offered == watchdog_.declined_call()) return rank_.last_choice;
    return rank_.offered_choice;
  }

  [[nodiscard]] StreamHold& hold() { return watchdog_.hold(); }

  LaunchRequest request_for(const Call& call) {
    if (plan::is_multimem(rank_.device_comm.forced.algorithm)) warn_if_overruled(call);
    return make_request(rank_, call);
  }

 private:
  /// What the host keeps of a suspended rank's GPU memory.
  struct Saved {
    std::vector<std::byte> region;
    Position position;
  };

  [[nodiscard]] Setup setup_at(bootstrap::Bootstrap& bootstrap) const {
    return {bootstrap, rank_.team.id(), rank_.gpu, placement_, peers_};
  }
  [[nodiscard]] std::byte* own_region() const {
    return rank_.device_comm.at.scratch.region(rank_.index());
  }
  void copy_region(std::byte* to, const std::byte* from) const {
    constexpr const char* action = "copy scratch memory";
    check(cudaMemcpyAsync(to, from, scratch_.stride, cudaMemcpyDefault, rank_.gpu.stream()),
          action);
    check(cudaStreamSynchronize(rank_.gpu.stream()), action);
  }

  void warn_if_overruled(const Call& call) {
    const Choice forced = rank_.device_comm.forced;
    const plan::GpuCall asked{call.kind, call.count * size_of(call.type), call.type, call.op};
    const char* obstacle = plan::select_gpu(asked, rank_.device_comm.topology, forced).no_multimem;
    if (obstacle == nullptr || rank_.index() != 0 || !obstacles_.insert(obstacle).second) return;
    log_once(LogLevel::warn, concat("algorithm ", forced.algorithm, " is not used for ",
                                    describe(call.signature), ": ", obstacle));
  }

  [[nodiscard]] std::byte* upload(const Setup& setup, int owner, int index) const {
    return scratch_.base + owner * scratch_.stride + upload_at(setup.placement.geometry, index);
  }

  /// Its caller is about to hear of a failure, or to end the communicator, so that holds nothing.
  void wait_for_kernels(void (*meanwhile)()) {
    const OnGpu on(rank_.gpu);
    poll_until(
        spin_then_sleep, [&] { return rank_.sequence.idle() && launch_group_->sequence().idle(); },
        [&](Clock::time_point) {
          if (rank_.team.failed()) hold().set(nullptr);
          meanwhile();
        });
  }

  bool checks_capture_order_;
  plan::GpuPlacement placement_;
  std::vector<plan::GpuPeerInfo> peers_;
  BufferCheck buffers_;
  Regions mailboxes_;
  Regions scratch_;
  Multicast multicast_;
  std::shared_ptr<LaunchGroup> launch_group_;
  GpuRank rank_;
  Watchdog watchdog_;
  std::shared_ptr<IpcExporter> exporter_;
  /// Those that have had their warning.
  std::set<std::string_view> obstacles_;
  std::optional<Saved> saved_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(bootstrap::Bootstrap& bootstrap, health::Team team,
                                      const Options& options, const Settings& settings) {
  const GpuDevice& gpu = GpuDevice::get(options.device->index());
  const OnGpu on(gpu);
  const RelaxedCapture relaxed;
  load_kernels();
  using plan::GpuPeerInfo;
  const std::vector<GpuPeerInfo> peers = bootstrap.all_gather(
      GpuPeerInfo{.process = process_token(),
                  .gpu = gpu.uuid(),
                  .multiprocessors = gpu.multiprocessors(),
                  .under_mps = under_mps(gpu.index()),
                  .link = settings.gpu_link,
                  .block_limit = settings.gpu_blocks,
                  .first_epoch = static_cast<std::uint32_t>(settings.first_epoch)});
  const plan::GpuPlacement placement(peers, team.rank());
  log_once(LogLevel::info, placement.describe());
  const Setup setup{bootstrap, team.id(), gpu, placement, peers};
  return std::make_unique<GpuBackend>(setup, std::move(team), options, settings);
}

}  // namespace allfold::gpu
