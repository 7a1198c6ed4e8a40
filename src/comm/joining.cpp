// The three ways in which a communicator is set up.
#include <algorithm>
#include <numeric>
#include <set>
#include <thread>

#include "allfold/system.hpp"
#include "bootstrap/machine.hpp"
#include "comm/state.hpp"
#include "core/failure.hpp"
#include "cpu/backend.hpp"
#include "gpu/runtime/backend.hpp"
#include "health/shrink.hpp"
#include "multihost/backend.hpp"
#include "plan/gpu_topology.hpp"
#include "util/standard_descriptors.hpp"

namespace allfold::comm {
namespace {

/// Ranks that cannot reach the host on which their id was made may yet all be here, and need no
/// other. They have this long to find each other.
constexpr Seconds time_to_meet_without_maker{1};

/// How a rank tells the others of its host that the job spans hosts.
constexpr const char* moving_on = "set-up moves to the network";

/// What all ranks must have chosen alike.
struct Terms {
  std::uint64_t first_epoch;
  std::uint16_t on_gpu;
  std::uint16_t relaxed;
  std::uint16_t algorithm;
  std::uint16_t protocol;
  Thresholds thresholds;

  [[nodiscard]] std::vector<std::string> spelled() const {
    std::vector<std::string> terms{on_gpu != 0 ? "device cuda" : "device cpu",
                                   relaxed != 0 ? "relaxed mode" : "exact mode",
                                   concat("algorithm ", static_cast<Algorithm>(algorithm)),
                                   concat("protocol ", static_cast<Protocol>(protocol)),
                                   concat("ALLFOLD_FIRST_EPOCH=", first_epoch)};
    for (const std::string& line : thresholds.to_strings())
      terms.push_back(concat(line, " (ALLFOLD_TUNING)"));
    return terms;
  }
  bool operator==(const Terms&) const = default;
};

/// The first step of a set-up, which ends once all ranks have arrived.
template <class Bootstrap>
void agree_on_secret(Bootstrap& bootstrap, const bootstrap::Rendezvous& place) {
  const auto all = bootstrap.all_gather(std::array{place.secret, place.scheduler_job});
  if (place.on_meeting) place.on_meeting();
  constexpr std::array differences{
      " hold the same unique id, but their secrets differ; give every rank the same "
      "ALLFOLD_SECRET, and each job an id of its own",
      " are in different jobs of a scheduler; give each job a MASTER_PORT of its own, or to unite "
      "them unset SLURM_JOB_ID, PBS_JOBID and LSB_JOBID"};
  for (std::size_t kind = 0; kind < differences.size(); ++kind) {
    int first = -1;
    for (int rank = 0; rank < bootstrap.size(); ++rank) {
      if (all[rank][kind] == bootstrap::Digest{}) continue;
      if (first < 0) first = rank;
      if (all[rank][kind] == all[first][kind]) continue;
      throw MismatchError(concat("set-up: rank ", first, " and rank ", rank, differences[kind]),
                          {first, rank});
    }
  }
}

template <class Bootstrap>
void agree_on_terms(Bootstrap& bootstrap, const Options& options, Settings& settings,
                    bool has_parent) {
  std::vector<Terms> all = bootstrap.all_gather(Terms{
      settings.first_epoch, static_cast<std::uint16_t>(options.device->is_cuda()),
      static_cast<std::uint16_t>(*options.relaxed), static_cast<std::uint16_t>(options.algorithm),
      static_cast<std::uint16_t>(options.protocol), settings.thresholds});
  // Files that agreed for the parent may differ for this size, and survivors must be able to go on.
  if (has_parent) {
    settings.thresholds = all[0].thresholds;
    for (Terms& terms : all) terms.thresholds = settings.thresholds;
  }
  for (int rank = 1; rank < bootstrap.size(); ++rank) {
    if (all[rank] == all[0]) continue;
    const auto first = all[0].spelled();
    const auto other = all[rank].spelled();
    const auto [a, b] = std::mismatch(first.begin(), first.end() - 1, other.begin());
    throw MismatchError(concat("set-up: rank 0 has ", *a, ", rank ", rank, " has ", *b), {0, rank});
  }
}

template <class Bootstrap>
std::shared_ptr<RetryCheck> compare_progress(Bootstrap& bootstrap,
                                             const RetryCheck::ParentHistory& past) {
  return std::make_shared<RetryCheck>(past, bootstrap.all_gather(RetryCheck::progress_of(past)));
}

void log_choices(const bootstrap::Bootstrap& bootstrap, const Options& options) {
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

void warn_if_multimem_is_forced(const Options& options) {
  if (!plan::is_multimem(options.algorithm)) return;
  log_once(LogLevel::warn, concat("algorithm ", options.algorithm,
                                  " is not used by ranks on the CPU or on several hosts"));
}

/// A rank that has only just arrived has not yet found its way to other hosts, if there is one.
bootstrap::Client* await_guest(const std::function<bootstrap::Client*(bool)>& find_guest) {
  const Clock::time_point deadline = deadline_after(Seconds{0.3});
  while (Clock::now() < deadline && find_guest(false) == nullptr)
    std::this_thread::sleep_for(std::chrono::milliseconds{1});
  return find_guest(false);
}

/// The hub has a socket for each rank, and every process has each other one's allocator file.
std::string descriptors_needed(int size) {
  return concat("; setting up ", size, " ranks needs up to ", 2 * size + 8,
                " free ones in each process");
}

}  // namespace

void CommunicatorState::throw_if_aborted(std::uint64_t before) const {
  if (aborts_.load() != before) throw AbortedError("set-up was aborted");
}

// This waits until the ranks have met, so that all hear at once of a file that one cannot read.
void CommunicatorState::choose_thresholds(Medium medium) {
  if (!tuning_) tuning_ = Tuning::load(settings_.tuning_path);
  settings_.thresholds = tuning_->select(medium, size_);
  if (rank_ != 0 || settings_.tuning_path.empty()) return;
  std::string moved;
  for (const std::string& line : settings_.thresholds.to_strings()) {
    if (!line.ends_with("default")) moved += concat(moved.empty() ? "" : ", ", line);
  }
  log_once(LogLevel::info, concat(settings_.tuning_path, " gives ", size_, " ranks ",
                                  moved.empty() ? "no threshold" : moved));
}

void CommunicatorState::set_up(const bootstrap::Rendezvous& place) {
  const StandardDescriptorGuard guard;
  // An earlier attempt at `shrink`. A rank that has returned with it must not carry on as well.
  if (monitor_) monitor_->vote([](health::Vote& vote) { vote.superseded = 1; });
  release();
  size_ = place.size;
  rank_ = place.rank;
  id_ = place.id;
  hosts_.reset();
  throw_if_aborted(0);
  const std::function<void()> watch = [&] {
    throw_if_aborted(0);
    if (place.watch) place.watch();
  };
  const bootstrap::Rendezvous* wide =
      bootstrap::server_address_of(place.id).port != 0 ? &place : nullptr;
  std::optional<bootstrap::Client> guest;
  const auto warning = std::make_shared<bootstrap::LateWarning>("set-up", rank_, *options_.timeout);
  // Ranks that are missing here may be waiting on other hosts.
  warning->obstacle = [&] { return guest ? guest->unreached() : ""; };
  const auto find_guest = [&](bool is_needed) {
    if (wide == nullptr && place.across_hosts) wide = place.across_hosts(is_needed);
    if (wide != nullptr && !guest)
      guest.emplace(*wide, settings_, *options_.timeout, watch, warning);
    return guest ? &*guest : nullptr;
  };
  if (wide != nullptr) find_guest(true);
  if (!place.spans_hosts && try_on_host(place, find_guest, watch, warning)) return;
  // A launcher may count several nodes on one host.
  const std::optional<UniqueId> local_id = set_up_across_hosts(*wide, *guest);
  if (!local_id) return;
  bootstrap::Rendezvous here = *wide;
  here.id = *local_id;
  set_up_on_host(here, watch, warning);
}

// The ranks look for each other here first, so that one host needs no network.
bool CommunicatorState::try_on_host(const bootstrap::Rendezvous& place,
                                    const std::function<bootstrap::Client*(bool)>& find_guest,
                                    const std::function<void()>& watch,
                                    const std::shared_ptr<bootstrap::LateWarning>& warning) {
  const bootstrap::ServerAddress venue = bootstrap::server_address_of(place.id);
  const bool may_span_hosts = venue.port != 0 || place.across_hosts;
  bootstrap::Rendezvous here = place;
  if (may_span_hosts && !settings_.host_id.empty())
    here.id = bootstrap::derive_id(place.id, settings_.host_id);
  // On its maker's host an id needs no maker, but a rank without a timeout has no other way to
  // learn that the job is over.
  const bool needs_maker = bootstrap::is_other_machine(venue.machine);
  const bool watches_maker =
      venue.machine != 0 && venue.port != 0 && bootstrap::is_unlimited(*options_.timeout);
  bootstrap::Client* guest = nullptr;
  bool have_met = false;
  here.on_meeting = [&] {
    have_met = true;
    if (guest != nullptr) guest->note_meeting_on_host();
    if (place.on_meeting) place.on_meeting();
  };
  const Clock::time_point deadline = deadline_after(time_to_meet_without_maker);
  bool called_off = false;
  try {
    set_up_on_host(
        here,
        [&] {
          watch();
          if (have_met) return;
          guest = find_guest(false);
          called_off = guest != nullptr && guest->sees_other_hosts();
          if (called_off) throw AbortedError(moving_on);
          if (guest != nullptr) guest->throw_if_rank_is_lost();
          if (Clock::now() < deadline) return;
          if (watches_maker && guest != nullptr) guest->throw_if_maker_has_gone();
          if (!needs_maker) return;
          if (guest != nullptr) return guest->throw_if_maker_is_out_of_reach();
          throw InvalidArgumentError(
              "unique id is for one host only, and was made on another host or in another network "
              "namespace; generate one that is not local, in a process that may open a TCP port");
        },
        warning);
    return true;
  } catch (const Error& error) {
    if (called_off) return false;
    if (!may_span_hosts || have_met) throw;
    // Another rank of this host may have heard first, and left.
    const ErrorKind kind = error.kind();
    const bool was_left =
        (kind == ErrorKind::aborted || kind == ErrorKind::peer_lost) && !error.ranks().empty();
    const bool was_told = was_left && std::string_view{error.what()}.ends_with(moving_on);
    if (was_left) guest = was_told ? find_guest(true) : await_guest(find_guest);
    // Ranks that come later hear of this failure only if the meeting has seen one of these leave.
    if (kind == ErrorKind::mismatch && venue.port != 0) find_guest(true)->ask_for_other_hosts();
    if (guest == nullptr) throw;
    if (was_told || (was_left && guest->ask_for_other_hosts())) return false;
    if (kind != ErrorKind::timeout) throw;
    throw TimeoutError(error.what() + guest->unreached(), error.ranks());
  }
}

std::optional<UniqueId> CommunicatorState::set_up_across_hosts(const bootstrap::Rendezvous& place,
                                                               bootstrap::Client& guest) {
  std::unique_ptr<health::Monitor> monitor;
  std::unique_ptr<Backend> backend;
  std::optional<plan::Hosts> hosts;
  try {
    agree_on_secret(guest, place);
    const std::uint64_t job = guest.all_gather(random_word()).front();
    if (hosts.emplace(guest.all_gather(guest.host())).count() == 1) {
      guest.leave();
      // Another job may have the same id, and a meeting at another address.
      return bootstrap::derive_id(place.id, concat("job ", job));
    }
    choose_thresholds(Medium::hosts);
    if (rank_ == 0) warn_if_multimem_is_forced(options_);
    agree_on_terms(guest, options_, settings_, has_parent_);
    if (parent_history_) retry_check_ = compare_progress(guest, *parent_history_);
    const Device device = *options_.device;
    monitor = std::make_unique<health::Monitor>(size_, rank_, job, device, *options_.timeout);
    backend = multihost::make_backend(guest, *monitor, options_, settings_,
                                      device.is_cpu() ? cpu::make_reducer(options_, gpu::device_of)
                                                      : gpu::make_reducer(options_));
  } catch (...) {
    guest.fail(as_seen_by_peers(std::current_exception(), rank_));
    throw;
  }
  hosts_ = std::move(hosts);
  const std::lock_guard lock(mutex_);
  monitor_ = std::move(monitor);
  backend_ = std::move(backend);
  return std::nullopt;
}

void CommunicatorState::set_up_on_host(const bootstrap::Rendezvous& place,
                                       const std::function<void()>& watch,
                                       const std::shared_ptr<bootstrap::LateWarning>& warning) {
  std::optional<bootstrap::Bootstrap> bootstrap;
  // These outlive the report of a failure, so the peers hear its cause before anything else.
  std::unique_ptr<health::Monitor> monitor;
  std::unique_ptr<Backend> backend;
  try {
    try {
      bootstrap.emplace(place.id, size_, rank_, *options_.timeout, watch, warning);
      agree_on_secret(*bootstrap, place);
      choose_thresholds(options_.device->is_cpu() ? Medium::cpu : Medium::cuda);
      agree_on_terms(*bootstrap, options_, settings_, has_parent_);
      if (parent_history_) retry_check_ = compare_progress(*bootstrap, *parent_history_);
      monitor = std::make_unique<health::Monitor>(*bootstrap, *options_.device, *options_.timeout);
      std::vector<int> all(size_);
      std::iota(all.begin(), all.end(), 0);
      health::Team team(*monitor, std::move(all), bootstrap->processes());
      backend =
          options_.device->is_cpu()
              ? cpu::make_backend(*bootstrap, std::move(team), options_, settings_, gpu::device_of)
              : gpu::make_backend(*bootstrap, std::move(team), options_, settings_);
      bootstrap->barrier();
    } catch (const OutOfDescriptors& error) {
      throw ResourceError(error.what() + descriptors_needed(size_));
    }
  } catch (...) {
    const Error error = as_seen_by_peers(std::current_exception(), rank_);
    if (bootstrap) bootstrap->fail(error);
    if (monitor) monitor->fail(error);
    throw;
  }
  if (rank_ == 0 && options_.device->is_cpu()) warn_if_multimem_is_forced(options_);
  if (rank_ == 0 && settings_.log == LogLevel::info) log_choices(*bootstrap, options_);
  const std::lock_guard lock(mutex_);
  monitor_ = std::move(monitor);
  backend_ = std::move(backend);
}

void CommunicatorState::open() {
  progress_ = CallProgress(size_);
  has_joined_.store(true);
  lifecycle_.store(Lifecycle::ready);
  if (aborts_.load() != 0) abort();
}

void CommunicatorState::join(const bootstrap::Rendezvous& place) {
  try {
    set_up(place);
  } catch (const ResourceError&) {
    if (has_parent_) throw;
    as_seen_by_peers(std::current_exception(), rank_).raise();
  }
  open();
}

void CommunicatorState::join_split_of(CommunicatorState& parent, int color, int key) {
  const CallLock call_lock(parent);
  has_parent_ = true;
  tuning_ = parent.tuning_;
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
  const auto join_at = [&](const bootstrap::Rendezvous& place) { join(place); };
  const Call split{.kind = CallKind::split, .signature = Signature::of(CallKind::split)};
  try {
    parent.backend_->split({parent.id_, {call, 0, split.signature}, color, key, watch, join_at});
  } catch (const ResourceError&) {
    parent.progress_.fail(split);
    as_seen_by_peers(std::current_exception(), parent.rank_).raise();
  } catch (...) {
    parent.progress_.fail(split);
    throw;
  }
  parent.progress_.finish(split);
}

void CommunicatorState::join_survivors_of(CommunicatorState& parent, std::span<const int> exclude,
                                          const ShrinkOptions& safeguards) {
  const CallLock call_lock(parent);
  has_parent_ = true;
  tuning_ = parent.tuning_;
  const auto watch = [&, before = parent.aborts_.load()] {
    parent.throw_if_aborted(before);
    throw_if_aborted(0);
  };
  const auto set_up_at = [&](const bootstrap::Rendezvous& place) {
    parent_history_ = parent.history_for_shrink(place.members);
    set_up(place);
  };
  parent.backend_->shrink({parent.id_, exclude,
                           safeguards.require_majority.value_or(settings_.shrink_majority),
                           *options_.timeout, watch, set_up_at});
  parent_history_.reset();
  survivors_ = retry_check_->survivors();
  if (!safeguards.check_retry.value_or(settings_.shrink_check_retry) || !retry_check_->is_armed())
    retry_check_.reset();
  open();
}

}  // namespace allfold::comm
