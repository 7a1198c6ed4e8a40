// The places that a queue keeps for the collectives of callbacks.
#include <algorithm>

#include "collective_queue.hpp"
#include "errors.hpp"

namespace allfold::pytorch {
namespace {

/// A callback that has slept this long may be waiting for what it holds up.
constexpr Seconds longest_sleep{1};
constexpr Milliseconds look_period{100};

const std::string calls_key = "callbacks make calls";

std::string pass_key(std::uint64_t index) { return c10::str("passed a callback at ", index); }

}  // namespace

Reservation::Reservation(const std::shared_ptr<CollectiveQueue>& queue, For purpose)
    : purpose_(purpose), home_(queue) {
  if (!queue) return;
  std::vector<std::shared_ptr<CollectiveQueue>> queues{queue};
  const std::lock_guard lock(queue->shared_.mutex);
  ticket_ = current != nullptr ? current->ticket_ : ++queue->shared_.tickets;
  for (const auto& follower : queue->followers_) {
    if (auto alive = follower.lock()) queues.push_back(std::move(alive));
  }
  for (const auto& each : queues) {
    const Place* outer = current != nullptr ? current->place_in(*each) : nullptr;
    const auto before = outer != nullptr ? outer->position : each->entries_.end();
    places_.push_back({each, each->entries_.insert(before, {nullptr, this})});
  }
}

void Reservation::enter() {
  outer_ = std::exchange(current, this);
  clockid_t clock{};
  pthread_getcpuclockid(pthread_self(), &clock);
  std::unique_lock lock(per_process<CollectiveQueue::Shared>().mutex);
  clock_ = clock;
  lock.unlock();
  if (outer_ != nullptr && outer_->purpose_ == For::any_callback)
    outer_->close(Then::return_at_once);
}

void Reservation::leave(Then then) {
  current = outer_;
  close(then);
}

void Reservation::close(Then then) {
  if (!owner_.is_this_process()) return;
  std::unique_lock lock(per_process<CollectiveQueue::Shared>().mutex);
  const std::vector<Place> places = std::exchange(places_, {});
  for (const Place& place : places) {
    place.queue->entries_.erase(place.position);
    if (place.queue->stall_.reservation == this) place.queue->stall_ = {};
  }
  const bool serves = then == Then::serve && places.size() == 1;
  // That saves waking another thread between the buckets of DDP.
  while (serves && places[0].queue->run_next(lock)) continue;
  for (const Place& place : places) {
    place.queue->changed_.notify_all();
    place.queue->call_for_thread(lock);
    lock.lock();
  }
  lock.unlock();
}

Reservation::Place* Reservation::place_in(const CollectiveQueue& queue) {
  const auto found = std::ranges::find_if(
      places_, [&](const Place& place) { return place.queue.get() == &queue; });
  return found == places_.end() ? nullptr : &*found;
}

std::chrono::nanoseconds Reservation::cpu_time() const {
  timespec time{};
  if (clock_) clock_gettime(*clock_, &time);
  return std::chrono::seconds{time.tv_sec} + std::chrono::nanoseconds{time.tv_nsec};
}

/// Null for a callback that has lost its place.
std::optional<QueuePosition> CollectiveQueue::position_for_caller() {
  Reservation* const own = Reservation::current;
  const std::uint64_t ticket = own != nullptr ? own->ticket_ : ++shared_.tickets;
  if (own == nullptr) {
    latest_ticket_ = ticket;
    return entries_.end();
  }
  if (const auto home = own->home_.lock(); home && home.get() != this) follow(*home);
  const Reservation::Place* place = own->place_in(*this);
  if (place == nullptr && ticket < latest_ticket_) return std::nullopt;
  latest_ticket_ = std::max(latest_ticket_, ticket);
  return place != nullptr ? place->position : entries_.end();
}

/// From now on the callbacks of `leader` have places here too, as do those that are not too late.
void CollectiveQueue::follow(CollectiveQueue& leader) {
  std::erase_if(leader.followers_, [](const auto& follower) { return follower.expired(); });
  const auto is_this = [&](const std::weak_ptr<CollectiveQueue>& follower) {
    return !follower.owner_before(weak_from_this()) && !weak_from_this().owner_before(follower);
  };
  if (std::ranges::any_of(leader.followers_, is_this)) return;
  leader.followers_.push_back(weak_from_this());
  for (const QueueEntry& entry : leader.entries_) {
    Reservation* const open = entry.reservation;
    if (open == nullptr || open->ticket_ < latest_ticket_ || open->place_in(*this)) continue;
    open->places_.push_back({shared_from_this(), entries_.insert(entries_.end(), {nullptr, open})});
  }
}

/// Waits a little for the callback whose place is first. Most callbacks make no collective, so one
/// that sleeps is passed, unless the group's callbacks are known to make them.
void CollectiveQueue::watch_callback(Lock& lock) {
  const Reservation* const first = entries_.front().reservation;
  if (stall_.reservation != first) stall_ = {first, first->cpu_time(), Clock::now()};
  changed_.wait_for(lock, look_period);
  if (running_ || entries_.empty() || entries_.front().reservation != first ||
      stall_.reservation != first)
    return;
  // The time for which the whole process was stopped does not count.
  const Clock::time_point now = Clock::now();
  const Seconds gap =
      std::min<Seconds>(now - std::exchange(stall_.last_look, now), 2 * look_period);
  const std::chrono::nanoseconds cpu_time = first->cpu_time();
  const bool has_run = std::exchange(stall_.cpu_time, cpu_time) != cpu_time;
  stall_.asleep = has_run ? Seconds{} : stall_.asleep + gap;
  if (awaited_ > 0) stall_.in_all += gap;

  const bool has_failed = failure_ || comm_.error();
  if (!has_failed && stall_.in_all >= Seconds{timeout_}) {
    const TimeoutError error(c10::str("a future's callback on rank ", comm_.rank(),
                                      " has held up the group's later collectives for ",
                                      Seconds{timeout_}.count(), " s"));
    lock.unlock();
    fail(std::make_exception_ptr(error));
    return lock.lock();
  }
  if (has_failed) return drop_first_place();
  if (callbacks_make_calls_ || stall_.asleep < longest_sleep) return;
  const std::uint64_t index = started_;
  lock.unlock();
  const bool may_pass = agree_to_pass(index);
  lock.lock();
  stall_.asleep = {};
  if (may_pass && started_ == index && stall_.reservation == first &&
      entries_.front().reservation == first)
    drop_first_place();
}

void CollectiveQueue::drop_first_place() {
  Reservation& first = *entries_.front().reservation;
  std::erase_if(first.places_, [&](const auto& place) { return place.queue.get() == this; });
  entries_.pop_front();
  stall_ = {};
  changed_.notify_all();
}

// A rank that passes a callback, and one whose callback makes a collective there, would pair two
// different calls. Each writes its own key before it reads the other's, so at least one sees that.

bool CollectiveQueue::agree_to_pass(std::uint64_t index) const {
  try {
    if (store_->add(calls_key, 0) > 0) return false;
    store_->add(pass_key(index), 1);
    return store_->add(calls_key, 0) == 0;
  } catch (const std::exception&) {
    // Without the store, this rank's callback still fails the group if it does make a collective.
    return true;
  }
}

void CollectiveQueue::check_that_nobody_passed(std::uint64_t index) const {
  try {
    store_->add(calls_key, 1);
    if (store_->add(pass_key(index), 0) == 0) return;
  } catch (const std::exception&) {
    return;
  }
  throw UsageError(c10::str("a future's callback on rank ", comm_.rank(),
                            " made a collective, but on another rank it slept for over ",
                            longest_sleep.count(), " s and later collectives went ahead"));
}

}  // namespace allfold::pytorch
