// What a communicator says of itself: its name, its place in the job, and its statistics.
#include "allfold/stand_in.hpp"
#include "comm/state.hpp"
#include "core/completion.hpp"
#include "health/statistics.hpp"

namespace allfold {
namespace comm {

int CommunicatorState::global_rank_of(int rank) const {
  check_rank("global_rank_of", rank);
  const auto held = keep_alive();
  return monitor_->board().slot(rank).identity.load().global_rank;
}

std::string CommunicatorState::name() const {
  if (!in_own_process()) refuse_use();
  const std::lock_guard lock(mutex_);
  return name_;
}

void CommunicatorState::set_name(std::string_view name) {
  if (!in_own_process()) refuse_use();
  const std::lock_guard lock(mutex_);
  if (name.empty()) return;
  name_ = health::GroupName::of(name).str();
  if (monitor_) monitor_->set_name(name_);
}

Error CommunicatorState::named(const Error& error) const {
  const std::lock_guard lock(mutex_);
  return monitor_ ? monitor_->named(error) : error;
}

Statistics CommunicatorState::statistics() const {
  const auto held = keep_alive();
  backend_->refresh_statistics();
  return health::read_statistics(monitor_->board());
}

void CommunicatorState::nest_under(CommunicatorState& main) {
  const CallLock own_lock(*this);
  const CallLock main_lock(main);
  auto& own_cell = monitor_->board().slot(rank_).identity;
  auto& main_cell = main.monitor_->board().slot(main.rank_).identity;
  health::RankIdentity own = own_cell.load();
  health::RankIdentity theirs = main_cell.load();
  if (theirs.parent == monitor_->id()) theirs.parent = own.parent;
  own.parent = main.monitor_->id();
  own_cell.store(own);
  main_cell.store(theirs);
  const std::lock_guard lock(mutex_);
  offer_.reset();
}

void CommunicatorState::forget_calls() const {
  const auto held = keep_alive();
  monitor_->counters().forget_calls();
}

void CommunicatorState::count_wait(int peer, Clock::time_point since) const {
  if (!in_own_process()) return;
  const Call receive{.kind = CallKind::recv,
                     .signature = Signature::make(CallKind::recv, {}, {}, peer, 0)};
  const std::lock_guard lock(mutex_);
  if (!monitor_) return;
  const std::int64_t now = now_nanoseconds();
  monitor_->counters().end_wait(receive, to_nanoseconds(since), now);
  if (health::Tracer* tracer = monitor_->tracer())
    tracer->add_polling(receive.signature, to_nanoseconds(since), now);
}

void CommunicatorState::show_wait(int peer, Clock::time_point since) const {
  if (!in_own_process()) return;
  const std::lock_guard lock(mutex_);
  if (monitor_) monitor_->board().slot(rank_).polling.store({peer, to_nanoseconds(since), 0});
}

void CommunicatorState::set_burst(const BurstPlace& place) const {
  if (!in_own_process()) return;
  const std::lock_guard lock(mutex_);
  if (monitor_) monitor_->counters().set_burst(place);
}

void CommunicatorState::mark_ready(std::uint64_t burst, Stream stream) {
  const CallLock lock(*this);
  backend_->mark_ready(burst, stream);
}

}  // namespace comm

int Communicator::global_rank_of(int rank) const { return state().global_rank_of(rank); }
std::string Communicator::name() const { return state().name(); }
void Communicator::set_name(std::string_view name) const { state().set_name(name); }
Statistics Communicator::statistics() const { return state().statistics(); }

void Adapter::nest(Communicator& helper, Communicator& main) {
  helper.state().nest_under(main.state());
}

void Adapter::forget_calls(const Communicator& comm) { comm.state().forget_calls(); }

void Adapter::show_wait(const Communicator& comm, int peer, Clock::time_point since) {
  comm.state().show_wait(peer, since);
}

void Adapter::count_wait(const Communicator& comm, int peer, Clock::time_point since) {
  comm.state().count_wait(peer, since);
}

void Adapter::set_burst(const Communicator& comm, std::uint64_t burst, Clock::time_point ready) {
  if (comm.state_) comm.state_->set_burst({burst, to_nanoseconds(ready)});
}

void Adapter::set_burst(Communicator& comm, std::uint64_t burst, Stream stream) {
  comm.state().mark_ready(burst, stream);
}

bool Adapter::is_done(const Request& request) {
  return !request.completion_ || request.completion_->done();
}

}  // namespace allfold
