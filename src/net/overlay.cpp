// The overlay's connections. news.cpp has what is said on them.
#include "net/overlay.hpp"

#include <algorithm>

#include "base/failure.hpp"
#include "base/process.hpp"
#include "control/diagnosis.hpp"
#include "net/meeting.hpp"

namespace allfold::net {
namespace {

using control::Presence;

/// In place of a survey's nonce: a report on a rank that is gone is for everyone.
constexpr std::uint64_t last_word = 2;

UniqueId office_id(const UniqueId& id, std::uint64_t nonce) {
  return control::derive_id(id, concat("neighbours ", nonce));
}

}  // namespace

/// Takes connections on the switchboard's thread, for the overlay's.
class Overlay::Inbox final : public Office {
 public:
  void admit(Connection connection, const control::Knock& knock) override {
    const std::lock_guard lock(mutex_);
    links_.emplace_back(knock.hello.rank, std::move(connection));
    bell.ring();
  }

  std::list<Link> take() {
    const std::lock_guard lock(mutex_);
    bell.reset();
    return std::exchange(links_, {});
  }

  Bell bell;

 private:
  std::mutex mutex_;
  std::list<Link> links_;
};

Overlay::Overlay(control::Session& session, const UniqueId& id, std::uint64_t nonce,
                 const Settings& settings)
    : session_(session),
      id_(id),
      own_office_(office_id(id, nonce)),
      silence_(settings.heartbeat),
      inbox_(std::make_shared<Inbox>()),
      port_(open_office(own_office_, inbox_, 0, is_loopback_only(settings))) {}

void Overlay::start(const Roster& roster, std::function<void()> tick) {
  roster_ = roster;
  tick_ = std::move(tick);
  const int size = roster.size();
  for (int rank = 0; rank < size; ++rank) {
    if (rank == session_.rank()) continue;
    session_.board().slot(rank).pid = roster.ranks[rank].pid;
    session_.board().slot(rank).device = roster.ranks[rank].device;
  }
  for (int distance = 1; distance < size; distance *= 2) dial((session_.rank() + distance) % size);
  thread_ = start_thread("allfold-peers", [this] { run(); });
}

bool Overlay::linked() const {
  const std::lock_guard lock(mutex_);
  if (unreachable_) unreachable_->raise();
  return dialers_.empty();
}

void Overlay::leave() {
  std::unique_lock lock(mutex_);
  if (std::exchange(left_, true)) return;
  lock.unlock();
  inbox_->bell.ring();
  if (thread_.joinable()) thread_.join();
  close_office(own_office_);
  lock.lock();
  try {
    dialers_.clear();
    if (roster_.size() > 0) {
      advance();
      spread(report_on(session_.rank(), last_word));
      spread(control::Gone{session_.rank(), static_cast<std::uint32_t>(Presence::left)});
      for (Link& link : links_) link.send_all();
    }
  } catch (const std::exception&) {
    // The others will take this rank for dead.
  }
  links_.clear();
}

void Overlay::start_mending() {
  const std::lock_guard lock(mutex_);
  mending_ = true;
  inbox_->bell.ring();
}

void Overlay::run() {
  for (std::unique_lock lock(mutex_); !left_; lock.lock()) {
    std::vector<pollfd> events{inbox_->bell.event()};
    try {
      advance();
      for (const Link& link : links_) events.push_back(link.connection.event());
      for (const auto& [rank, dialer] : dialers_) dialer.add_events(events);
    } catch (...) {
      session_.fail(as_seen_by_peers(std::current_exception(), session_.rank()));
    }
    lock.unlock();
    tick_();
    wait_for_any(std::move(events), inspection_period);
  }
}

void Overlay::advance() {
  for (Link& link : inbox_->take()) {
    if (link.rank < roster_.size()) add_link(link.rank, std::move(link.connection));
  }
  if (mending_ && !left_) mend();
  if (!past_.empty() && !left_) dial_awaited();
  advance_dialers();
  for (Link& link : links_) {
    while (const auto message = link.receive()) {
      // A rank that was given up for dead may only have been cut off. It has no more say.
      if (session_.presence(link.rank) != Presence::dead) hear(*message);
    }
  }
  for (const Link& link : links_) {
    if (!link.connection) lose(link.rank, link.connection.fell_silent());
  }
  links_.remove_if([&](const Link& link) { return !link.connection; });
  tell_neighbours();
  survey_if_due();
}

void Overlay::dial(int rank) {
  const Roster::Entry& peer = roster_.ranks[rank];
  dialers_.try_emplace(rank, office_id(id_, peer.nonce), std::vector{peer.address}, peer.port,
                       Caller{roster_.size(), session_.rank(), 0}, silence_);
}

void Overlay::advance_dialers() {
  std::erase_if(dialers_, [&](const auto& entry) { return !is_present(entry.first); });
  for (auto entry = dialers_.begin(); entry != dialers_.end();) {
    auto& [rank, dialer] = *entry;
    if (auto connection = dialer.advance()) {
      add_link(rank, std::move(*connection));
    } else if (dialer.was_refused()) {
      unreachable_ = PeerLostError(concat("set-up: rank ", session_.rank(), " cannot reach rank ",
                                          rank, " at ", dialer.destination()),
                                   {rank});
      if (mending_ || !past_.empty()) lose(rank, false);
    } else {
      ++entry;
      continue;
    }
    entry = dialers_.erase(entry);
  }
}

void Overlay::mend() {
  int next = (session_.rank() + 1) % roster_.size();
  while (next != session_.rank() && !is_present(next)) next = (next + 1) % roster_.size();
  if (next != session_.rank() && std::ranges::count(links_, next, &Link::rank) == 0) dial(next);
}

// Once ranks have left, there may be none to bring news of those that this one waits for.
void Overlay::dial_awaited() {
  constexpr std::int64_t patience = std::chrono::nanoseconds{10 * inspection_period}.count();
  constexpr std::size_t most_at_once = 8;
  const std::int64_t now = to_nanoseconds(Clock::now());
  const auto wait = session_.board().slot(session_.rank()).wait.load(roster_.size());
  if (!wait || !control::is_current(*wait, now) || now - wait->since < patience) return;
  for (const int rank :
       std::span{wait->awaited}.first(std::min(wait->awaited.size(), most_at_once))) {
    if (rank != session_.rank() && is_present(rank) &&
        std::ranges::count(links_, rank, &Link::rank) == 0)
      dial(rank);
  }
}

void Overlay::add_link(int rank, Connection connection) {
  connection.end_after_silence(silence_);
  Link& link = links_.emplace_back(rank, std::move(connection));
  for (const Message& news : past_) link.send(news);
}

void Overlay::lose(int rank, bool fell_silent) {
  if (!is_present(rank)) return;
  std::vector<int> lost;
  for (int other = 0; other < roster_.size(); ++other) {
    const bool shares_host = roster_.ranks[other].host == roster_.ranks[rank].host;
    if (other == rank || (fell_silent && shares_host && other != session_.rank()))
      lost.push_back(other);
  }
  if (fell_silent) {
    const std::vector<control::PostedCall> calls = report_on(session_.rank(), 0).calls;
    const std::uint64_t call = calls.empty() ? 0 : calls.back().number;
    session_.fail(PeerLostError(
        concat(call == 0 ? "" : concat("call ", call, ": "), "the host of ", spell_ranks(lost),
               " (", spell(roster_.ranks[rank].address), ") has gone silent"),
        lost, call));
    tell_neighbours();
  }
  spread(report_on(rank, last_word));
  for (const int other : lost)
    spread(control::Gone{other, static_cast<std::uint32_t>(Presence::dead)});
}

}  // namespace allfold::net
