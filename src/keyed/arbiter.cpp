#include "keyed/arbiter.hpp"

#include <algorithm>
#include <utility>

namespace allfold::keyed {

Arbiter::Arbiter(std::vector<std::vector<int>> ranks, Budget& failures, Tell tell)
    : ranks_(std::move(ranks)), failures_(failures), tell_(std::move(tell)) {}

void Arbiter::hear(int node, const Report& report) {
  const auto entry =
      report.first ? matches_.try_emplace(report.key).first : matches_.find(report.key);
  // A later report may have crossed its verdict.
  if (entry == matches_.end()) return;
  std::vector<Match>& matches = entry->second;
  auto match = std::ranges::find_if(matches, [&](const Match& known) {
    const std::optional<std::uint64_t>& ticket = known.stands[node].ticket;
    return report.first ? !ticket : ticket == report.ticket;
  });
  if (match == matches.end()) {
    if (!report.first) return;
    match = matches.insert(match, Match{std::vector<Stand>(nodes())});
  }
  match->stands[node].ticket = report.ticket;
  if (report.first) ++match->heard;

  const auto fail = [&](int listener) {
    if (const auto& ticket = match->stands[listener].ticket)
      tell_(listener, {Verdict::Action::fail, *ticket, nobody, report.key, *match->fault});
  };
  if (match->fault) {
    if (report.first) fail(node);
  } else if ((match->fault = weigh(*match, node, report))) {
    for (int listener = 0; listener < nodes(); ++listener) fail(listener);
  } else if (match->ready == nodes()) {
    for (int listener = 0; listener < nodes(); ++listener)
      tell_(listener, {Verdict::Action::run, *match->stands[listener].ticket, match->agreed.root});
    batch_is_open_ = true;
  }

  if (match->fault ? match->heard == nodes() || failures_.is_retired(report.key)
                   : match->ready == nodes()) {
    matches.erase(match);
  } else if (match->fault && !match->charge) {
    keep_for_late_nodes(*match, report.key);
  }
  if (matches.empty()) matches_.erase(entry);
}

void Arbiter::keep_for_late_nodes(Match& match, const std::string& key) const {
  for (Stand& stand : match.stands) stand.present = std::vector<int>{};
  match.charge =
      failures_.charge(key, sizeof(Match) + nodes() * sizeof(Stand) + heap_bytes(*match.fault));
}

void Arbiter::forget_retired() {
  for (auto& [key, matches] : matches_) {
    if (failures_.is_retired(key))
      std::erase_if(matches, [](const Match& match) { return match.fault.has_value(); });
  }
  std::erase_if(matches_, [](const auto& entry) { return entry.second.empty(); });
}

void Arbiter::launch() {
  if (!std::exchange(batch_is_open_, false)) return;
  for (int node = 0; node < nodes(); ++node) tell_(node, {Verdict::Action::launch});
}

std::optional<Fault> Arbiter::weigh(Match& match, int node, const Report& report) const {
  if (report.state == Report::State::failed) return report.fault;
  if (failures_.is_retired(report.key)) return key_is_retired();
  Stand& stand = match.stands[node];
  if (report.state == Report::State::filling) {
    stand.present = report.present;
  } else if (!std::exchange(stand.ready, true)) {
    if (match.ready++ == 0) {
      match.agreed = report.claim;
    } else if (auto conflict = merge(match.agreed, report.claim)) {
      return conflict;
    }
  }
  if (match.ready == nodes()) return check_source(match.agreed);
  return report.overdue > 0 ? std::optional{who_is_late(match, report.overdue)} : std::nullopt;
}

Fault Arbiter::who_is_late(const Match& match, double seconds) const {
  std::vector<int> present;
  std::vector<int> held_back;
  int size = 0;
  for (int node = 0; node < nodes(); ++node) {
    const Stand& stand = match.stands[node];
    const std::vector<int>& own = stand.ready ? ranks_[node] : stand.present;
    present.insert(present.end(), own.begin(), own.end());
    if (!stand.ready) held_back.insert(held_back.end(), ranks_[node].begin(), ranks_[node].end());
    size += static_cast<int>(ranks_[node].size());
  }
  std::vector<int> absent = absent_ranks(size, present);
  if (!absent.empty()) return ranks_are_late(std::move(absent), seconds);
  std::ranges::sort(held_back);
  return signal_is_late(std::move(held_back), seconds);
}

}  // namespace allfold::keyed
