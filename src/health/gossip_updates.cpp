// What the gossip's neighbours tell each other.
#include <algorithm>

#include "health/diagnosis.hpp"
#include "health/gossip.hpp"
#include "util/process.hpp"

namespace allfold::health {
namespace {

/// How long before it names late ranks a rank asks what the others are doing, and how long that
/// holds.
constexpr std::chrono::milliseconds survey_lead{300};
constexpr std::chrono::milliseconds survey_life{600};

}  // namespace

void Gossip::hear(const bootstrap::Message& message) {
  const auto* report = std::get_if<bootstrap::Report>(&message);
  if (report != nullptr && report->head.survey == 0) {
    enter(*report);
    // Ranks that disagree may wait for different peers, and never get each other's data. But some
    // two of them are neighbours.
    if (const auto mismatch = find_mismatch(monitor_.board(), monitor_.rank(), -1))
      monitor_.fail(*mismatch);
  } else if (report != nullptr || std::holds_alternative<bootstrap::Survey>(message)) {
    spread_briefly(message);
  } else {
    spread(message);
  }
}

void Gossip::spread(const bootstrap::Message& news) {
  const auto take = [&](const auto& body) {
    if constexpr (requires { this->take_in(body); }) {
      return take_in(body);
    } else {
      return false;
    }
  };
  if (!std::visit(take, news)) return;
  pass_on(news);
  const auto* gone = std::get_if<bootstrap::Gone>(&news);
  if (gone == nullptr || monitor_.presence(gone->rank) == Presence::left) return;
  const auto calls = monitor_.board().slot(monitor_.rank()).history.calls();
  spread(bootstrap::Begun{gone->rank, calls.empty() ? 0 : calls.back().collective});
}

void Gossip::pass_on(const bootstrap::Message& news) {
  if (const auto* vote = std::get_if<Vote>(&news)) {
    std::erase_if(past_, [&](const bootstrap::Message& old) {
      const auto* earlier = std::get_if<Vote>(&old);
      return earlier != nullptr && earlier->rank == vote->rank;
    });
  }
  past_.push_back(news);
  for (Link& link : links_) link.send(news);
}

void Gossip::spread_briefly(const bootstrap::Message& news) {
  const std::vector<std::byte> bytes = bootstrap::encode(news);
  const std::string_view text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  if (!known_.insert(bootstrap::keyed_hash({}, text)).second) return;
  for (Link& link : links_) {
    if (link.held_back() < 2 * roster_.ranks.size()) link.send(news);
  }
  if (const auto* report = std::get_if<bootstrap::Report>(&news)) {
    enter(*report);
  } else if (const auto* survey = std::get_if<bootstrap::Survey>(&news)) {
    next_survey_ = Clock::now() + survey_life / 3;
    spread_briefly(report_on(monitor_.rank(), survey->nonce));
    // The next rank may be stopped, and unable to answer for itself.
    spread_briefly(report_on((monitor_.rank() + 1) % roster_.size(), survey->nonce));
  }
}

bool Gossip::take_in(const bootstrap::Gone& gone) {
  if (!is_peer(gone.rank) || gone.presence == 0 ||
      gone.presence > static_cast<std::uint32_t>(Presence::ended))
    return false;
  auto& known = monitor_.board().slot(gone.rank).left;
  if (known.load() != 0 && known.load() <= gone.presence) return false;
  if (known.exchange(gone.presence) == 0) ++monitor_.board().header().ended_ranks;
  return true;
}

bool Gossip::take_in(const bootstrap::RankFailed& failed) {
  const auto is_rank = [&](int rank) { return rank < roster_.size(); };
  return is_peer(failed.rank) && std::ranges::all_of(failed.error.ranks(), is_rank) &&
         monitor_.board().post_failure(failed.rank, failed.error);
}

bool Gossip::take_in(const bootstrap::Finished& finished) {
  if (!is_peer(finished.head.rank)) return false;
  LastCounts& last = monitor_.board().slot(static_cast<int>(finished.head.rank)).last;
  if (last.sends.load() != 0) return false;
  const auto own =
      std::ranges::find(finished.sends, monitor_.rank(), &bootstrap::Finished::Sends::peer);
  last.collectives.store(finished.head.collectives + 1);
  last.sends.store((own == finished.sends.end() ? 0 : own->count) + 1);
  return true;
}

bool Gossip::take_in(const bootstrap::Begun& begun) {
  if (!is_peer(begun.rank)) return false;
  auto& known = monitor_.board().slot(static_cast<int>(begun.rank)).last.begun_by_all;
  if (begun.collectives + 1 == 0 || (known.load() != 0 && known.load() <= begun.collectives + 1))
    return false;
  known.store(begun.collectives + 1);
  return true;
}

bool Gossip::take_in(const bootstrap::Cut& cut) {
  return monitor_.cuts().add(cut.finder, cut.silent);
}

bool Gossip::take_in(const Vote& vote) {
  if (!is_peer(vote.rank)) return false;
  VoteCell& cell = monitor_.board().slot(vote.rank).vote;
  if (vote.version <= cell.version()) return false;
  cell.store(vote);
  if (vote.stage == Vote::Stage::voting && !vote.members[monitor_.rank()]) adverse_vote_ = vote;
  return true;
}

void Gossip::enter(const bootstrap::Report& report) {
  const int rank = report.head.rank;
  if (rank < 0 || rank >= roster_.size() || rank == monitor_.rank()) return;
  RankSlot& slot = monitor_.board().slot(rank);
  const std::vector<PostedCall> known = slot.history.calls();
  for (const PostedCall& call : report.calls) {
    if (known.empty() || call.number > known.back().number) slot.history.mirror(call);
  }
  if (report.awaited.empty()) return;
  const Clock::time_point now = Clock::now();
  slot.wait.store(
      {{}, to_nanoseconds(now), to_nanoseconds(now + survey_life), std::nullopt, report.awaited});
}

bootstrap::Report Gossip::report_on(int rank, std::uint64_t survey) const {
  const RankSlot& slot = monitor_.board().slot(rank);
  bootstrap::Report report{{rank, 0, survey}, slot.history.calls(), {}};
  report.head.calls = report.calls.size();
  if (survey == 0 || rank != monitor_.rank()) return report;
  const auto wait = slot.wait.load(roster_.size());
  if (wait && is_current(*wait, to_nanoseconds(Clock::now()))) report.awaited = wait->awaited;
  return report;
}

bool Gossip::must_tell_failure() const {
  return monitor_.board().has_failed(monitor_.rank()) && !failure_told_.load();
}

void Gossip::tell_failure(const bootstrap::Finished& finished) {
  failure_told_.store(true);
  pass_on(finished);
  pass_on(bootstrap::RankFailed{monitor_.rank(), *monitor_.board().failure_of(monitor_.rank())});
}

void Gossip::tell_vote() {
  const VoteCell& cell = monitor_.board().slot(monitor_.rank()).vote;
  if (cell.version() == vote_told_) return;
  const Vote vote = cell.load();
  vote_told_ = vote.version;
  pass_on(vote);
}

void Gossip::tell_neighbours() {
  if (Clock::now() < next_report_) return;
  next_report_ = Clock::now() + 2 * inspection_period;
  const bootstrap::Report report = report_on(monitor_.rank(), 0);
  const std::uint64_t latest = report.calls.empty() ? 0 : report.calls.back().number;
  // The kernel's probes are too rare to show both ends a short silence.
  constexpr Seconds longest_pause{0.2};
  for (Link& link : links_) {
    link.connection.look_for_silence();
    if (!link.is_up_to_date() ||
        (link.told == latest && Clock::now() - link.told_at < longest_pause))
      continue;
    link.send(report);
    link.told = latest;
    link.told_at = Clock::now();
  }
}

void Gossip::survey_if_due() {
  const Clock::time_point now = Clock::now();
  if (now < next_survey_ || monitor_.failed()) return;
  const auto wait = monitor_.board().slot(monitor_.rank()).wait.load(roster_.size());
  if (!wait || !is_current(*wait, to_nanoseconds(now))) return;
  const std::chrono::nanoseconds waited{to_nanoseconds(now) - wait->since};
  if (waited + survey_lead >= monitor_.report_delay())
    spread_briefly(bootstrap::Survey{random_word() | 1U});
}

}  // namespace allfold::health
