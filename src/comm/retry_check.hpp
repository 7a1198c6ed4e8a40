// A call may finish on some ranks and fail on others. If each then repeats its own failed call on
// the communicator that `shrink` makes, the data of different steps meet, with equal signatures.
// So the survivors compare how far they got, and such a first call is refused.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "allfold/communicator.hpp"
#include "base/call.hpp"
#include "base/position.hpp"
#include "control/board.hpp"

namespace allfold::comm {

class RetryCheck {
 public:
  /// What a rank brings from the communicator that it shrinks.
  struct Past {
    int rank = 0;
    bool has_failed = false;
    std::uint64_t last_finished_call = 0;
    Position position;
    std::vector<control::PostedCall> latest_calls;
    /// That communicator's own check, if it is still in force there.
    const RetryCheck* earlier = nullptr;
  };

  /// Collective, over the new communicator's `rendezvous`.
  template <class Rendezvous>
  RetryCheck(const Past& past, Rendezvous& rendezvous) {
    const std::vector<Standing> standings = rendezvous.all_gather(standing_of(past));
    if (!compare_collectives(past, standings)) return;
    std::vector<Sends> heard(standings.size());
    for (std::size_t from = 0, more = 1; more != 0; from += Page{}.sends.size()) {
      more = read_pages(past, rendezvous.all_gather(page_of(past, from)), heard);
    }
    compare_messages(past, heard);
  }

  [[nodiscard]] const std::vector<Survivor>& survivors() const { return survivors_; }
  /// Whether `check` may yet refuse a call.
  [[nodiscard]] bool is_armed() const {
    return cleared_by_ == 0 && (!suspects_.empty() || !lost_messages_.empty());
  }
  /// Whether the ranks may still be at different steps, if this one has finished that call.
  [[nodiscard]] bool outlasts(std::uint64_t last_finished_call) const {
    return cleared_by_ == 0 || last_finished_call < cleared_by_;
  }

  /// The error for a retry. Any other collective that carries data is taken to bring the ranks back
  /// into step, and ends the check.
  std::optional<Error> check(const Call& call, std::uint64_t number);

 private:
  struct Standing {
    std::uint64_t collectives;
    std::uint64_t last_finished_call;
    Signature failed_collective;
    std::int32_t rank;
    std::uint16_t has_failed;
    std::uint16_t was_out_of_step;
  };

  /// Some of a rank's counts of finished sends, modulo 2^16, by the receiver's old rank.
  struct Page {
    std::array<std::array<std::uint16_t, 2>, 31> sends;
    std::uint32_t more;
  };

  struct Sends {
    std::uint16_t to_this_rank = 0;
    std::uint16_t to_dropped_ranks = 0;
  };

  struct Refusal {
    std::string reason;
    std::vector<int> ranks;
  };

  static Standing standing_of(const Past& past);
  static Page page_of(const Past& past, std::size_t from);
  /// False if no survivor has failed, and nothing is retried.
  bool compare_collectives(const Past& past, const std::vector<Standing>& standings);
  /// Returns how many ranks have more.
  std::size_t read_pages(const Past& past, const std::vector<Page>& pages,
                         std::vector<Sends>& heard) const;
  void compare_messages(const Past& past, const std::vector<Sends>& heard);
  [[nodiscard]] std::optional<int> new_rank_of(int old_rank) const;

  std::vector<Survivor> survivors_;
  std::vector<Signature> suspects_;
  Refusal out_of_step_;
  /// By the sender's new rank.
  std::map<int, Refusal> lost_messages_;
  std::uint64_t cleared_by_ = 0;
};

}  // namespace allfold::comm
