// The places that a queue keeps for the collectives of callbacks.
#include <algorithm>
#include <array>
#include <future>

#include "collective_queue.hpp"
#include "errors.hpp"

namespace allfold::pytorch {
namespace {

constexpr Seconds longest_look{0.1};
constexpr Seconds longest_run{10};
constexpr Seconds shortest_sleep{0.05};

const std::string calls_key = "callbacks make calls";

std::string pass_key(std::uint64_t index) { return c10::str("passed a callback at ", index); }

/// What `ask` says, or `otherwise` if the store fails, or is busy with another thread's wait.
bool ask_store(std::function<bool()> ask, bool otherwise) {
  const auto task = std::make_shared<std::packaged_task<bool()>>(std::move(ask));
  std::future<bool> answer = task->get_future();
  in_background([task] { (*task)(); });
  if (answer.wait_for(std::chrono::seconds{2}) != std::future_status::ready) return otherwise;
  try {
    return answer.get();
  } catch (const std::exception&) {
    return otherwise;
  }
}

}  // namespace

Reservation::Reservation(std::vector<std::weak_ptr<CollectiveQueue>> homes)
    : homes_(std::move(homes)) {
  std::set<std::shared_ptr<CollectiveQueue>> queues;
  CollectiveQueue::SharedQueueState& shared = per_process<CollectiveQueue::SharedQueueState>();
  const std::lock_guard lock(shared.mutex);
  ticket_ = current != nullptr ? current->ticket_ : ++shared.tickets;
  for (const auto& each : homes_) {
    const auto home = each.lock();
    if (!home) continue;
    queues.insert(home);
    for (const auto& follower : home->followers_) queues.insert(follower.lock());
  }
  queues.erase(nullptr);
  for (const auto& queue : queues) {
    const QueuePosition before = queue->position_for(ticket_);
    places_.push_back({queue, queue->entries_.insert(before, {nullptr, this, ticket_})});
  }
}

Reservation::~Reservation() {
  try {
    close(AfterCallback::return_at_once);
  } catch (const std::exception&) {
    // Its places are gone, and the next thread that waits runs what was behind them.
  }
}

void Reservation::enter() {
  outer_ = std::exchange(current, this);
  clockid_t clock{};
  pthread_getcpuclockid(pthread_self(), &clock);
  const std::lock_guard lock(per_process<CollectiveQueue::SharedQueueState>().mutex);
  clock_ = clock;
}

void Reservation::let_go_first() {
  if (!owner_.is_this_process()) return;
  const std::lock_guard lock(per_process<CollectiveQueue::SharedQueueState>().mutex);
  for (const ReservedPlace& place : places_) place.queue->move_caller_behind(place.position);
}

void Reservation::leave(AfterCallback then) {
  current = outer_;
  close(then);
}

void Reservation::close(AfterCallback then) {
  if (!owner_.is_this_process()) return;
  std::unique_lock lock(per_process<CollectiveQueue::SharedQueueState>().mutex);
  const std::vector<ReservedPlace> places = std::exchange(places_, {});
  for (const ReservedPlace& place : places) {
    place.queue->entries_.erase(place.position);
    if (place.queue->stall_.reservation == this) place.queue->stall_ = {};
  }
  const bool serves = then == AfterCallback::serve && places.size() == 1;
  // That saves waking another thread between the buckets of DDP.
  while (serves && places[0].queue->run_next(lock)) continue;
  for (const ReservedPlace& place : places) {
    place.queue->changed_.notify_all();
    place.queue->request_thread(lock);
    lock.lock();
  }
  lock.unlock();
}

Reservation::ReservedPlace* Reservation::place_in(const CollectiveQueue& queue) {
  const auto found = std::ranges::find_if(
      places_, [&](const ReservedPlace& place) { return place.queue.get() == &queue; });
  return found == places_.end() ? nullptr : &*found;
}

std::chrono::nanoseconds Reservation::cpu_time() const {
  timespec time{};
  if (clock_) clock_gettime(*clock_, &time);
  return std::chrono::seconds{time.tv_sec} + std::chrono::nanoseconds{time.tv_nsec};
}

/// Where something goes that this thread makes now.
QueuePosition CollectiveQueue::position_for(std::uint64_t ticket) {
  Reservation* const own = Reservation::current;
  if (const Reservation::ReservedPlace* place = own != nullptr ? own->place_in(*this) : nullptr)
    return place->position;
  return position_by_ticket(ticket);
}

/// Ahead of all that came later and has not begun.
QueuePosition CollectiveQueue::position_by_ticket(std::uint64_t ticket) {
  const auto first_to_wait =
      running_ && !entries_.empty() ? std::next(entries_.begin()) : entries_.begin();
  auto position = entries_.end();
  while (position != first_to_wait && std::prev(position)->ticket > ticket) --position;
  return position;
}

/// False for a callback that has lost its place.
bool CollectiveQueue::insert(const c10::intrusive_ptr<CollectiveWork>& work) {
  Reservation* const own = Reservation::current;
  const std::uint64_t ticket = own != nullptr ? own->ticket_ : ++shared_.tickets;
  Reservation::without_home = 0;
  if (own != nullptr && own->homes_.empty()) {
    work->label_ = own->label_;
  } else if (own != nullptr) {
    const auto is_this = [&](const auto& home) { return home.lock().get() == this; };
    const auto leader = own->homes_[0].lock();
    if (leader && std::ranges::none_of(own->homes_, is_this)) {
      follow(*leader);
      work->leader_ = leader;
    }
    if (own->place_in(*this) == nullptr && ticket < latest_ticket_) return false;
  }
  latest_ticket_ = std::max(latest_ticket_, ticket);
  work->is_from_callback_ = own != nullptr;
  work->position_ = entries_.insert(position_for(ticket), {work, nullptr, ticket});
  return true;
}

/// A callback that waits for something later lets that go first, on every rank alike.
void CollectiveQueue::move_caller_behind(QueuePosition position) {
  for (Reservation* own = Reservation::current; own != nullptr; own = own->outer_) {
    const Reservation::ReservedPlace* place = own->place_in(*this);
    if (place == nullptr || position == place->position || std::next(position) == place->position)
      continue;
    const auto is_awaited = [&](const QueueEntry& entry) { return &entry == &*position; };
    if (std::none_of(place->position, entries_.end(), is_awaited)) continue;
    place->position->ticket = position->ticket;
    entries_.splice(std::next(position), entries_, place->position);
    changed_.notify_all();
  }
}

/// Where no place was kept for a callback, another rank may have made a different call first.
std::optional<std::uint64_t> CollectiveQueue::label_to_check(const CollectiveWork& work) {
  if (work.leader_.expired()) return work.label_;
  std::erase_if(leaders_, [](const auto& leader) { return leader.expired(); });
  return leaders_.insert(work.leader_).second ? std::optional<std::uint64_t>(0) : std::nullopt;
}

void CollectiveQueue::check_label(std::uint64_t label) {
  std::array<std::uint64_t, 2> bits{label, ~label};
  comm_.all_reduce({bits.data(), bits.size(), order_check_type}, order_check_op);
  if ((bits[0] & bits[1]) == 0) return;
  throw MismatchError(
      "the ranks made the collectives of their futures' callbacks in different orders");
}

/// From now on the callbacks of `leader` have places here too, as do those that are pending.
void CollectiveQueue::follow(CollectiveQueue& leader) {
  std::erase_if(leader.followers_, [](const auto& follower) { return follower.expired(); });
  if (!leader.followers_.insert(weak_from_this()).second) return;
  for (const QueueEntry& entry : leader.entries_) {
    Reservation* const open = entry.reservation;
    if (open == nullptr || open->place_in(*this)) continue;
    open->places_.push_back({shared_from_this(), entries_.insert(position_by_ticket(open->ticket_),
                                                                 {nullptr, open, open->ticket_})});
  }
}

/// Waits a little for the callback whose place is first. Most callbacks make no collective, so one
/// that sleeps or runs long is passed, unless the group's callbacks are known to make them.
void CollectiveQueue::watch_callback(Lock& lock) {
  const Reservation* const first = entries_.front().reservation;
  if (stall_.reservation != first) stall_ = {first, first->cpu_time(), Clock::now()};
  const Seconds look_period = std::min(longest_look, longest_sleep_ / 2);
  changed_.wait_for(lock, look_period);
  if (running_ || entries_.empty() || entries_.front().reservation != first ||
      stall_.reservation != first)
    return;
  // The time for which the whole process was stopped does not count.
  const Clock::time_point now = Clock::now();
  const Seconds gap =
      std::min<Seconds>(now - std::exchange(stall_.last_look, now), 2 * look_period);
  const std::chrono::nanoseconds cpu_time = first->cpu_time();
  // One that polls between sleeps is asleep too.
  const bool has_run = cpu_time - std::exchange(stall_.cpu_time, cpu_time) > gap / 50;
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
  // One that has not begun may only be waiting for the GIL.
  const Seconds limit = first->clock_ ? longest_sleep_ : first_sleep;
  const bool is_stuck = stall_.asleep >= limit || stall_.in_all >= longest_run;
  if (callbacks_make_calls_ || !is_stuck) return;
  const std::uint64_t index = started_;
  lock.unlock();
  const bool may_pass = agree_to_pass(index);
  lock.lock();
  stall_.asleep = {};
  if (!may_pass || started_ != index || stall_.reservation != first ||
      entries_.front().reservation != first)
    return;
  drop_first_place();
  longest_sleep_ = std::max(longest_sleep_ / 4, shortest_sleep);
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
  // Without the store, this rank's callback still fails the group if it does make a collective.
  return ask_store(
      [store = store_, index] {
        if (store->add(calls_key, 0) > 0) return false;
        store->add(pass_key(index), 1);
        return store->add(calls_key, 0) == 0;
      },
      true);
}

void CollectiveQueue::check_that_nobody_passed(std::uint64_t index) const {
  const auto has_anybody = [store = store_, index] {
    store->add(calls_key, 1);
    return store->add(pass_key(index), 0) > 0;
  };
  if (!ask_store(has_anybody, false)) return;
  throw UsageError(c10::str("a future's callback on rank ", comm_.rank(),
                            " made a collective, but on another rank it slept and later "
                            "collectives went ahead"));
}

}  // namespace allfold::pytorch
