#include "health/team.hpp"

#include <algorithm>

#include "health/diagnosis.hpp"
#include "util/math.hpp"

namespace allfold::health {

Team::Team(Monitor& monitor, std::vector<int> members, std::vector<std::uint64_t> processes)
    : monitor_(monitor),
      members_(std::move(members)),
      processes_(std::move(processes)),
      numbers_(monitor.size(), -1),
      id_(monitor.id()) {
  for (int rank = 0; rank < size(); ++rank) {
    numbers_[members_[rank]] = rank;
    id_ = mix_into(id_, members_[rank]);
  }
  rank_ = numbers_[monitor.rank()];
}

std::vector<int> Team::lost_ranks() const {
  std::vector<int> ranks;
  for (const int rank : monitor_.lost_ranks()) {
    if (numbers_[rank] >= 0) ranks.push_back(numbers_[rank]);
  }
  std::ranges::sort(ranks);
  return ranks;
}

Wait Team::in_communicator(const Wait& wait) const {
  Wait whole = wait;
  for (const auto question : {&Wait::awaits, &Wait::is_late, &Wait::needs}) {
    if (!(wait.*question)) continue;
    whole.*question = [this, ask = &(wait.*question)](int rank) {
      return numbers_[rank] >= 0 && (*ask)(numbers_[rank]);
    };
  }
  return whole;
}

void Team::fail_for(std::vector<int> ranks, const Call& call) const {
  for (int& rank : ranks) rank = members_[rank];
  monitor_.fail_for(ranks, call);
}

void Team::fail_mismatch(std::uint64_t call, int rank_a, const Signature& a, int rank_b,
                         const Signature& b) const {
  monitor_.fail(mismatch_error(call, members_[rank_a], a, members_[rank_b], b));
}

}  // namespace allfold::health
