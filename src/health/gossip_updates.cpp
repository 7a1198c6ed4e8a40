// The updates that neighbours send each other, and their effect on the board.
#include <algorithm>

#include "health/diagnosis.hpp"
#include "health/finite_check.hpp"
#include "health/gossip.hpp"
#include "util/process.hpp"

namespace allfold::health {
namespace {

/// A rank asks what the others are doing this long before it names late ranks. The second is how
/// long their answers hold.
constexpr std::chrono::milliseconds request_lead{300};
constexpr std::chrono::milliseconds report_lifetime{600};

}  // namespace

void Gossip::receive_from(GossipLink& link) {
  while (const auto bytes = link.receive()) {
    if (log_.note_arrival(*bytes, link)) continue;
    if (const auto message = bootstrap::decode<GossipMessage>(*bytes)) {
      handle(*message);
      log_.note_arrival(*bytes, link);
    } else {
      link.reject();
    }
  }
}

void Gossip::handle(const GossipMessage& message) {
  const auto* report = std::get_if<CallReport>(&message);
  if (report != nullptr && report->request == 0) {
    enter(*report);
    // Ranks that disagree may wait for different peers, and never get each other's data. But some
    // two of them are neighbours. A GPU may have earlier calls to finish, so its own wait looks.
    if (hooks_.begun) return;
    if (const auto mismatch = find_mismatch(monitor_.board(), monitor_.rank(), -1))
      monitor_.fail(*mismatch);
  } else if (report != nullptr || std::holds_alternative<ReportRequest>(message)) {
    spread_briefly(message);
  } else if (const auto* update = std::get_if<StatisticsUpdate>(&message)) {
    statistics_.enter(*update);
  } else {
    spread(message);
  }
}

void Gossip::spread(const GossipMessage& update) {
  const auto take = [&](const auto& body) {
    if constexpr (requires { this->apply(body); }) {
      return apply(body);
    } else {
      return false;
    }
  };
  if (!std::visit(take, update)) return;
  log_.add(update);
  const auto* ended = std::get_if<RankEnded>(&update);
  if (ended == nullptr || monitor_.presence(ended->rank) == Presence::left) return;
  spread(
      BegunCount{ended->rank, hooks_.begun ? hooks_.begun() : monitor_.latest_call().collective});
}

void Gossip::announce(const GossipMessage& update) {
  log_.add(update);
  send_updates();
}

// When every rank has something to say, a frame for each update would cost far more than the
// updates do. The pause delays nothing that comes after a quiet time.
void Gossip::send_updates() {
  if (!log_.has_unsent()) return;
  log_.send_to_all(links_, 2 * peers_.size());
  constexpr int ranks_per_millisecond = 8;
  const std::chrono::milliseconds pause{monitor_.size() / ranks_per_millisecond};
  next_batch_ = Clock::now() + std::min<Clock::duration>(pause, inspection_period);
}

void Gossip::send_updates_if_due() {
  if (Clock::now() >= next_batch_) return send_updates();
  if (log_.has_unsent()) thread_.step_again_by(next_batch_);
}

void Gossip::spread_briefly(const GossipMessage& update) {
  const std::vector<std::byte> bytes = bootstrap::encode(update);
  const std::string_view text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  if (!known_.insert(bootstrap::keyed_hash({}, text)).second) return;
  log_.add(update, true);
  if (const auto* report = std::get_if<CallReport>(&update)) {
    enter(*report);
  } else if (const auto* request = std::get_if<ReportRequest>(&update)) {
    next_request_ = Clock::now() + report_lifetime / 3;
    spread_briefly(report_on(monitor_.rank(), request->nonce));
    // The next rank may be stopped, and unable to answer for itself.
    spread_briefly(report_on((monitor_.rank() + 1) % monitor_.size(), request->nonce));
    send_updates();
  }
}

bool Gossip::apply(const RankEnded& ended) {
  if (!is_peer(ended.rank) || ended.presence == 0 ||
      ended.presence > static_cast<std::uint32_t>(Presence::ended))
    return false;
  auto& known = monitor_.board().slot(ended.rank).left;
  if (known.load() != 0 && known.load() <= ended.presence) return false;
  if (known.exchange(ended.presence) == 0) ++monitor_.board().header().ended_ranks;
  return true;
}

bool Gossip::apply(const RankFailed& failed) {
  const auto is_rank = [&](int rank) { return rank < monitor_.size(); };
  return is_peer(failed.rank) && std::ranges::all_of(failed.error.ranks(), is_rank) &&
         monitor_.board().post_failure(failed.rank, failed.error);
}

bool Gossip::apply(const FinishedCounts& finished) {
  if (!is_peer(finished.rank)) return false;
  LastCounts& last = monitor_.board().slot(finished.rank).last;
  if (last.sends.load() != 0) return false;
  const auto own =
      std::ranges::find(finished.sends, monitor_.rank(), &FinishedCounts::SendCount::peer);
  last.collectives.store(finished.collectives + 1);
  last.sends.store((own == finished.sends.end() ? 0 : own->count) + 1);
  return true;
}

bool Gossip::apply(const BegunCount& begun) {
  if (!is_peer(begun.rank)) return false;
  auto& known = monitor_.board().slot(static_cast<int>(begun.rank)).last.begun_by_all;
  if (begun.collectives + 1 == 0 || (known.load() != 0 && known.load() <= begun.collectives + 1))
    return false;
  known.store(begun.collectives + 1);
  return true;
}

bool Gossip::apply(const HostCut& cut) { return monitor_.cuts().add(cut.finder, cut.silent); }

bool Gossip::apply(const Vote& vote) {
  if (!is_peer(vote.rank)) return false;
  VoteCell& cell = monitor_.board().slot(vote.rank).vote;
  if (vote.version <= cell.version()) return false;
  cell.store(vote);
  if (vote.stage == Vote::Stage::voting && !vote.members[monitor_.rank()]) adverse_vote_ = vote;
  return true;
}

bool Gossip::apply(const SplitChoice& choice) {
  if (!is_peer(choice.rank)) return false;
  SplitBallot& ballot = monitor_.board().slot(static_cast<int>(choice.rank)).split;
  if (choice.round <= ballot.round.load()) return false;
  ballot.color_and_key[choice.round % 2].store(choice.color_and_key);
  ballot.round.store(choice.round);
  return true;
}

bool Gossip::apply(const ScanReport& report) {
  if (!is_peer(report.rank) || report.scans == 0) return false;
  FiniteCheckCell& cell = monitor_.board().slot(static_cast<int>(report.rank)).finite;
  if (cell.scans.load() != 0) return false;
  cell.found.store(report.found);
  cell.scans.store(report.scans);
  failed_scan_ = first_failed_scan(monitor_.board());
  return true;
}

void Gossip::enter(const CallReport& report) {
  if (!is_peer(report.rank)) return;
  RankSlot& slot = monitor_.board().slot(report.rank);
  const std::vector<PostedCall> known = slot.history.calls();
  for (const PostedCall& call : report.calls) {
    if (known.empty() || call.number > known.back().number) slot.history.mirror(call);
  }
  if (report.running.number != 0 &&
      report.running.collective >= slot.running.load().value_or(PostedCall{}).collective)
    slot.running.store(report.running);
  if (report.awaited.empty()) return;
  const Clock::time_point now = Clock::now();
  slot.wait.store({{},
                   to_nanoseconds(now),
                   to_nanoseconds(now + report_lifetime),
                   std::nullopt,
                   report.awaited});
}

CallReport Gossip::report_on(int rank, std::uint64_t request) const {
  const RankSlot& slot = monitor_.board().slot(rank);
  CallReport report{
      rank, request, slot.running.load().value_or(PostedCall{}), slot.history.calls(), {}};
  if (request == 0 || rank != monitor_.rank()) return report;
  const auto wait = slot.wait.load(monitor_.size());
  if (wait && is_current(*wait, to_nanoseconds(Clock::now()))) report.awaited = wait->awaited;
  return report;
}

bool Gossip::must_tell_failure() const {
  return monitor_.board().has_failed(monitor_.rank()) && !failure_told_.load();
}

void Gossip::tell_failure(const FinishedCounts& finished) {
  failure_told_.store(true);
  log_.add(finished);
  announce(RankFailed{monitor_.rank(), *monitor_.board().failure_of(monitor_.rank())});
}

void Gossip::tell_vote() {
  const VoteCell& cell = monitor_.board().slot(monitor_.rank()).vote;
  if (cell.version() == vote_told_) return;
  const Vote vote = cell.load();
  vote_told_ = vote.version;
  announce(vote);
}

void Gossip::tell_scan() {
  const FiniteCheckCell& own = monitor_.board().slot(monitor_.rank()).finite;
  const ScanReport report{monitor_.rank(), own.scans.load(), own.found.load()};
  const std::uint64_t due = report.found.scan != 0 ? report.found.scan : failed_scan_;
  if (due != 0 && report.scans >= due && !std::exchange(has_told_scan_, true)) announce(report);
}

void Gossip::tell_statistics() {
  statistics_.collect();
  for (GossipLink& link : links_) {
    // Word of a failure must never queue behind them.
    if (!link.has_room_to_spare()) continue;
    if (auto update = statistics_.update_for(link.rank)) {
      link.send(std::move(*update));
      has_more_to_tell_ = true;
    }
  }
}

void Gossip::tell_neighbours() {
  if (Clock::now() < next_report_) return;
  next_report_ = Clock::now() + 2 * inspection_period;
  const CallReport report = report_on(monitor_.rank(), 0);
  const std::uint64_t latest = report.calls.empty() ? 0 : report.calls.back().number;
  // What a GPU is running changes with no new call.
  constexpr Seconds longest_pause{0.2};
  for (GossipLink& link : links_) {
    const bool is_due =
        link.told != latest || (hooks_.begun && Clock::now() - link.told_at >= longest_pause);
    if (!is_due) continue;
    if (!link.is_up_to_date()) {
      has_more_to_tell_ = true;
      continue;
    }
    link.send(report);
    link.told = latest;
    link.told_at = Clock::now();
  }
}

void Gossip::request_reports_if_due() {
  const Clock::time_point now = Clock::now();
  if (now < next_request_ || monitor_.failed()) return;
  const auto wait = monitor_.board().slot(monitor_.rank()).wait.load(monitor_.size());
  if (!wait || !is_current(*wait, to_nanoseconds(now))) return;
  const std::chrono::nanoseconds waited{to_nanoseconds(now) - wait->since};
  if (waited + request_lead >= monitor_.report_delay())
    spread_briefly(ReportRequest{random_word() | 1U});
}

}  // namespace allfold::health
