#include "control/shrink.hpp"

#include <algorithm>
#include <set>

#include "base/math.hpp"
#include "base/text.hpp"

namespace allfold::control {
namespace {

using Ranks = std::vector<int>;
using Stage = Vote::Stage;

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

std::uint64_t checksum_of(std::span<const int> ranks, std::uint64_t seed = 0) {
  for (const int rank : ranks) seed = mix_into(seed, rank);
  return seed | 1U;
}

template <class Predicate>
Ranks those(Ranks ranks, Predicate holds) {
  std::erase_if(ranks, [&](int rank) { return !holds(rank); });
  return ranks;
}

class Shrink {
 public:
  Shrink(Session& session, const ShrinkRequest& request, const ShrinkLinks& links)
      : session_(session),
        request_(request),
        links_(links),
        self_(session.rank()),
        size_(session.size()),
        exclusion_(checksum_of(request.exclude)),
        deadline_(deadline_after(request.timeout)),
        votes_(size_) {}

  void run() {
    try {
      while (agree_on_members() && !set_up_members()) {
      }
    } catch (...) {
      publish([](Vote& vote) {
        if (vote.stage == Stage::voting) vote.stage = Stage::idle;
        vote.ready = 0;
      });
      throw;
    }
    publish([&](Vote& vote) {
      vote.stage = Stage::idle;
      std::shift_right(vote.committed.begin(), vote.committed.end(), 1);
      vote.committed[0] = std::exchange(vote.ready, 0);
      if (!held_is_exclusive_) return;
      vote.superseded = 1;
      vote.successors = bits_of(held_.back());
    });
  }

 private:
  [[nodiscard]] const Vote& own() const { return votes_[self_]; }

  void publish(const std::function<void(Vote&)>& change) {
    session_.vote(change);
    links_.announce();
    read_votes();
  }

  void read_votes() {
    for (int rank = 0; rank < size_; ++rank) {
      const VoteCell& cell = session_.board().slot(rank).vote;
      if (cell.version() != votes_[rank].version) votes_[rank] = cell.load();
    }
  }

  /// A rank votes before it ends, so who has ended is read first.
  void refresh(bool with_losses) {
    if (with_losses) {
      for (int rank = 0; rank < size_; ++rank)
        ended_[rank] = session_.presence(rank) != Presence::present;
      cuts_ = session_.cuts().count();
    }
    read_votes();
  }

  /// `done` is told whether the losses have been read again.
  void wait_until(const std::function<bool(bool)>& done, const std::function<Ranks()>& missing) {
    bool is_due = true;
    const Clock::time_point first_probe = Clock::now() + 5 * inspection_period;
    poll_until(
        [&] {
          refresh(is_due);
          return done(std::exchange(is_due, false));
        },
        [&] {
          is_due = true;
          request_.watch();
          if (Clock::now() >= first_probe) probe(missing());
          if (Clock::now() < deadline_) return;
          // One that came, and has given up already, is not to blame.
          const Ranks late = those(missing(), [&](int rank) {
            return votes_[rank].stage != Stage::idle || votes_[rank].proposal != own().proposal;
          });
          throw TimeoutError(concat("shrink: ", late.empty() ? "the ranks that gave it up" : spell_ranks(late),
                                    " did not arrive within ", request_.timeout.count(),
                                    " s; exclude a rank that will not call it"),
                             late);
        });
  }

  /// After a cut, the first rank of each host also tries the first of every other.
  void probe(Ranks ranks) const {
    constexpr std::size_t most_at_once = 8;
    ranks.resize(std::min(ranks.size(), most_at_once));
    if (cuts_ > 0 || set_up_failed_) {
      std::set<int> hosts;
      const Ranks firsts = those(candidates_, [&](int rank) {
        return hosts.insert(session_.cuts().host_of(rank)).second;
      });
      if (std::ranges::binary_search(firsts, self_))
        ranks.insert(ranks.end(), firsts.begin(), firsts.end());
    }
    links_.probe(ranks);
  }

