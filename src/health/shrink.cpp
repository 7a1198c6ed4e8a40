#include "health/shrink.hpp"

#include <algorithm>
#include <set>

#include "bootstrap/late_warning.hpp"
#include "health/gossip.hpp"
#include "health/quorum.hpp"
#include "util/back_off.hpp"
#include "util/math.hpp"
#include "util/process.hpp"
#include "util/text.hpp"

namespace allfold::health {
namespace {

using Stage = Vote::Stage;

/// Across hosts, how long a minority waits for the ranks that it excludes to agree, or to turn out
/// ended. A rank's gossip thread answers at once, unless its process is stopped or cut off.
constexpr Seconds time_to_consent{3};

class MembershipAgreement {
 public:
  MembershipAgreement(Monitor& monitor, const ShrinkRequest& request, Gossip* gossip)
      : monitor_(monitor),
        request_(request),
        gossip_(gossip),
        self_(monitor.rank()),
        exclusion_(checksum_of(request.exclude)),
        deadline_(deadline_after(request.timeout)),
        warning_("shrink", self_, request.timeout),
        quorum_(monitor, request.exclude, request.require_majority) {}
  MembershipAgreement(const MembershipAgreement&) = delete;
  MembershipAgreement& operator=(const MembershipAgreement&) = delete;
  ~MembershipAgreement() { monitor_.board().slot(self_).polling.store({}); }

  void run() {
    try {
      while (!has_succeeded_) {
        agree_on_members();
        // A member may have returned meanwhile with the communicator that this rank holds.
        has_succeeded_ = is_committed();
        if (!has_succeeded_) set_up_members();
      }
    } catch (const NoMajority&) {
      withdraw(Stage::refused);
      throw;
    } catch (const ResourceError& error) {
      withdraw(error.ranks() == Ranks{self_} ? Stage::out_of_resources : Stage::idle);
      throw;
    } catch (...) {
      withdraw(Stage::idle);
      throw;
    }
    publish([&](Vote& vote) {
      vote.stage = Stage::idle;
      std::shift_right(vote.committed.begin(), vote.committed.end(), 1);
      vote.committed[0] = std::exchange(vote.ready, 0);
      if (!held_is_exclusive_) return;
      vote.superseded = 1;
      vote.successors = quorum_.held();
    });
  }

 private:
  [[nodiscard]] const VoteSummary& own() const { return quorum_.vote(self_); }

  [[nodiscard]] const Ranks& members() const { return quorum_.members(); }

  void publish(const std::function<void(Vote&)>& change) {
    monitor_.vote(change);
    if (gossip_ != nullptr) gossip_->announce_vote();
    quorum_.read_votes();
  }

  void withdraw(Stage stage) {
    publish([&](Vote& vote) {
      if (vote.stage == Stage::voting || stage != Stage::idle) vote.stage = stage;
      vote.ready = 0;
    });
  }

  /// For `allfold status`. Ranks that have come may be missing too, until all agree.
  void show_wait(Ranks missing, Clock::time_point since) const {
    std::erase_if(missing, [&](int rank) { return quorum_.vote(rank).stage == Stage::voting; });
    monitor_.board().slot(self_).polling.store(
        {missing.empty() ? -1 : missing.front(), to_nanoseconds(since), 1});
  }

  /// `done` is told whether the losses have been read again.
  void wait_until(const std::function<bool(bool)>& done, const std::function<Ranks()>& missing) {
    bool is_due = true;
    // A new link carries all that its ends know, so probes wait until votes have stopped coming.
    Clock::time_point first_probe = Clock::now() + 5 * period_;
    std::size_t fewest_missing = monitor_.size();
    bootstrap::poll_ranks_until(
        period_,
        [&] {
          is_due ? quorum_.read_losses() : quorum_.read_votes();
          return done(std::exchange(is_due, false));
        },
        [&](Clock::time_point start) {
          is_due = true;
          show_wait(missing(), start);
          check_interrupt();
          request_.watch();
          if (const std::size_t count = missing().size(); count < fewest_missing) {
            fewest_missing = count;
            first_probe = Clock::now() + 5 * period_;
          }
          if (Clock::now() >= first_probe) probe(missing());
          if (warning_.is_due()) warning_.print(missing());
          // The timeout waits for a host that may be about to turn out silent.
          if (Clock::now() < deadline_ || (gossip_ != nullptr && gossip_->is_stalled())) return;
          // One that came, and has given up already, is not to blame.
          const Ranks late = those(missing(), [&](int rank) {
            return quorum_.vote(rank).stage == Stage::voting ||
                   quorum_.vote(rank).proposal != own().proposal;
          });
          throw TimeoutError(
              concat("shrink: ", late.empty() ? "the ranks that gave it up" : format_ranks(late),
                     " did not arrive within ", request_.timeout.count(),
                     " s; exclude a rank that will not call it"),
              late);
        });
  }

