// Making, dividing and ending communicators. calls.cpp has the calls that move data.
#include "allfold/communicator.hpp"

#include <algorithm>

#include "bootstrap/rendezvous.hpp"
#include "comm/group.hpp"
#include "comm/options.hpp"
#include "comm/state.hpp"

namespace allfold {
namespace {

using comm::CommunicatorState;

void check_size(std::int64_t size) {
  if (size >= 1 && size <= max_ranks) return;
  throw InvalidArgumentError(concat("size is ", size, ", but must be from 1 to ", max_ranks));
}

std::vector<int> checked_exclusions(std::span<const int> exclude, int size, int own_rank) {
  std::vector<int> ranks(exclude.begin(), exclude.end());
  for (const int rank : ranks) {
    if (rank < 0 || rank >= size) {
      throw InvalidArgumentError(
          concat("shrink: exclude holds ", rank, ", but the ranks are 0 to ", size - 1));
    }
    if (rank == own_rank) {
      throw InvalidArgumentError(
          concat("shrink: exclude holds ", rank,
                 ", the caller; a rank that is dropped does not call shrink"));
    }
  }
  std::ranges::sort(ranks);
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  return ranks;
}

}  // namespace

Communicator::Communicator() = default;
Communicator::Communicator(std::shared_ptr<CommunicatorState> state) : state_(std::move(state)) {}
Communicator::Communicator(Communicator&& other) noexcept = default;
Communicator& Communicator::operator=(Communicator&& other) noexcept = default;
Communicator::~Communicator() = default;

Communicator::Communicator(int size, int rank, const UniqueId& id, const Options& options) {
  check_size(size);
  if (rank < 0 || rank >= size) {
    throw InvalidArgumentError(concat("rank is ", rank, ", but the ranks are 0 to ", size - 1));
  }
  bootstrap::check_id(id);
  state_ = std::make_shared<CommunicatorState>(options);
  const auto rendezvous = bootstrap::rendezvous_for(id, size, rank);
  comm::submit_set_up({state_, nullptr, [state = state_, rendezvous] { state->join(rendezvous); }});
}

Communicator Communicator::from_environment(const Options& options) {
  Settings settings = read_settings();
  settings.timeout = options.timeout.value_or(settings.timeout);
  const std::optional<bootstrap::LaunchedJob> job = bootstrap::find_job();
  if (!job) return {1, 0, UniqueId::generate_local(), options};
  Options chosen = options;
  if (!chosen.device) chosen.device = comm::choose_device(settings.device, job->launch.local_rank);
  const auto rendezvous = bootstrap::rendezvous_for(*job, settings);
  const auto state = std::make_shared<CommunicatorState>(chosen);
  comm::submit_set_up({state, nullptr, [state, rendezvous] { state->join(rendezvous); }});
  return Communicator{state};
}

std::vector<Communicator> Communicator::create_all(std::span<const Device> devices,
                                                   const Options& options) {
  check_size(static_cast<std::int64_t>(devices.size()));
  const UniqueId id = UniqueId::generate_local();
  std::vector<Communicator> all;
  all.reserve(devices.size());
  group([&] {
    Options own = options;
    for (const Device device : devices) {
      own.device = device;
      all.emplace_back(devices.size(), all.size(), id, own);
    }
  });
  return all;
}

std::vector<Communicator> Communicator::create_all(int size, const Options& options) {
  check_size(size);
  const Device device =
      options.device ? *options.device : comm::choose_device(read_settings().device);
  return create_all(std::vector(size, device), options);
}

Communicator Communicator::split(int color, int key, const Options& options) {
  if (color < no_color) {
    throw InvalidArgumentError(
        concat("split: color is ", color, ", but must be from 0 up, or no_color (-1)"));
  }
  const auto child = std::make_shared<CommunicatorState>(comm::inherit(options, this->options()));
  comm::submit_set_up(
      {child, state_, [=, parent = state_] { child->join_split_of(*parent, color, key); }});
  return color == no_color ? Communicator{} : Communicator{child};
}

Communicator Communicator::shrink(std::span<const int> exclude, const Options& options,
                                  const ShrinkOptions& safeguards) {
  const std::vector<int> dropped = checked_exclusions(exclude, size(), rank());
  const auto child = std::make_shared<CommunicatorState>(comm::inherit(options, this->options()));
  comm::submit_set_up({child, state_, [=, parent = state_] {
                         child->join_survivors_of(*parent, dropped, safeguards);
                       }});
  return Communicator{child};
}

Communicator Communicator::grow(int size, const std::optional<UniqueId>& id,
                                const Options& options) {
  if (size <= this->size()) {
    throw InvalidArgumentError(concat("grow: size is ", size, ", but the communicator has ",
                                      this->size(), " ranks already"));
  }
  check_size(size);
  if (id) bootstrap::check_id(*id);
  const auto child = std::make_shared<CommunicatorState>(comm::inherit(options, this->options()));
  comm::submit_set_up(
      {child, state_, [=, parent = state_] { child->join_as_old_rank_of(*parent, size, id); }});
  return Communicator{child};
}

void Communicator::suspend() {
  const std::shared_ptr<CommunicatorState> own = state().shared_from_this();
  comm::submit_set_up({own, own, [own] { own->suspend(); }});
}

void Communicator::resume() {
  const std::shared_ptr<CommunicatorState> own = state().shared_from_this();
  comm::submit_set_up({own, own, [own] { own->resume(); }});
}

Communicator::operator bool() const { return state_ && state_->alive(); }
int Communicator::rank() const { return state().rank(); }
int Communicator::size() const { return state().size(); }
int Communicator::host_of(int rank) const { return state().host_of(rank); }
Device Communicator::device() const { return *state().options().device; }
Choice Communicator::last_choice() const { return state().last_choice(); }
std::optional<Error> Communicator::error() const { return state().error(); }
std::vector<int> Communicator::lost_ranks() const { return state().lost_ranks(); }
std::vector<Survivor> Communicator::survivors() const { return state().survivors(); }
std::uint64_t Communicator::hash() const { return state().hash(); }
bool Communicator::is_suspended() const { return state().is_suspended(); }
std::size_t Communicator::gpu_memory_bytes() const { return state().gpu_memory_bytes(); }
void Communicator::synchronize() { state().synchronize(); }
bool Communicator::has_message(int peer) const { return state().has_message(peer); }
std::optional<Error> Communicator::end_of_messages(int peer) const {
  return state().end_of_messages(peer);
}
void Communicator::set_timeout(Seconds timeout) { state().set_timeout(timeout); }

Options Communicator::options() const {
  Options options = state().options();
  options.timeout = state().timeout();
  return options;
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the public signature.
Registration Communicator::register_buffer(ConstBuffer buffer, std::shared_ptr<const void> owner) {
  return state().register_buffer({"buffer", buffer}, owner);
}

void Communicator::hold_failed_calls(const HoldWatcher& watcher) const {
  if (state_) state_->set_hold(watcher);
}

void Communicator::check_buffer(ConstBuffer buffer) {
  state().check_buffer("check_buffer", {"buffer", buffer});
}

void Communicator::abort() {
  if (state_) state_->abort();
}

void Communicator::destroy() {
  if (state_) state_->destroy();
}

}  // namespace allfold
