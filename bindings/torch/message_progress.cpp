// Who moves messages on: a thread that waits for one, or else one in the background.
#include <algorithm>
#include <thread>

#include "allfold/stand_in.hpp"
#include "errors.hpp"
#include "tag_matcher.hpp"

namespace allfold::pytorch {
namespace {

using std::chrono::microseconds;

constexpr Milliseconds inspection_period{20};

/// How many groups have a thread that serves their messages.
struct MessageThreads {
  std::atomic<int> count{0};
};

/// Nothing wakes a rank for an envelope. So it yields for a while after the last move, and then
/// sleeps for a small part of the time that it has waited.
class MessageBackOff {
 public:
  MessageBackOff(microseconds awake, microseconds longest_sleep)
      : awake_(awake), longest_sleep_(longest_sleep) {}

  void reset() { last_move_ = Clock::now(); }
  [[nodiscard]] Clock::duration waited() const { return Clock::now() - last_move_; }

  /// The end of `request` cuts it short, so there is less need to stay awake.
  void pause(const std::optional<Request>& request = {}, bool needs_polling = true) const {
    constexpr microseconds shortest_sleep{50};
    const Clock::duration so_far = waited();
    if (request && !needs_polling && !request->done()) return wait_for(*request, longest_sleep_);
    if (so_far < (request ? shortest_sleep : awake_)) return std::this_thread::yield();
    const auto sleep = std::clamp<Clock::duration>(so_far / 32, shortest_sleep, longest_sleep_);
    if (!request || request->done()) return std::this_thread::sleep_for(sleep);
    wait_for(*request, sleep);
  }

 private:
  static void wait_for(const Request& request, Clock::duration limit) {
    try {
      static_cast<void>(request.wait_for(limit));
    } catch (const Error&) {
      // The next look finds it.
    }
  }

  microseconds awake_;
  microseconds longest_sleep_;
  Clock::time_point last_move_ = Clock::now();
};

}  // namespace

void MessageWork::block(Milliseconds limit) {
  if (const auto matcher = matcher_.lock()) matcher->wait(*this, limit);
}

void MessageWork::poll() {
  if (const auto matcher = matcher_.lock()) matcher->progress();
}

std::shared_ptr<Reservation> MessageWork::expect_callbacks() {
  if (const auto matcher = matcher_.lock()) {
    const std::lock_guard lock(matcher->mutex_);
    matcher->deadlines_.push_back(
        {c10::weak_intrusive_ptr<MessageWork>(MessagePtr::reclaim_copy(this)), matcher->time_});
  }
  return nullptr;
}

bool TagMatcher::progress() {
  std::vector<MessagePtr> held;
  Lock lock(mutex_);
  const Clock::time_point now = Clock::now();
  time_ += std::min<Seconds>(now - std::exchange(last_progress_, now), Seconds{1});
  bool moved = false;
  if (receives_from_any_ > 0 || (is_closed_ && !active_.empty())) {
    const int size = static_cast<int>(peers_.size());
    for (int step = 0, first = first_source_; step < size; ++step)
      moved |= advance((first + step) % size);
  } else {
    for (auto next = active_.begin(); next != active_.end();) moved |= advance(*next++);
  }
  if (time_ >= next_inspection_) {
    next_inspection_ = time_ + inspection_period;
    inspect();
    for (; !deadlines_.empty(); deadlines_.pop_front()) {
      const MessagePtr& work = held.emplace_back(deadlines_.front().work.lock());
      if (!work || work->has_ended()) continue;
      if (time_ - deadlines_.front().since < Seconds{timeout_.load()}) break;
      time_out(*work);
    }
  }
  end_finished_messages(lock);
  return moved;
}

/// Fails the receives that nobody is left to serve.
void TagMatcher::inspect() {
  if (receives_.empty()) return;
  if (const std::optional<Error> error = comm_.error())
    return fail(std::make_exception_ptr(*error));
  const auto has_ended = [&](int rank) {
    MessagePeer& peer = peers_[rank];
    if (!peer.end && !peer.incoming && !has_envelope(rank) && !peer.end)
      peer.end = comm_.end_of_messages(rank);
    return peer.end.has_value();
  };
  for (const int rank : active_) {
    if (peers_[rank].receives > 0 && has_ended(rank))
      fail_receives(std::make_exception_ptr(*peers_[rank].end), rank);
  }
  const MessagePeer& own = peers_[rank_];
  if (receives_from_any_ == 0 || !own.sends.empty() || own.incoming || has_envelope(rank_)) return;
  const MessagePeer* cause = nullptr;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (rank == rank_) continue;
    if (!has_ended(rank)) return;
    if (cause == nullptr || (peers_[rank].has_failed && !cause->has_failed)) cause = &peers_[rank];
  }
  if (cause != nullptr)
    fail_receives(std::make_exception_ptr(*cause->end), MessageWork::any_source);
}