  /// Connects to `ranks`, which shows whether they are there, have ended or are cut off.
  /// After a cut, the first rank of each host also tries the first of every other.
  void probe(Ranks ranks) const {
    if (gossip_ == nullptr) return;
    constexpr std::size_t most_at_once = 8;
    ranks.resize(std::min(ranks.size(), most_at_once));
    if (quorum_.cuts() > 0 || set_up_failed_) {
      std::set<int> hosts;
      const Ranks firsts = those(quorum_.candidates(), [&](int rank) {
        return hosts.insert(monitor_.cuts().host_of(rank)).second;
      });
      if (std::ranges::binary_search(firsts, self_))
        ranks.insert(ranks.end(), firsts.begin(), firsts.end());
    }
    gossip_->probe(ranks);
  }

  /// This rank may have learnt of a fault elsewhere. A rank that is waiting for it must learn too.
  void fail_if_others_have() {
    if (monitor_.failed()) return;
    const Ranks lost = those(monitor_.lost_ranks(), [&](int rank) {
      return monitor_.board().has_failed(rank) || monitor_.presence(rank) != Presence::left;
    });
    if (!lost.empty()) {
      monitor_.fail(monitor_.loss_error(lost, {}));
    } else if (quorum_.cuts() > 0) {
      monitor_.fail(monitor_.cuts().error(self_, {}));
    }
  }

  /// Also catches up with a member that has made more attempts.
  void propose(bool afresh) {
    const RankBits bits = bits_of(members());
    const bool exclusive = monitor_.any_failed() || quorum_.cuts() > 0;
    const bool changes = afresh || bits != monitor_.board().slot(self_).vote.load().members ||
                         exclusive != (own().exclusive != 0);
    std::uint32_t attempt = own().attempt + (changes ? 1 : 0);
    for (const int rank : members()) {
      if (quorum_.vote(rank).stage == Stage::voting)
        attempt = std::max(attempt, quorum_.vote(rank).attempt);
    }
    if (attempt == own().attempt) return;
    publish([&](Vote& vote) {
      vote.stage = Stage::voting;
      vote.attempt = attempt;
      vote.exclusion = exclusion_;
      vote.exclusive = exclusive ? 1 : 0;
      vote.members = bits;
      vote.proposal = checksum_of(members(), mix_into(attempt, vote.exclusive));
    });
  }

  void compare_lists() {
    for (const int rank : members()) {
      const VoteSummary& vote = quorum_.vote(rank);
      // After a failure, one that would drop this rank is a rival, until it has been refused.
      const bool is_rival =
          vote.stage == Stage::voting && vote.exclusive != 0 && !vote.includes_reader;
      if (vote.stage == Stage::idle || is_rival || vote.attempt != own().attempt ||
          vote.exclusion == exclusion_)
        continue;
      publish([](Vote& mine) { mine.stage = Stage::lists_differ; });
      const Ranks pair{std::min(self_, rank), std::max(self_, rank)};
      throw MismatchError(
          concat("shrink: ", format_ranks(pair), " passed different lists of ranks to exclude"),
          pair);
    }
  }

  /// It may not even have reached the others' bootstrap server to tell them.
  void throw_if_a_member_ran_short() const {
    for (const int rank : members()) {
      const VoteSummary& vote = quorum_.vote(rank);
      if (vote.stage == Stage::out_of_resources && vote.proposal == last_set_up_) {
        throw ResourceError(concat("shrink: rank ", rank, " ran short of descriptors or memory"),
                            {rank});
      }
    }
  }

  /// `error` has the ranks of the new communicator, which the caller will never see.
  [[noreturn]] void throw_with_old_ranks(const Error& error) const {
    Ranks ranks;
    for (const int rank : error.ranks()) {
      if (rank < std::ssize(members())) ranks.push_back(members()[rank]);
    }
    if (ranks.empty()) ranks = {self_};
    Error(error.kind(),
          concat("shrink: set-up failed on ", format_ranks(ranks),
                 error.ranks().empty() ? ": " : "; by the survivors' new numbers: ", error.what()),
          ranks)
        .raise();
  }

  [[nodiscard]] bool agrees(int rank) const {
    return quorum_.vote(rank).stage == Stage::voting &&
           quorum_.vote(rank).proposal == own().proposal;
  }

  [[nodiscard]] bool is_committed() const {
    return own().ready != 0 &&
           std::ranges::any_of(list_of(quorum_.held(), monitor_.size()), [&](int rank) {
             return std::ranges::count(quorum_.vote(rank).committed, own().ready) > 0;
           });
  }

