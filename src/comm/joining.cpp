// Making a communicator from a unique id or a launcher, by `split`, and by `shrink`; grow.cpp has
// `grow`. All of them go through `set_up`.
#include <set>

#include "allfold/system.hpp"
#include "comm/agreement.hpp"
#include "comm/state.hpp"
#include "core/failure.hpp"
#include "cpu/backend.hpp"
#include "gpu/runtime/backend.hpp"
#include "health/shrink.hpp"
#include "multihost/backend.hpp"
#include "multihost/gpu_hosts.hpp"
#include "plan/gpu_topology.hpp"

namespace allfold::comm {
namespace {

void log_choices(const bootstrap::Bootstrap& bootstrap, const Options& options,
                 const Settings& settings) {
  if (plan::is_multimem(options.algorithm) &&
      (options.device->is_cpu() || bootstrap.spans_hosts())) {
    log_once(LogLevel::warn, concat("algorithm ", options.algorithm,
                                    " is not used by ranks on the CPU or on several hosts"));
  }
  // The back end for several hosts logs a line of its own.
  if (settings.log != LogLevel::info || bootstrap.spans_hosts()) return;
  const std::set processes(bootstrap.processes().begin(), bootstrap.processes().end());
  const Device device = *options.device;
  const std::string hardware = device.is_cpu() ? concat(options.instruction_set, " kernels")
                                               : gpu::describe_device(device.index()).name;
  log_once(LogLevel::info,
           concat("version ", version(), ": size ", bootstrap.size(), ", processes ",
                  processes.size(), ", device ", name(device), " (", hardware, "), algorithm ",
                  options.algorithm, ", protocol ", options.protocol, ", timeout ",
                  options.timeout->count(), " s", *options.relaxed ? ", relaxed mode" : ""));
}

std::unique_ptr<health::Monitor> make_monitor(bootstrap::Bootstrap& bootstrap,
                                              const Options& options) {
  if (!bootstrap.spans_hosts())
    return std::make_unique<health::Monitor>(bootstrap, *options.device, *options.timeout);
  return std::make_unique<health::Monitor>(bootstrap.size(), bootstrap.rank(), bootstrap.hash(),
                                           *options.device, *options.timeout);
}

std::unique_ptr<Backend> make_backend(bootstrap::Bootstrap& bootstrap, health::Monitor& monitor,
                                      const Options& options, const Settings& settings) {
  if (options.device->is_cuda()) {
    auto remote = bootstrap.spans_hosts()
                      ? multihost::make_remote_hosts(bootstrap, monitor, options, settings)
                      : nullptr;
    return gpu::make_backend(bootstrap, monitor, options, settings, std::move(remote));
  }
  if (bootstrap.spans_hosts())
    return multihost::make_backend(bootstrap, monitor, options, settings, gpu::device_of);
  const health::Team team(monitor, bootstrap.members(), bootstrap.processes());
  return cpu::make_backend(bootstrap, team, options, settings, gpu::device_of);
}

/// Rethrows. If the system or CUDA refused this rank, its error names it, as its peers' errors do.
[[noreturn]] void rethrow_naming(int rank) {
  try {
    throw;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::resource && error.kind() != ErrorKind::cuda) throw;
    as_seen_by_peers(std::current_exception(), rank).raise();
  }
}

}  // namespace

void CommunicatorState::throw_if_aborted(std::uint64_t before) const {
  if (aborts_.load() != before) throw AbortedError("set-up was aborted");
}

void CommunicatorState::set_up(const bootstrap::Rendezvous& rendezvous,
                               const bootstrap::Watch& watch,
                               const RetryCheck::ParentHistory* shrunk) {
  // An earlier attempt at `shrink`. A rank that has returned with it must not carry on as well.
  if (monitor_) monitor_->vote([](health::Vote& vote) { vote.superseded = 1; });
  release();
  size_ = rendezvous.size;
  rank_ = rendezvous.rank;
  throw_if_aborted(0);
  const auto watch_all = [&] {
    throw_if_aborted(0);
    if (watch) watch();
  };
  bootstrap::Bootstrap bootstrap(rendezvous, *options_.timeout, watch_all, settings_);

  // These outlive the report of a failure, so the peers hear its cause before anything else.
  std::unique_ptr<health::Monitor> monitor;
  std::unique_ptr<Backend> backend;
  Lineage lineage;
  try {
    bootstrap.run([&] {
      // The file is read once all ranks have arrived, so that all hear at once if one cannot.
      if (!tuning_) tuning_ = Tuning::load(settings_.tuning_path);
      agree_on_configuration(bootstrap, options_, *tuning_, has_parent_, settings_);
      if (shrunk != nullptr) {
        retry_check_ = std::make_shared<RetryCheck>(
            *shrunk, bootstrap.all_gather(RetryCheck::progress_of(*shrunk)));
      }
      monitor = make_monitor(bootstrap, options_);
      lineage = find_lineage(bootstrap, *monitor, parent_, name(), settings_);
      monitor->observe(settings_.trace_folder.empty()
                           ? nullptr
                           : health::TraceFile::open(settings_.trace_folder, settings_.trace_calls),
                       *options_.check_finite);
      backend = make_backend(bootstrap, *monitor, options_, settings_);
      bootstrap.finish();
    });
  } catch (...) {
    if (monitor) monitor->fail(as_seen_by_peers(std::current_exception(), rank_));
    throw;
  }
  if (rank_ == 0) log_choices(bootstrap, options_, settings_);
  id_ = bootstrap.id();
  hosts_.reset();
  if (bootstrap.spans_hosts()) hosts_.emplace(bootstrap.hosts());
  const std::lock_guard lock(mutex_);
  if (name_.empty()) name_ = lineage.default_name;
  monitor->set_name(name_);
  offer_ = std::move(lineage.offer);
  monitor_ = std::move(monitor);
  backend_ = std::move(backend);
}