void TagMatcher::time_out(const MessageWork& work) {
  const std::string within = c10::str(" within ", Seconds{timeout_.load()}.count(), " s");
  if (work.peer_ != MessageWork::any_source) {
    return fail(std::make_exception_ptr(
        TimeoutError(c10::str("rank ", work.peer_, " did not arrive", within, " for rank ", rank_,
                              work.is_send_ ? "'s send" : "'s receive", " with tag ", work.tag_),
                     {work.peer_})));
  }
  const auto failed = std::ranges::find_if(peers_, &MessagePeer::has_failed);
  fail(std::make_exception_ptr(
      TimeoutError(c10::str("no rank sent rank ", rank_, " a message with tag ", work.tag_, within,
                            failed == peers_.end() ? "" : c10::str("; ", failed->end->what())))));
}

void TagMatcher::wait(MessageWork& work, Milliseconds limit) {
  ++waiters_;
  bool needs_message = false;
  bool is_shown = false;
  const Clock::time_point start = Clock::now();
  const auto leave = c10::make_scope_exit([&] {
    --waiters_;
    if (needs_message) --waiters_for_receives_;
    if (is_shown) Adapter::show_wait(comm_, 0, {});
  });
  std::optional<Seconds> since;
  for (MessageBackOff back_off(Milliseconds{1}, Milliseconds{1});;) {
    const bool moved = progress();
    if (work.has_ended()) {
      // The communicator itself sees only the waits for data that is on its way.
      if (needs_message) Adapter::count_wait(comm_, work.source_, start);
      return;
    }
    Lock lock(mutex_);
    const Seconds waited = time_ - *(since = since.value_or(time_));
    if (limit > Milliseconds::zero()) {
      if (waited >= Seconds{limit}) return;
    } else if (waited >= Seconds{timeout_.load()} && !failure_) {
      time_out(work);
    }
    const std::optional<Request> request = work.request_;
    const bool needs_polling = !receives_.empty() || is_closed_;
    if (!request && !std::exchange(needs_message, true)) ++waiters_for_receives_;
    lock.unlock();
    if (needs_message && waited > inspection_period && !std::exchange(is_shown, true))
      Adapter::show_wait(comm_, work.peer_, start);
    if (moved) {
      back_off.reset();
    } else {
      back_off.pause(request, needs_polling);
    }
  }
}

void TagMatcher::request_thread(Lock& lock) {
  const bool is_needed = !std::exchange(has_thread_, true);
  lock.unlock();
  if (is_needed) in_background([matcher = shared_from_this()] { matcher->serve(); });
}

void TagMatcher::serve() {
  // It stays a while, so that a stream of messages need not wake a thread for each.
  constexpr Milliseconds time_idle{50};
  constexpr Milliseconds idle_sleep{1};
  // A program that goes through many groups must not leave a thread in each.
  constexpr int most_idle_threads = 4;
  std::atomic<int>& threads = per_process<MessageThreads>().count;
  ++threads;
  Clock::time_point last_needed = Clock::now();
  for (MessageBackOff back_off(microseconds{0}, Milliseconds{2});;) {
    Lock lock(mutex_);
    const bool is_needed =
        is_exiting() ? is_moving_data() : !active_.empty() || receives_from_any_ > 0;
    if (is_needed) {
      last_needed = Clock::now();
    } else if (is_exiting() || is_closed_ || threads > most_idle_threads ||
               Clock::now() - last_needed > time_idle) {
      --threads;
      if (is_destroyed_when_done_) free_communicator();
      has_thread_ = false;
      return;
    }
    lock.unlock();
    stop_if_exited();
    if (!is_needed || waiters_ > 0) {
      std::this_thread::sleep_for(idle_sleep);
    } else if (progress()) {
      back_off.reset();
    } else {
      back_off.pause();
    }
  }
}

void TagMatcher::close() {
  Lock lock(mutex_);
  is_closed_ = true;
  fail_receives(std::make_exception_ptr(destroyed_error()));
  unexpected_.clear();
  end_finished_messages(lock);
}

void TagMatcher::destroy() {
  constexpr std::chrono::seconds longest_wait_for_sends{3};
  const Clock::time_point start = Clock::now();
  for (;;) {
    MessagePtr pending;
    Lock lock(mutex_);
    for (const int rank : active_) {
      const MessagePeer& peer = peers_[rank];
      if (peer.incoming && peer.incoming->work) pending = peer.incoming->work;
      if (!pending && !peer.sends.empty()) pending = peer.sends.back();
    }
    if (!pending) return free_communicator();
    const auto left =
        std::chrono::ceil<Milliseconds>(longest_wait_for_sends - (Clock::now() - start));
    if (pending->is_send_ && left <= Milliseconds::zero()) {
      is_destroyed_when_done_ = true;
      return request_thread(lock);
    }
    lock.unlock();
    wait(*pending, pending->is_send_ ? left : Milliseconds{});
  }
}

void TagMatcher::free_communicator() {
  // What is still coming in has no receive, and its sender may be stopped.
  if (is_moving_data()) comm_.abort();
  if (!failure_) failure_ = std::make_exception_ptr(destroyed_error());
  comm_.destroy();
}

}  // namespace allfold::pytorch
