// Who may carry on, by what one rank knows: the votes, the ranks that have ended, and the cuts.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "health/monitor.hpp"

namespace allfold::health {

using Ranks = std::vector<int>;

Ranks list_of(const RankBits& bits, int size);
RankBits bits_of(std::span<const int> ranks);
/// Never 0.
std::uint64_t checksum_of(std::span<const int> ranks, std::uint64_t seed = 0);

template <class Predicate>
Ranks those(Ranks ranks, Predicate holds) {
  std::erase_if(ranks, [&](int rank) { return !holds(rank); });
  return ranks;
}

/// Serves one call of `shrink`. All lists of ranks are ascending.
class Quorum {
 public:
  Quorum(const Monitor& monitor, std::span<const int> exclude, bool require_majority)
      : monitor_(monitor),
        exclude_(exclude),
        require_majority_(require_majority),
        self_(monitor.rank()),
        size_(monitor.size()),
        votes_(size_) {}

  void read_votes();
  /// A rank votes before it ends, so this reads the votes too, last.
  void read_losses();
  [[nodiscard]] const VoteSummary& vote(int rank) const { return votes_[rank]; }
  [[nodiscard]] bool has_ended(int rank) const { return ended_[rank]; }
  [[nodiscard]] std::size_t cuts() const { return cuts_; }

  /// Throws if this rank has been dropped, or cuts leave it no hope of a majority.
  void choose_members();
  /// Those that would carry on if no path had failed.
  [[nodiscard]] const Ranks& candidates() const { return candidates_; }
  /// Those that would carry on. This rank is not among them if it is on the losing side of a cut.
  [[nodiscard]] const Ranks& members() const { return members_; }
  [[nodiscard]] bool is_member(int rank) const;

  /// The members have been set up, and one of them may return with that communicator. Any later
  /// ones therefore need a majority of these too.
  void hold_members();
  /// The members that were held last, if any.
  [[nodiscard]] RankBits held() const { return held_.empty() ? RankBits{} : held_.back(); }
  /// The ranks that outnumber the members and are not known to stay out, or nothing.
  [[nodiscard]] Ranks opposition() const;
  /// For a rank that has said that it is ready. False while a rival may yet win; throws if one has.
  bool is_unopposed();

 private:
  [[nodiscard]] RankBits late_ranks() const;
  [[nodiscard]] RankBits find_voters() const;
  [[nodiscard]] bool stays_out(int rank, std::uint64_t members) const;
  [[nodiscard]] Ranks outnumbering(const Ranks& side, const std::function<bool(int)>& counts) const;
  void refuse_if_cut_off() const;

  const Monitor& monitor_;
  const std::span<const int> exclude_;
  const bool require_majority_;
  const int self_;
  const int size_;

  std::vector<VoteSummary> votes_;
  RankBits ended_;
  /// Without those that may have carried on first, unheard, or that gave up for lack of a majority.
  RankBits surely_ended_;
  std::size_t cuts_ = 0;
  /// The ranks that no earlier `shrink` after a failure has dropped.
  RankBits voters_;
  std::vector<RankBits> held_;
  Ranks candidates_;
  Ranks members_;
};

class NoMajority : public PeerLostError {
 public:
  explicit NoMajority(const Ranks& against);
};

}  // namespace allfold::health