  /// Waits until all members propose the same, or `is_committed`.
  void agree_on_members() {
    bool afresh = true;
    Clock::time_point last_consent = Clock::time_point::max();
    const auto missing = [&] {
      const Ranks silent =
          those(members(), [&](int rank) { return rank != self_ && !agrees(rank); });
      return silent.empty() && quorum_.is_member(self_) ? quorum_.opposition() : silent;
    };
    wait_until(
        [&](bool with_losses) {
          if (is_committed()) return true;
          if (with_losses) {
            fail_if_others_have();
            quorum_.choose_members();
          }
          throw_if_a_member_ran_short();
          propose(std::exchange(afresh, false));
          compare_lists();
          if (!quorum_.is_member(self_) ||
              !std::ranges::all_of(members(), [&](int r) { return agrees(r); }))
            return false;
          const Ranks against = quorum_.opposition();
          if (against.empty()) return true;
          last_consent = std::min(last_consent,
                                  deadline_after(gossip_ == nullptr ? Seconds{} : time_to_consent));
          if (Clock::now() >= last_consent) throw NoMajority(against);
          return false;
        },
        missing);
  }

  [[nodiscard]] Ranks unready() const {
    return those(members(), [&](int rank) { return quorum_.vote(rank).ready != own().proposal; });
  }

  [[nodiscard]] bool is_doomed(std::size_t cuts_before) const {
    const Ranks ranks = unready();
    const auto has_quit = [&](int rank) {
      return (quorum_.has_ended(rank) || !agrees(rank)) &&
             std::ranges::count(quorum_.vote(rank).committed, own().proposal) == 0;
    };
    return std::ranges::any_of(ranks, has_quit) ||
           (!ranks.empty() && quorum_.cuts() != cuts_before);
  }

  /// Sets `has_succeeded_` if it has worked on every member.
  void set_up_members() {
    const std::size_t cuts_before = quorum_.cuts();
    if (own().ready != 0) publish([](Vote& vote) { vote.ready = 0; });
    const bootstrap::Rendezvous rendezvous = rendezvous_among(
        monitor_, gossip_, request_.parent_id, members(), concat("shrink ", own().proposal));
    last_set_up_ = own().proposal;
    const Clock::time_point first_probe = Clock::now() + 25 * period_;
    const auto watch = [&] {
      request_.watch();
      quorum_.read_losses();
      if (is_doomed(cuts_before)) throw PeerLostError("a rank was lost during shrink");
      if (Clock::now() >= first_probe) probe({members().front()});
    };
    try {
      request_.set_up(members(), rendezvous, watch);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::peer_lost || Clock::now() >= deadline_)
        throw_with_old_ranks(error);
      set_up_failed_ = true;
      return probe({});
    }
    quorum_.hold_members();
    held_is_exclusive_ = own().exclusive != 0;
    publish([](Vote& vote) { vote.ready = vote.proposal; });
    wait_until(
        [&](bool /*with_losses*/) {
          has_succeeded_ = is_committed() || (unready().empty() && quorum_.is_unopposed());
          return has_succeeded_ || is_doomed(cuts_before);
        },
        [&] { return unready(); });
  }

  Monitor& monitor_;
  const ShrinkRequest& request_;
  Gossip* const gossip_;
  const int self_;
  const std::chrono::milliseconds period_ = bootstrap::inspection_period_for(monitor_.size());
  const std::uint64_t exclusion_;
  const Clock::time_point deadline_;
  bootstrap::LateWarning warning_;

  Quorum quorum_;
  /// Whether the communicator that it has set up last follows a failure.
  bool held_is_exclusive_ = false;
  std::uint64_t last_set_up_ = 0;
  bool set_up_failed_ = false;
  bool has_succeeded_ = false;
};

}  // namespace

void shrink(Monitor& monitor, const ShrinkRequest& request, Gossip* gossip) {
  MembershipAgreement(monitor, request, gossip).run();
}

void consider_consent(Monitor& monitor, const Vote& vote) {
  const Board& board = monitor.board();
  // After a cut this rank may be on the side that wins in the end.
  if (vote.stage != Stage::voting || vote.members[monitor.rank()] || monitor.cuts().count() > 0)
    return;
  const Ranks members = list_of(vote.members, monitor.size());
  const std::uint64_t checksum = checksum_of(members);
  const auto would_consent = [&](const Vote& own) {
    if (vote.exclusive == 0) return own.consents_to != checksum;
    return own.stage != Stage::voting && own.superseded == 0 && own.dropped == 0;
  };
  const auto agrees = [&](int rank) {
    return board.slot(rank).vote.load().proposal == vote.proposal;
  };
  if (!would_consent(board.slot(monitor.rank()).vote.load()) ||
      !std::ranges::all_of(members, agrees))
    return;
  monitor.vote([&](Vote& own) {
    if (!would_consent(own)) return;
    own.consents_to = checksum;
    if (vote.exclusive != 0) own.dropped = 1;
  });
}

}  // namespace allfold::health
