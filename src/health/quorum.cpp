#include "health/quorum.hpp"

#include <algorithm>
#include <set>

#include "util/math.hpp"
#include "util/text.hpp"

namespace allfold::health {
namespace {

PeerLostError dropped_by(const Ranks& others) {
  return PeerLostError(
      concat("shrink: ", others.empty() ? "other ranks" : format_ranks(others),
             " carried on without this rank, and only one group may, which needs a majority"),
      others);
}

}  // namespace

Ranks list_of(const RankBits& bits, int size) {
  Ranks ranks;
  for (int rank = 0; rank < size; ++rank) {
    if (bits[rank]) ranks.push_back(rank);
  }
  return ranks;
}

RankBits bits_of(std::span<const int> ranks) {
  RankBits bits;
  for (const int rank : ranks) bits.set(rank);
  return bits;
}

std::uint64_t checksum_of(std::span<const int> ranks, std::uint64_t seed) {
  for (const int rank : ranks) seed = mix_into(seed, rank);
  return seed | 1U;
}

NoMajority::NoMajority(const Ranks& against)
    : PeerLostError(
          concat(
              "shrink: this rank's side has no majority of the ranks that are not known to have ",
              "ended: ", format_ranks(against), " may be carrying on without it. If not, turn ",
              "require_majority off, or set ALLFOLD_SHRINK_MAJORITY=0"),
          against) {}

void Quorum::read_votes() {
  for (int rank = 0; rank < size_; ++rank) {
    const VoteCell& cell = monitor_.board().slot(rank).vote;
    if (cell.version() != votes_[rank].version) votes_[rank] = cell.summary_for(self_);
  }
}

void Quorum::read_losses() {
  const Cuts& cuts = monitor_.cuts();
  std::vector<Presence> presences(size_);
  std::set<int> hosts_in_doubt;
  const bool is_replica = monitor_.is_replica();
  if (!is_replica) monitor_.survey().find_ended_ranks();
  for (int rank = 0; rank < size_; ++rank) {
    if (is_replica || monitor_.board().header().ended.contains(rank))
      presences[rank] = monitor_.presence(rank);
    if (presences[rank] == Presence::vanished || cuts.separate(self_, rank))
      hosts_in_doubt.insert(cuts.host_of(rank));
  }
  cuts_ = cuts.count();
  read_votes();
  for (int rank = 0; rank < size_; ++rank) {
    const bool is_in_doubt =
        presences[rank] > Presence::dead && hosts_in_doubt.contains(cuts.host_of(rank));
    ended_[rank] = presences[rank] != Presence::present;
    surely_ended_[rank] =
        ended_[rank] && !is_in_doubt && votes_[rank].stage != Vote::Stage::refused;
  }
}

// On one host all ranks share one timeout. Across hosts several may come at once.
RankBits Quorum::late_ranks() const {
  RankBits late;
  const Board& board = monitor_.board();
  for (int rank = 0; rank < (monitor_.is_replica() ? size_ : 1); ++rank) {
    const auto failure = monitor_.is_replica() ? board.failure_of(rank) : board.failure();
    if (!failure || failure->kind() != ErrorKind::timeout) continue;
    late |= bits_of(failure->ranks());
    if (late[self_]) {
      throw TimeoutError(concat("shrink drops this rank, which came too late: ", failure->what()),
                         failure->ranks(), failure->call());
    }
  }
  return late;
}

RankBits Quorum::find_voters() const {
  RankBits voters = ~RankBits{};
  for (int rank = 0; rank < size_; ++rank) {
    if (votes_[rank].superseded == 0) continue;
    const Vote vote = monitor_.board().slot(rank).vote.load();
    if (vote.successors[self_]) {
      voters &= vote.successors;
      continue;
    }
    const RankBits others = RankBits{vote.successors}.set(rank);
    if (require_majority_) throw dropped_by(list_of(others, size_));
    voters &= ~others;
  }
  if (require_majority_ && votes_[self_].dropped != 0) throw dropped_by({});
  return voters;
}

void Quorum::choose_members() {
  voters_ = find_voters();
  const RankBits excluded = exclude_.empty() ? late_ranks() : bits_of(exclude_);
  candidates_ = those(list_of(voters_ & ~ended_ & ~excluded, size_),
                      [&](int rank) { return votes_[rank].dropped == 0 || !require_majority_; });
  members_ = monitor_.cuts().largest_connected(candidates_);
  if (require_majority_) return refuse_if_cut_off();
  for (Ranks rest = candidates_; !is_member(self_) && !rest.empty();) {
    rest = those(rest, [&](int rank) { return !is_member(rank); });
    members_ = monitor_.cuts().largest_connected(rest);
  }
}

bool Quorum::is_member(int rank) const { return std::ranges::binary_search(members_, rank); }

void Quorum::hold_members() {
  if (held_.empty() || held_.back() != bits_of(members_)) held_.push_back(bits_of(members_));
}

bool Quorum::stays_out(int rank, std::uint64_t members) const {
  const VoteSummary& vote = votes_[rank];
  if (monitor_.is_replica()) return vote.dropped != 0 || vote.consents_to == members;
  return vote.stage != Vote::Stage::voting || vote.includes_reader || votes_[self_].exclusive == 0;
}

Ranks Quorum::outnumbering(const Ranks& side, const std::function<bool(int)>& counts) const {
  const RankBits ours = bits_of(side);
  std::vector<RankBits> voter_sets = held_;
  voter_sets.insert(voter_sets.begin(), voters_);
  for (const RankBits& voters : voter_sets) {
    const Ranks with = list_of(voters & ours, size_);
    Ranks against = those(list_of(voters & ~ours & ~surely_ended_, size_), counts);
    if (against.size() > with.size() || (against.size() == with.size() && against < with))
      return against;
  }
  return {};
}

Ranks Quorum::opposition() const {
  if (!require_majority_) return {};
  const std::uint64_t members = checksum_of(members_);
  return outnumbering(members_, [&](int rank) { return !stays_out(rank, members); });
}

// Ranks that are merely excluded may yet agree, or turn out to have ended. Those cut off cannot.
void Quorum::refuse_if_cut_off() const {
  if (cuts_ == 0) return;
  const auto is_cut_off = [&](int rank) { return monitor_.cuts().separate(self_, rank); };
  const auto counts = [&](int rank) {
    return std::ranges::binary_search(candidates_, rank) || is_cut_off(rank);
  };
  for (const Ranks& side : {those(candidates_, std::not_fn(is_cut_off)), members_}) {
    Ranks against = outnumbering(side, counts);
    if (against.empty()) continue;
    // The best side is another, and has no majority either.
    if (std::ranges::binary_search(against, self_)) against = side;
    throw NoMajority(against);
  }
}

// On one host, two groups that exclude each other both say that they are ready before they look at
// the other. So one of them sees the other, and waits until that has won or given up.
bool Quorum::is_unopposed() {
  voters_ = find_voters();
  if (monitor_.is_replica() || !require_majority_) return true;
  if (const Ranks against = opposition(); !against.empty()) throw NoMajority(against);
  for (int rank = 0; rank < size_; ++rank) {
    const bool may_return = votes_[rank].ready == votes_[rank].proposal && !ended_[rank];
    if (!is_member(rank) && may_return && !stays_out(rank, 0)) return false;
  }
  return true;
}

}  // namespace allfold::health
