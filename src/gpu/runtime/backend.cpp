// A rank on a GPU: its calls, its failure and its end.
#include "gpu/runtime/backend.hpp"

#include <nvtx3/nvToolsExt.h>

#include <array>
#include <list>
#include <memory>
#include <set>
#include <utility>

#include "core/failure.hpp"
#include "gpu/launch/launch_group.hpp"
#include "gpu/launch/request.hpp"
#include "gpu/memory/ipc_exporter.hpp"
#include "gpu/memory/memory.hpp"
#include "gpu/runtime/observer.hpp"
#include "gpu/runtime/position.hpp"
#include "gpu/runtime/proxy_resources.hpp"
#include "gpu/runtime/resources.hpp"
#include "gpu/runtime/watchdog.hpp"
#include "health/local_backend.hpp"
#include "plan/gpu_selector.hpp"
#include "util/back_off.hpp"
#include "util/process.hpp"
#include "util/text.hpp"

namespace allfold::gpu {
namespace {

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

GraphPolicy graph_policy(std::span<const plan::GpuPeerInfo> everyone, const Settings& settings) {
  return {.is_ordered = settings.gpu_graph_order,
          .needs_other_threads =
              std::ranges::count(everyone, process_token(), &plan::GpuPeerInfo::process) > 1};
}

std::shared_ptr<LaunchGroup> join_launch_group(const health::Team& team, const GpuDevice& gpu,
                                               std::span<const plan::GpuPeerInfo> everyone,
                                               const RankResources& resources) {
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(everyone); ++rank) {
    if (everyone[rank].process == process_token() && everyone[rank].gpu == gpu.uuid())
      ranks.push_back(rank);
  }
  const bool are_all = ranks.size() == everyone.size() && team.size() == std::ssize(everyone);
  return once_in_process<LaunchGroup>(team.monitor().id(), gpu.index(), gpu, ranks, are_all,
                                      resources.shared_uploads());
}

class GpuBackend final : public health::LocalBackend {
 public:
  /// Collective among the ranks of this host, which `bootstrap` has.
  GpuBackend(bootstrap::Bootstrap& bootstrap, health::Monitor& monitor, const GpuDevice& gpu,
             std::span<const plan::GpuPeerInfo> everyone, const Options& options,
             const Settings& settings)
      : LocalBackend(BackendKind::gpu, {monitor, bootstrap.members(), bootstrap.processes()}),
        checks_capture_order_(*options.check_capture_order),
        buffers_(gpu),
        resources_(bootstrap, team(), gpu, everyone, options, settings),
        launch_group_(join_launch_group(team(), gpu, everyone, resources_)),
        rank_{team(),
              gpu,
              resources_.placement().block_limit,
              settings.gpu_early_start && supports_pdl(),
              resources_.device_comm(),
              launch_group_.get(),
              Sequence(gpu, resources_.own_uploads(), graph_policy(everyone, settings),
                       &launch_group_->sequence())},
        observer_(rank_, resources_.mailboxes()[team().rank()], resources_.placement().first_epoch),
        watchdog_(team(), resources_.mailboxes(), resources_.placement().first_epoch,
                  settings.failure_grace, [this] { observer_.collect(); }) {
    const plan::GpuTopology& topology = rank_.device_comm.topology;
    if (topology.can_zero_copy && !topology.shared_addresses) {
      exporter_ = IpcExporter::start(resources_.setup(bootstrap),
                                     {&rank_.sequence, &launch_group_->sequence()});
      rank_.exporter = exporter_.get();
    }
    bootstrap.barrier();
  }

  ~GpuBackend() override {
    try {
      wait_for_kernels([] {});
      observer_.collect();
    } catch (const std::exception&) {
      // If CUDA has failed, that has set `may_have_untracked_kernels_`.
    }
    const OnGpu on(rank_.gpu);
    const RelaxedCapture relaxed;
    if (may_have_untracked_kernels_ || rank_.sequence.has_unordered_graphs())
      cudaDeviceSynchronize();
  }

  /// Collective among all ranks. It completes the set-up of a communicator that spans hosts.
  void span_hosts(bootstrap::Bootstrap& bootstrap, std::unique_ptr<RemoteHosts> remote,
                  const Options& options, const Settings& settings) {
    proxy_.emplace(bootstrap, rank_.gpu, resources_, std::move(remote), options, settings);
    rank_.remote = &proxy_->remote();
    rank_.schedules = &proxy_->schedules();
    watchdog_.watch(proxy_->remote());
  }

  void check_buffer(const char* argument, const void* data, std::size_t bytes,
                    const Stream* stream) override {
    if (stream == nullptr) return buffers_.require_reachable(argument, data, bytes);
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
    fill_output(call, rank_.index(), rank_.size(), rank_.gpu);
  }

  void run(const Call& call) override try {
    const ProfiledRange range(name(call.kind));
    StreamHold::Calling calling(hold());
    submit_requests({request_for(call)});
    calling.finish();
  } catch (...) {
    note_error(std::current_exception());
    throw;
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
      auto& backend = backend_of<GpuBackend>(submission);
      backend.note_error(std::current_exception());
      health::Monitor& monitor = backend.team().monitor();
      monitor.fail(in_group_with(std::current_exception(), monitor.rank()));
      backend.notice_failure();
    }
    throw;
  }

