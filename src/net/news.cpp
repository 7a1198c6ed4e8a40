// What the overlay's neighbours tell each other.
#include <algorithm>

#include "base/process.hpp"
#include "control/diagnosis.hpp"
#include "net/overlay.hpp"

namespace allfold::net {
namespace {

using control::Presence;

/// How long before its timeout a rank asks what the others are doing, and how long that holds.
constexpr std::chrono::milliseconds survey_lead{300};
constexpr std::chrono::milliseconds survey_life{600};

}  // namespace

void Overlay::hear(const Message& message) {
  const auto* report = std::get_if<control::Report>(&message);
  if (const auto* failure = std::get_if<control::Failure>(&message)) {
    session_.fail(failure->error);
  } else if (report != nullptr && report->head.survey == 0) {
    enter(*report);
    // Ranks that disagree may wait for different peers, and never get each other's data. But some
    // two of them are neighbours.
    if (const auto mismatch = control::find_mismatch(session_.board(), session_.rank(), -1))
      session_.fail(*mismatch);
  } else {
    spread(message);
  }
}

void Overlay::spread(const Message& news) {
  const std::vector<std::byte> bytes = control::encode(news);
  const std::string_view text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  if (!known_.insert(control::keyed_hash({}, text)).second) return;
  const bool lasts =
      std::holds_alternative<control::Gone>(news) || std::holds_alternative<control::Vote>(news);
  for (Link& link : links_) {
    if (lasts || link.held_back() < 2 * roster_.ranks.size()) link.send(news);
  }
  act_on(news);
}

void Overlay::act_on(const Message& news) {
  const auto is_rank = [&](int rank) { return rank >= 0 && rank < roster_.size(); };
  if (const auto* gone = std::get_if<control::Gone>(&news)) {
    if (!is_rank(gone->rank) || gone->rank == session_.rank() || !is_present(gone->rank)) return;
    const bool left = gone->presence == static_cast<std::uint32_t>(Presence::left);
    session_.board()
        .slot(gone->rank)
        .left.store(static_cast<std::uint32_t>(left ? Presence::left : Presence::dead));
    past_.push_back(news);
  } else if (const auto* vote = std::get_if<control::Vote>(&news)) {
    if (!is_rank(vote->rank)) return;
    votes_.push_back(*vote);
    past_.push_back(news);
  } else if (const auto* report = std::get_if<control::Report>(&news)) {
    enter(*report);
  } else if (const auto* survey = std::get_if<control::Survey>(&news)) {
    next_survey_ = Clock::now() + survey_life / 3;
    spread(report_on(session_.rank(), survey->nonce));
    // The next rank may be stopped, and unable to answer for itself.
    spread(report_on((session_.rank() + 1) % roster_.size(), survey->nonce));
  }
}

void Overlay::enter(const control::Report& report) {
  const int rank = report.head.rank;
  if (rank < 0 || rank >= roster_.size() || rank == session_.rank()) return;
  control::RankSlot& slot = session_.board().slot(rank);
  const std::vector<control::PostedCall> known = slot.history.calls();
  for (const control::PostedCall& call : report.calls) {
    if (known.empty() || call.number > known.back().number) slot.history.mirror(call);
  }
  if (report.awaited.empty()) return;
  const Clock::time_point now = Clock::now();
  slot.wait.store(
      {{}, to_nanoseconds(now), to_nanoseconds(now + survey_life), std::nullopt, report.awaited});
}

control::Report Overlay::report_on(int rank, std::uint64_t survey) const {
  const control::RankSlot& slot = session_.board().slot(rank);
  control::Report report{{rank, 0, survey}, slot.history.calls(), {}};
  report.head.calls = report.calls.size();
  if (survey == 0 || rank != session_.rank()) return report;
  const auto wait = slot.wait.load(roster_.size());
  if (wait && control::is_current(*wait, to_nanoseconds(Clock::now())))
    report.awaited = wait->awaited;
  return report;
}

void Overlay::tell_neighbours() {
  if (session_.failed() && !std::exchange(failure_told_, true)) {
    past_.emplace_back(control::Failure{*session_.failure()});
    for (Link& link : links_) link.send(past_.back());
  }
  if (Clock::now() < next_report_) return;
  next_report_ = Clock::now() + 2 * inspection_period;
  const control::Report report = report_on(session_.rank(), 0);
  if (report.calls.empty()) return;
  for (Link& link : links_) {
    if (!link.is_up_to_date() || link.told == report.calls.back().number) continue;
    link.send(report);
    link.told = report.calls.back().number;
  }
}

void Overlay::survey_if_due() {
  const Clock::time_point now = Clock::now();
  if (now < next_survey_ || session_.failed()) return;
  const auto wait = session_.board().slot(session_.rank()).wait.load(roster_.size());
  if (!wait || !control::is_current(*wait, to_nanoseconds(now))) return;
  const std::chrono::nanoseconds waited{to_nanoseconds(now) - wait->since};
  if (waited + survey_lead >= session_.timeout()) spread(control::Survey{random_word() | 1U});
}

void Overlay::cast(const control::Vote& vote) {
  const std::lock_guard lock(mutex_);
  spread(vote);
}

std::vector<control::Vote> Overlay::votes() const {
  const std::lock_guard lock(mutex_);
  return votes_;
}

}  // namespace allfold::net