  /// The ranks that every timeout has named.
  [[nodiscard]] RankBits late_ranks() const {
    RankBits late;
    for (int rank = 0; rank < size_ && session_.any_failed(); ++rank) {
      const std::optional<Error> failure =
          session_.is_replica() ? session_.board().failure_of(rank) : session_.board().failure();
      if (failure && failure->kind() == ErrorKind::timeout) {
        late |= bits_of(failure->ranks());
        if (late[self_]) {
          throw TimeoutError(
              concat("shrink drops this rank, which came too late: ", failure->what()),
              failure->ranks(), failure->call());
        }
      }
      if (!session_.is_replica()) break;
    }
    return late;
  }

  /// The ranks that no earlier `shrink` after a failure has dropped.
  [[nodiscard]] RankBits find_electorate() const {
    RankBits electorate = ~RankBits{};
    for (int rank = 0; rank < size_; ++rank) {
      const Vote& vote = votes_[rank];
      if (vote.superseded == 0) continue;
      if (vote.successors[self_]) {
        electorate &= vote.successors;
        continue;
      }
      const Ranks others = list_of(vote.successors | bits_of(std::array{rank}), size_);
      if (request_.require_majority) throw dropped_by(others);
      electorate &= ~bits_of(others);
    }
    if (request_.require_majority && own().dropped != 0) throw dropped_by({});
    return electorate;
  }

  [[nodiscard]] static PeerLostError dropped_by(const Ranks& others) {
    return PeerLostError(
        concat("shrink: ", others.empty() ? "other ranks" : spell_ranks(others),
               " carried on without this rank, and only one group may, which needs a majority"),
        others);
  }

  /// This rank may have learnt of a fault elsewhere. A rank that is waiting for it must learn too.
  void fail_if_others_have() {
    if (session_.failed()) return;
    const Ranks lost = those(session_.lost_ranks(), [&](int rank) {
      return session_.board().has_failed(rank) || session_.presence(rank) != Presence::left;
    });
    if (!lost.empty()) {
      session_.fail(session_.loss_error(lost, {}));
    } else if (cuts_ > 0) {
      session_.fail(session_.cuts().error(self_, {}));
    }
  }

  /// Those who would carry on. This rank is not among them if it is on the losing side of a cut.
  void choose_members() {
    fail_if_others_have();
    electorate_ = find_electorate();
    const RankBits excluded = request_.exclude.empty() ? late_ranks() : bits_of(request_.exclude);
    candidates_ = those(list_of(electorate_ & ~ended_ & ~excluded, size_), [&](int rank) {
      return votes_[rank].dropped == 0 || !request_.require_majority;
    });
    Ranks rest = candidates_;
    for (;;) {
      members_ = session_.cuts().largest_connected(rest);
      if (request_.require_majority || is_member(self_) || rest.empty()) return;
      rest = those(rest, [&](int rank) { return !is_member(rank); });
    }
  }

  [[nodiscard]] bool is_member(int rank) const {
    return std::ranges::binary_search(members_, rank);
  }

  /// Whether `rank`, which is no member, is known not to be part of another group.
  [[nodiscard]] bool stands_aside(int rank, std::uint64_t members) const {
    const Vote& vote = votes_[rank];
    if (session_.is_replica()) return vote.dropped != 0 || vote.consents_to == members;
    return vote.stage != Stage::voting || vote.members[self_] || own().exclusive == 0;
  }

  /// The ranks that outnumber `side`, or nothing. They are counted in the whole communicator, and
  /// in each that this rank has set up, since a member may have returned with that one.
  [[nodiscard]] Ranks outnumbering(const Ranks& side,
                                   const std::function<bool(int)>& counts) const {
    const RankBits ours = bits_of(side);
    std::vector<RankBits> electorates{electorate_};
    for (const Ranks& held : held_) electorates.push_back(bits_of(held));
    for (const RankBits& electorate : electorates) {
      const Ranks with = list_of(electorate & ours, size_);
      const Ranks against = those(list_of(electorate & ~ours & ~ended_, size_), counts);
      if (against.size() > with.size() || (against.size() == with.size() && against < with))
        return against;
    }
    return {};
  }

  [[nodiscard]] Ranks opposition() const {
    if (!request_.require_majority) return {};
    const std::uint64_t members = checksum_of(members_);
    return outnumbering(members_, [&](int rank) { return !stands_aside(rank, members); });
  }