  void drain() override {
    wait_for_kernels(check_interrupt);
    watchdog_.collect_reports();
    if (rank_.stamps != nullptr) observer_.collect();
    if (rank_.team.failed()) hold().set(nullptr);
  }
  void notice_failure() noexcept override {
    hold().set(nullptr);
    watchdog_.collect_reports();
    if (proxy_) proxy_->remote().notice_failure();
  }
  void refresh_statistics() override {
    observer_.fetch_replays();
    observer_.collect();
  }
  void mark_ready(std::uint64_t burst, Stream stream) override {
    StreamHold::Calling calling(hold());
    observer_.mark_ready(burst, static_cast<cudaStream_t>(stream.handle));
    calling.finish();
  }
  void set_hold(const HoldWatcher& watcher) override { hold().set(watcher); }
  [[nodiscard]] std::optional<Position> position() override {
    return suspended_at_ ? *suspended_at_ : read_position(rank_);
  }
  [[nodiscard]] std::size_t gpu_memory_bytes() const override {
    return !proxy_ || proxy_->all_use_gpu_memory() ? resources_.gpu_memory_bytes() : 0;
  }

  void split(const health::SplitRequest& request) override {
    proxy_ ? proxy_->remote().split(request) : LocalBackend::split(request);
  }
  void shrink(const health::ShrinkRequest& request) override {
    proxy_ ? proxy_->remote().shrink(request) : LocalBackend::shrink(request);
  }

  void suspend(bootstrap::Bootstrap& bootstrap) override {
    const OnGpu on(rank_.gpu);
    const RelaxedCapture relaxed;
    if (rank_.sequence.has_unordered_graphs()) check(cudaDeviceSynchronize(), "finish the graphs");
    suspended_at_ = read_position(rank_);
    observer_.fetch_replays();
    observer_.set_suspended(true);
    bootstrap.on_this_host([&](bootstrap::Bootstrap& host) { resources_.suspend(host); });
  }
  [[nodiscard]] std::optional<Error> resume(bootstrap::Bootstrap& bootstrap) override {
    const OnGpu on(rank_.gpu);
    const RelaxedCapture relaxed;
    std::optional<Error> shortage;
    bootstrap.on_this_host([&](bootstrap::Bootstrap& host) { shortage = resources_.resume(host); });
    if (proxy_) shortage = agree_on_shortage(bootstrap, shortage);
    if (!shortage) suspended_at_.reset();
    observer_.set_suspended(shortage.has_value());
    return shortage;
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
  /// If any host lacks the memory to resume, the others give theirs up again.
  std::optional<Error> agree_on_shortage(bootstrap::Bootstrap& bootstrap,
                                         const std::optional<Error>& on_host) {
    const bool is_short = on_host && std::ranges::count(on_host->ranks(), rank_.index()) != 0;
    const std::vector<char> all = bootstrap.all_gather<char>(is_short ? 1 : 0);
    std::vector<int> ranks;
    for (int rank = 0; rank < bootstrap.size(); ++rank) {
      if (all[rank] != 0) ranks.push_back(rank);
    }
    if (ranks.empty()) return std::nullopt;
    if (!on_host)
      bootstrap.on_this_host([&](bootstrap::Bootstrap& host) { resources_.suspend(host); });
    return shortage_error(std::move(ranks), resources_.gpu_memory_bytes());
  }

  /// A CUDA error may have come between a launch and the event that tells of its end.
  void note_error(const std::exception_ptr& thrown) {
    may_have_untracked_kernels_ |= as_seen_by_peers(thrown, 0).kind() == ErrorKind::cuda;
  }

  void warn_if_overruled(const Call& call) {
    const Choice forced = rank_.device_comm.forced;
    const plan::GpuCall asked{call.kind, call.count * size_of(call.type), call.type, call.op};
    const char* obstacle = plan::select_gpu(asked, rank_.device_comm.topology, forced).no_multimem;
    if (obstacle == nullptr || rank_.index() != 0 || !obstacles_.insert(obstacle).second) return;
    log_once(LogLevel::warn, concat("algorithm ", forced.algorithm, " is not used for ",
                                    describe(call.signature), ": ", obstacle));
  }

  /// A failure ends the stream's hold, since the caller is about to hear of it or to leave.
  void wait_for_kernels(void (*meanwhile)()) try {
    const OnGpu on(rank_.gpu);
    poll_until(
        spin_then_sleep, [&] { return rank_.sequence.idle() && launch_group_->sequence().idle(); },
        [&](Clock::time_point) {
          if (rank_.team.failed()) hold().set(nullptr);
          meanwhile();
        });
  } catch (...) {
    note_error(std::current_exception());
    throw;
  }

  bool checks_capture_order_;
  bool may_have_untracked_kernels_ = false;
  BufferCheck buffers_;
  RankResources resources_;
  std::shared_ptr<LaunchGroup> launch_group_;
  GpuRank rank_;
  Observer observer_;
  /// Only across hosts.
  std::optional<ProxyResources> proxy_;
  Watchdog watchdog_;
  std::shared_ptr<IpcExporter> exporter_;
  /// The reasons against a forced multimem algorithm that have had their warning.
  std::set<std::string_view> obstacles_;
  /// The position cannot be read from the GPU while the rank is suspended.
  std::optional<Position> suspended_at_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(bootstrap::Bootstrap& bootstrap, health::Monitor& monitor,
                                      const Options& options, const Settings& settings,
                                      std::unique_ptr<RemoteHosts> remote) {
  const GpuDevice& gpu = GpuDevice::get(options.device->index());
  const OnGpu on(gpu);
  const RelaxedCapture relaxed;
  load_kernels();
  const std::vector<plan::GpuPeerInfo> everyone =
      bootstrap.all_gather(describe_rank(gpu, settings));
  excuse_time_slices(monitor.board(), gpu, everyone);
  std::unique_ptr<GpuBackend> backend;
  bootstrap.on_this_host([&](bootstrap::Bootstrap& host) {
    backend = std::make_unique<GpuBackend>(host, monitor, gpu, everyone, options, settings);
  });
  if (remote) backend->span_hosts(bootstrap, std::move(remote), options, settings);
  return backend;
}

}  // namespace allfold::gpu
