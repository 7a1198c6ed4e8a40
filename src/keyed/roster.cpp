#include "keyed/roster.hpp"

#include <sched.h>

#include <algorithm>
#include <utility>

namespace allfold::keyed {
namespace {

/// Enough collectives to be worth waking a thread for.
constexpr std::size_t share = 32;

std::size_t most_teams_for(const Seats& seats) {
  cpu_set_t cores;
  if (seats.devices.front().is_cuda() || sched_getaffinity(0, sizeof cores, &cores) != 0) return 1;
  return std::clamp(CPU_COUNT(&cores), 1, 4);
}

}  // namespace

Roster::Roster(Office& office, Seats seats) : office_(&office), most_teams_(most_teams_for(seats)) {
  teams_.push_back(std::make_unique<Team>(office, std::move(seats)));
}

void Roster::add(UsePtr use) {
  ready_.push_back(std::move(use));
  if (most_teams_ > 1 && ready_.size() == share) flush();
}

void Roster::flush() {
  if (ready_.empty()) return;
  // The first that keeps up, so that the others may sleep.
  auto team = std::ranges::find_if(teams_, [](const auto& at) { return at->load() < share; });
  if (team == teams_.end() && teams_.size() < most_teams_) {
    try {
      auto added = std::make_unique<Team>(*office_, seats());
      team = teams_.insert(teams_.end(), std::move(added));
    } catch (const ResourceError&) {
      most_teams_ = teams_.size();
    }
  }
  if (team == teams_.end()) team = std::ranges::min_element(teams_, {}, &Team::load);
  (*team)->run(std::exchange(ready_, {}));
}

bool Roster::idle() const { return ready_.empty() && std::ranges::none_of(teams_, &Team::load); }

void Roster::retire() {
  for (const auto& team : teams_) team->retire();
}

bool Roster::has_ended() const { return std::ranges::all_of(teams_, &Team::has_ended); }

void Roster::abort(const Fault& fault) noexcept {
  for (const auto& team : teams_) team->abort(fault);
  for (const UsePtr& use : std::exchange(ready_, {})) office_->fail(*use, fault);
}

}  // namespace allfold::keyed