  [[nodiscard]] PeerLostError no_majority(const Ranks& against) const {
    return PeerLostError(
        concat("shrink: this rank's side has no majority of the ranks that are not known to have ",
               "ended: ", spell_ranks(against), " may be carrying on without it. If not, turn ",
               "require_majority off, or set ALLFOLD_SHRINK_MAJORITY=0"),
        against);
  }

  /// Ranks that are merely excluded may yet agree, or turn out to have ended. Those cut off cannot.
  void refuse_if_cut_off() const {
    if (cuts_ == 0 || !request_.require_majority) return;
    const auto is_reached = [&](int rank) { return !session_.cuts().separate(self_, rank); };
    const auto is_candidate = [&](int rank) {
      return std::ranges::binary_search(candidates_, rank) || !is_reached(rank);
    };
    for (const Ranks& side : {those(candidates_, is_reached), members_}) {
      if (const Ranks against = outnumbering(side, is_candidate); !against.empty()) {
        throw no_majority(
            std::ranges::binary_search(against, self_)
                ? those(list_of(electorate_ & ~ended_, size_), std::not_fn(is_reached))
                : against);
      }
    }
  }

  /// Also catches up with a member that has made more attempts.
  void propose(bool afresh) {
    const RankBits members = bits_of(members_);
    const bool exclusive = session_.any_failed() || cuts_ > 0;
    const bool changes = afresh || members != own().members || exclusive != (own().exclusive != 0);
    std::uint32_t attempt = own().attempt + (changes ? 1 : 0);
    for (const int rank : members_) {
      if (votes_[rank].stage == Stage::voting) attempt = std::max(attempt, votes_[rank].attempt);
    }
    if (attempt == own().attempt) return;
    publish([&](Vote& vote) {
      vote.stage = Stage::voting;
      vote.attempt = attempt;
      vote.exclusion = exclusion_;
      vote.exclusive = exclusive ? 1 : 0;
      vote.members = members;
      vote.proposal = checksum_of(members_, mix_into(attempt, vote.exclusive));
    });
  }

  void compare_lists() {
    for (const int rank : members_) {
      const Vote& vote = votes_[rank];
      if (vote.stage == Stage::idle || vote.attempt != own().attempt ||
          vote.exclusion == exclusion_)
        continue;
      publish([](Vote& mine) { mine.stage = Stage::lists_differ; });
      const Ranks pair{std::min(self_, rank), std::max(self_, rank)};
      throw MismatchError(
          concat("shrink: ", spell_ranks(pair), " passed different lists of ranks to exclude"),
          pair);
    }
  }

  [[nodiscard]] bool agrees(int rank) const {
    return votes_[rank].stage == Stage::voting && votes_[rank].proposal == own().proposal;
  }

  [[nodiscard]] bool is_committed() const {
    return own().ready != 0 && std::ranges::any_of(held_.back(), [&](int rank) {
             return std::ranges::count(votes_[rank].committed, own().ready) > 0;
           });
  }

  /// False if a member has returned with the communicator that this rank holds.
  bool agree_on_members() {
    bool afresh = true;
    Clock::time_point last_consent = Clock::time_point::max();
    const auto missing = [&] {
      const Ranks silent =
          those(members_, [&](int rank) { return rank != self_ && !agrees(rank); });
      return silent.empty() && is_member(self_) ? opposition() : silent;
    };
    wait_until(
        [&](bool with_losses) {
          if (is_committed()) return true;
          if (with_losses) {
            choose_members();
            refuse_if_cut_off();
          }
          propose(std::exchange(afresh, false));
          compare_lists();
          if (!is_member(self_) || !std::ranges::all_of(members_, [&](int r) { return agrees(r); }))
            return false;
          const Ranks against = opposition();
          if (against.empty()) return true;
          last_consent = std::min(last_consent, deadline_after(links_.time_to_consent));
          if (Clock::now() >= last_consent) throw no_majority(against);
          return false;
        },
        missing);
    return !is_committed();
  }