void CommunicatorState::descend_from(CommunicatorState& parent, std::string_view suffix) {
  tuning_ = parent.tuning_;
  parent_ = Ancestor::of(*parent.monitor_);
  if (name().empty()) set_name(concat(parent.name(), suffix));
}

void CommunicatorState::open() {
  progress_ = CallProgress(size_);
  has_joined_.store(true);
  lifecycle_.store(Lifecycle::ready);
  if (aborts_.load() != 0) abort();
}

void CommunicatorState::join(const bootstrap::Rendezvous& rendezvous,
                             const bootstrap::Watch& watch) {
  try {
    set_up(rendezvous, watch, nullptr);
  } catch (...) {
    if (has_parent_) throw;
    rethrow_naming(rank_);
  }
  open();
}

void CommunicatorState::join_split_of(CommunicatorState& parent, int color, int key) {
  const CallLock call_lock(parent);
  has_parent_ = true;
  descend_from(parent, concat("/", color));
  // The parent's other ranks live on, and keep their global ranks.
  std::int64_t& reserved = parent_->identity.reserved_ranks;
  for (int rank = 0; rank < parent.size_; ++rank)
    reserved = std::max<std::int64_t>(
        reserved, parent.monitor_->board().slot(rank).identity.load().global_rank + 1);
  retry_check_ = parent.retry_check_;
  ancestors_ = parent.ancestors_;
  std::erase_if(ancestors_, [](const auto& each) { return each.expired(); });
  ancestors_.emplace_back(parent.descendants_);
  for (const auto& each : ancestors_) {
    if (const auto ancestor = each.lock()) ancestor->add(weak_from_this());
  }
  parent.drain();
  parent.monitor_->throw_if_failed();
  const std::uint64_t call = parent.monitor_->record(Signature::of(CallKind::split));
  const auto watch = [&, before = parent.aborts_.load()] {
    if (parent.aborts_.load() != before) parent.monitor_->throw_if_failed();
    throw_if_aborted(0);
  };
  const auto join_at = std::bind_front(&CommunicatorState::join, this);
  const Call split{.kind = CallKind::split, .signature = Signature::of(CallKind::split)};
  try {
    parent.backend_->split({parent.id_, {call, 0, split.signature}, color, key, watch, join_at});
  } catch (...) {
    parent.progress_.fail(split);
    rethrow_naming(parent.rank_);
  }
  parent.progress_.finish(split);
}

void CommunicatorState::join_survivors_of(CommunicatorState& parent, std::span<const int> exclude,
                                          const ShrinkOptions& safeguards) {
  const CallLock call_lock(parent);
  has_parent_ = true;
  descend_from(parent, "");
  const auto watch = [&, before = parent.aborts_.load()] {
    parent.throw_if_aborted(before);
    throw_if_aborted(0);
  };
  const auto set_up_at = [&](const std::vector<int>& members,
                             const bootstrap::Rendezvous& rendezvous,
                             const bootstrap::Watch& watch_members) {
    const RetryCheck::ParentHistory history = parent.history_for_shrink(members);
    set_up(rendezvous, watch_members, &history);
  };
  try {
    parent.backend_->shrink({parent.id_, exclude,
                             safeguards.require_majority.value_or(settings_.shrink_majority),
                             *options_.timeout, watch, set_up_at});
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::peer_lost && error.kind() != ErrorKind::timeout) throw;
    parent.monitor_->named(error).raise();
  }
  survivors_ = retry_check_->survivors();
  if (!safeguards.check_retry.value_or(settings_.shrink_check_retry) || !retry_check_->is_armed())
    retry_check_.reset();
  open();
}

}  // namespace allfold::comm
