#include "keyed/coordinator.hpp"

#include <algorithm>
#include <utility>

namespace allfold::keyed {

void Coordinator::on_report(int node, const NodeReport& report) {
  const auto entry =
      report.first ? matches_.try_emplace(report.key).first : matches_.find(report.key);
  // A second report of a use may have been sent before the response that ended the use arrived.
  if (entry == matches_.end()) return;
  std::vector<KeyMatch>& matches = entry->second;
  auto match = std::ranges::find_if(matches, [&](const KeyMatch& known) {
    const std::optional<std::uint64_t>& ticket = known.progress[node].ticket;
    return report.first ? !ticket : ticket == report.ticket;
  });
  if (match == matches.end()) {
    if (!report.first) return;
    match = matches.insert(match, KeyMatch{std::vector<NodeProgress>(nodes())});
  }
  match->progress[node].ticket = report.ticket;
  if (report.first) ++match->reporters;

  const auto fail = [&](int each) {
    if (const auto& ticket = match->progress[each].ticket)
      respond_(each, {Response::Action::fail, *ticket, nobody, report.key, *match->fault});
  };
  const bool had_failed = match->fault.has_value();
  if (!had_failed) match->fault = merge_report(*match, node, report);
  if (had_failed) {
    if (report.first) fail(node);
  } else if (match->fault) {
    for (int each = 0; each < nodes(); ++each) fail(each);
  } else if (match->ready == nodes()) {
    for (int each = 0; each < nodes(); ++each)
      respond_(each, {Response::Action::run, *match->progress[each].ticket, match->agreed.root});
    batch_is_open_ = true;
  }

  const bool is_over = match->fault
                           ? match->reporters == nodes() || failures_.is_retired(report.key)
                           : match->ready == nodes();
  if (is_over) {
    matches.erase(match);
  } else if (match->fault && !match->charge) {
    for (NodeProgress& progress : match->progress) progress.present = std::vector<int>{};
    match->charge = failures_.charge(
        report.key, sizeof(KeyMatch) + nodes() * sizeof(NodeProgress) + heap_bytes(*match->fault));
  }
  if (matches.empty()) matches_.erase(entry);
}

void Coordinator::forget_retired() {
  for (auto& [key, matches] : matches_) {
    if (failures_.is_retired(key))
      std::erase_if(matches, [](const KeyMatch& match) { return match.fault.has_value(); });
  }
  std::erase_if(matches_, [](const auto& entry) { return entry.second.empty(); });
}

void Coordinator::launch() {
  if (!std::exchange(batch_is_open_, false)) return;
  for (int node = 0; node < nodes(); ++node) respond_(node, {Response::Action::launch});
}

std::optional<Fault> Coordinator::merge_report(KeyMatch& match, int node,
                                               const NodeReport& report) const {
  if (report.state == NodeReport::Readiness::failed) return report.fault;
  if (failures_.is_retired(report.key)) return key_is_retired();
  NodeProgress& progress = match.progress[node];
  if (report.state == NodeReport::Readiness::filling) {
    progress.present = report.present;
  } else if (!std::exchange(progress.ready, true)) {
    if (match.ready++ == 0) {
      match.agreed = report.request;
    } else if (auto conflict = merge(match.agreed, report.request)) {
      return conflict;
    }
  }
  if (match.ready == nodes()) return check_source(match.agreed);
  return report.overdue > 0 ? std::optional{who_is_late(match, report.overdue)} : std::nullopt;
}

Fault Coordinator::who_is_late(const KeyMatch& match, double seconds) const {
  std::vector<int> present;
  std::vector<int> held_back;
  int size = 0;
  for (int node = 0; node < nodes(); ++node) {
    const NodeProgress& progress = match.progress[node];
    const std::vector<int>& own = progress.ready ? ranks_[node] : progress.present;
    present.insert(present.end(), own.begin(), own.end());
    if (!progress.ready)
      held_back.insert(held_back.end(), ranks_[node].begin(), ranks_[node].end());
    size += static_cast<int>(ranks_[node].size());
  }
  std::vector<int> absent = absent_ranks(size, present);
  if (!absent.empty()) return ranks_are_late(std::move(absent), seconds);
  std::ranges::sort(held_back);
  return signal_is_late(std::move(held_back), seconds);
}

}  // namespace allfold::keyed