  [[nodiscard]] Ranks unready() const {
    return those(members_, [&](int rank) { return votes_[rank].ready != own().proposal; });
  }

  [[nodiscard]] bool is_doomed(std::size_t cuts_before) const {
    const Ranks ranks = unready();
    const auto has_quit = [&](int rank) {
      return (ended_[rank] || !agrees(rank)) &&
             std::ranges::count(votes_[rank].committed, own().proposal) == 0;
    };
    return std::ranges::any_of(ranks, has_quit) || (!ranks.empty() && cuts_ != cuts_before);
  }

  /// On one host, two groups that exclude each other both say that they are ready before they look
  /// at the other. So one of them sees the other, and waits until that has won or given up.
  bool is_unopposed() {
    electorate_ = find_electorate();
    if (session_.is_replica() || own().exclusive == 0 || !request_.require_majority) return true;
    if (const Ranks against = opposition(); !against.empty()) throw no_majority(against);
    for (int rank = 0; rank < size_; ++rank) {
      if (!is_member(rank) && !ended_[rank] && votes_[rank].ready != 0 && !stands_aside(rank, 0))
        return false;
    }
    return true;
  }

  /// True if it has worked on every member.
  bool set_up_members() {
    const std::size_t cuts_before = cuts_;
    if (own().ready != 0) publish([](Vote& vote) { vote.ready = 0; });
    Place place = links_.place_among(members_, concat("shrink ", own().proposal));
    const Clock::time_point first_probe = Clock::now() + 25 * inspection_period;
    place.watch = [&] {
      request_.watch();
      refresh(true);
      if (is_doomed(cuts_before)) throw PeerLostError("a rank was lost during shrink");
      if (Clock::now() >= first_probe) probe({members_.front()});
    };
    try {
      request_.set_up(place);
    } catch (const PeerLostError&) {
      if (Clock::now() >= deadline_) throw;
      set_up_failed_ = true;
      probe({});
      return false;
    }
    if (held_.empty() || held_.back() != members_) held_.push_back(members_);
    held_is_exclusive_ = own().exclusive != 0;
    publish([](Vote& vote) { vote.ready = vote.proposal; });
    bool worked = false;
    wait_until(
        [&](bool /*with_losses*/) {
          worked = is_committed() || (unready().empty() && is_unopposed());
          return worked || is_doomed(cuts_before);
        },
        [&] { return unready(); });
    return worked;
  }

  Session& session_;
  const ShrinkRequest& request_;
  const ShrinkLinks& links_;
  const int self_;
  const int size_;
  const std::uint64_t exclusion_;
  const Clock::time_point deadline_;

  std::vector<Vote> votes_;
  RankBits ended_;
  std::size_t cuts_ = 0;
  RankBits electorate_;
  Ranks candidates_;
  Ranks members_;
  /// The members of each communicator that it has set up; it holds the last.
  std::vector<Ranks> held_;
  bool held_is_exclusive_ = false;
  bool set_up_failed_ = false;
};

}  // namespace

void shrink(Session& session, const ShrinkRequest& request, const ShrinkLinks& links) {
  Shrink(session, request, links).run();
}

void consider_consent(Session& session, const Vote& vote) {
  const Board& board = session.board();
  // After a cut this rank may be on the side that wins in the end.
  if (vote.stage != Stage::voting || vote.members[session.rank()] || session.cuts().count() > 0)
    return;
  const Ranks members = list_of(vote.members, session.size());
  const std::uint64_t checksum = checksum_of(members);
  const auto would_consent = [&](const Vote& own) {
    if (vote.exclusive == 0) return own.consents_to != checksum;
    return own.stage != Stage::voting && own.superseded == 0 && own.dropped == 0;
  };
  const auto agrees = [&](int rank) {
    return board.slot(rank).vote.load().proposal == vote.proposal;
  };
  if (!would_consent(board.slot(session.rank()).vote.load()) ||
      !std::ranges::all_of(members, agrees))
    return;
  session.vote([&](Vote& own) {
    if (!would_consent(own)) return;
    own.consents_to = checksum;
    if (vote.exclusive != 0) own.dropped = 1;
  });
}

}  // namespace allfold::control
