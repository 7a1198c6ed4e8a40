#include "keyed/key_table.hpp"

#include <algorithm>
#include <utility>

namespace allfold::keyed {
namespace {

constexpr std::size_t most_open_keys = 1 << 20;
/// A use without ranks keeps its fault to itself for this long. Participants that come before any
/// has been told cannot be retries, so if they fill it, the key can be used again.
constexpr std::chrono::milliseconds time_to_gather{300};

std::uint64_t bit_of(int rank) { return rank < 0 ? 0 : std::uint64_t{1} << (rank % 64U); }

std::size_t count_of(const LocalConfig& config) { return std::clamp(config.size, 1, most_ranks); }

bool has_rank(const KeyUse& use, int rank) {
  return (use.rank_bits & bit_of(rank)) != 0 &&
         std::ranges::any_of(use.submissions,
                             [&](const SubmissionPtr& at) { return at->rank == rank; });
}

bool awaits_signal(const KeyUse& use) { return use.local.wait_for_ready && !use.signalled; }

void add_submission(KeyUse& use, SubmissionPtr submission) {
  use.rank_bits |= bit_of(submission->rank);
  use.submissions.push_back(std::move(submission));
}

bool same_communicator(const LocalConfig& a, const LocalConfig& b) {
  if (!a.communicator_key || !b.communicator_key) return a.communicator_key == b.communicator_key;
  return *a.communicator_key == *b.communicator_key;
}

/// Merges the participant's request, or says why it does not fit.
std::optional<Fault> admit(KeyUse& use, const KeyedSubmission& submission) {
  if (submission.refusal) return *submission.refusal;
  if (use.submissions.empty()) return std::nullopt;
  if (has_rank(use, submission.rank)) return duplicate_rank(submission.rank);
  if (auto conflict = merge(use.request, submission.request)) return conflict;

  const auto differ = [&](const char* subject, auto describe) {
    return difference(subject, use.request.origin, describe(use.local), submission.rank,
                      describe(submission.local));
  };
  if (use.local.size != submission.local.size) {
    return differ("local participant count",
                  [](const LocalConfig& of) { return concat("expects ", of.size); });
  }
  if (!same_communicator(use.local, submission.local)) {
    // The bytes admit their holder, so they stay out of messages.
    return differ("communicator key", [&](const LocalConfig& of) {
      if (!of.communicator_key) return "has none";
      return &of == &use.local ? "has one" : "has its own";
    });
  }
  if (use.local.wait_for_ready != submission.local.wait_for_ready) {
    return differ("wait_for_ready",
                  [](const LocalConfig& of) { return of.wait_for_ready ? "waits" : "does not"; });
  }
  if (std::ssize(use.submissions) < use.local.size) return std::nullopt;
  return Fault{ErrorKind::mismatch,
               concat("more participants came than the local participant count, ", use.local.size)};
}

/// Whether the use holds `fault` back for `time_to_gather`, since more participants are to come.
bool waits_to_fail(const KeyUse& use, const KeyedSubmission& submission, const Fault& fault) {
  if (fault.kind == ErrorKind::resource || use.spans_nodes()) return false;
  const std::size_t expected = std::min(count_of(use.local), count_of(submission.local));
  return (use.fault || submission.is_anonymous) && use.submissions.size() + 1 < expected;
}

/// The root goes to the one that sends, or that has the output. The others take the free ranks by
/// device, then as they came.
std::optional<Fault> assign_ranks(KeyUse& use) {
  std::vector<KeyedSubmission*> waiting;
  for (const SubmissionPtr& submission : use.submissions) {
    if (submission->rank == unranked) waiting.push_back(submission.get());
  }
  std::ranges::stable_sort(waiting, {},
                           [](const KeyedSubmission* at) { return at->device.index(); });
  std::vector<int> free = absent_ranks(use.request.size, use.ranks());
  const auto rooted = std::ranges::find_if(waiting, [](const KeyedSubmission* at) {
    return at->request.sender != nobody ||
           (at->request.kind == KeyedKind::reduce && at->output.count > 0);
  });
  if (rooted != waiting.end() && std::erase(free, use.request.root) > 0)
    free.insert(free.begin() + (rooted - waiting.begin()), use.request.root);

  for (std::size_t i = 0; i < waiting.size(); ++i) waiting[i]->rank = free[i];
  if (use.request.sender == unranked) {
    const int sender = (*rooted)->rank;
    if (use.request.root != nobody && use.request.root != sender) {
      return Fault{ErrorKind::mismatch,
                   concat("the source rank is ", use.request.root, ", but that rank receives"),
                   {use.request.root}};
    }
    use.request.sender = use.request.root = sender;
  }
  for (KeyedSubmission* submission : waiting) {
    if (auto fault = submission->check_buffers()) return fault;
  }
  return std::nullopt;
}

/// The checks that need all of this node's participants.
std::optional<Fault> finalize(KeyUse& use) {
  if (!use.spans_nodes()) {
    if (auto fault = check_source(use.request)) return fault;
    const auto is_unranked = [](const SubmissionPtr& at) { return at->rank == unranked; };
    if (std::ranges::any_of(use.submissions, is_unranked)) {
      if (auto fault = assign_ranks(use)) return fault;
    }
  }
  std::ranges::sort(use.submissions, {}, [](const SubmissionPtr& at) { return at->rank; });
  return std::nullopt;
}

}  // namespace

bool KeyTable::FailedUse::has_rank(int rank) const {
  return rank >= 0 && std::ranges::binary_search(participants.ranks, rank);
}

bool KeyTable::FailedUse::lacks(const KeyedSubmission& submission) const {
  return is_final || (participants.ranks.size() < std::max(fewest, count_of(submission.local)) &&
                      (has_duplicate || !has_rank(submission.rank)));
}

bool KeyTable::FailedUse::is_cleared(std::size_t count) const {
  return !is_final && participants.ranks.size() >= count && !awaits_signal;
}

void KeyTable::FailedUse::make_final() {
  if (std::exchange(is_final, true)) return;
  fault.text += "; without distinct ranks a late participant looks like a retry, so use a new key";
}

void KeyTable::FailedUse::add(const KeyedSubmission& submission) {
  fewest = std::min(fewest, count_of(submission.local));
  most = std::max(most, count_of(submission.local));
  std::vector<int>& ranks = participants.ranks;
  const auto index = std::ranges::upper_bound(ranks, submission.rank) - ranks.begin();
  participants.devices.insert(participants.devices.begin() + index, submission.device);
  ranks.insert(ranks.begin() + index, submission.rank);
}

void KeyTable::add(SubmissionPtr submission, Clock::time_point now) {
  if (submission->is_signal) return signal(submission->key);
  if (!failed_uses_.empty() && add_to_failed_use(submission)) return;
  auto entry = open_.find(submission->key);
  const bool opens = entry == open_.end();
  if (opens) entry = open(*submission, now);
  KeyUse& use = *entry->second;
  std::optional<Fault> fault = use.fault ? use.fault : admit(use, *submission);
  if (!fault) fault = check_limits(*submission, opens);
  if (fault && waits_to_fail(use, *submission, *fault)) {
    if (!use.fault) use.deadline = std::min(use.deadline, now + time_to_gather);
    use.fault = std::move(fault);
    return add_submission(use, std::move(submission));
  }
  if (fault) return fail_open(entry, std::move(*fault), std::move(submission), true);
  add_submission(use, std::move(submission));
  close_if_ready(entry);
}

std::optional<Fault> KeyTable::check_limits(const KeyedSubmission& submission, bool opens) const {
  if (context_.failures.is_retired(submission.key)) return key_is_retired();
  if (!opens) return std::nullopt;
  if (submission.local.wait_for_ready && signal_budget_.is_retired(submission.key)) {
    return Fault{ErrorKind::resource,
                 "the key is retired: too many ready signals have waited for their participants, "
                 "and the manager has dropped this one's; use a new key"};
  }
  if (open_.size() <= most_open_keys) return std::nullopt;
  return Fault{ErrorKind::resource,
               concat(most_open_keys, " keys are waiting for participants, which is the limit")};
}

KeyTable::OpenUses::iterator KeyTable::open(const KeyedSubmission& first, Clock::time_point now) {
  auto use = std::make_unique<KeyUse>();
  use->key = first.key;
  use->request = first.request;
  use->local = first.local;
  use->submissions.reserve(std::min<std::size_t>(count_of(first.local), 64));
  use->deadline = now + context_.timeout;
  use->ticket = ++tickets_;
  if (first.local.wait_for_ready) {
    const auto early = signals_.find(first.key);
    use->signalled = early != signals_.end();
    if (use->signalled && --early->second.count == 0) signals_.erase(early);
  }
  const std::string_view key = use->key;
  return open_.emplace(key, std::move(use)).first;
}

void KeyTable::close_if_ready(OpenUses::iterator entry) {
  KeyUse& use = *entry->second;
  if (std::ssize(use.submissions) < use.local.size || awaits_signal(use)) return;
  if (auto fault = finalize(use)) return fail_open(entry, std::move(*fault), nullptr, true);
  listener_.on_ready(std::move(open_.extract(entry).mapped()));
}

void KeyTable::signal(const std::string& key) {
  const auto entry = open_.find(key);
  if (entry != open_.end() && awaits_signal(*entry->second)) {
    entry->second->signalled = true;
    return close_if_ready(entry);
  }
  if (const auto found = failed_uses_.find(key); found != failed_uses_.end()) {
    std::vector<FailedUse>& failed_uses = found->second;
    const auto waiting = std::ranges::find(failed_uses, true, &FailedUse::awaits_signal);
    if (waiting != failed_uses.end()) {
      waiting->awaits_signal = false;
      if (waiting->is_cleared(waiting->most)) failed_uses.erase(waiting);
      if (failed_uses.empty()) failed_uses_.erase(found);
      return;
    }
  }
  if (entry != open_.end()) return;
  EarlySignals& early = signals_[key];
  ++early.count;
  early.charge = signal_budget_.charge(key, 0);
  if (!signal_budget_.retire_oldest()) return;
  std::erase_if(signals_, [&](const auto& each) { return signal_budget_.is_retired(each.first); });
}

void KeyTable::fail_open(OpenUses::iterator entry, Fault fault, SubmissionPtr culprit,
                         bool notify) {
  const UsePtr use = std::move(open_.extract(entry).mapped());
  use->fault = std::move(fault);
  context_.fail(*use, *use->fault);
  if (notify) listener_.on_failed(*use, culprit.get());

  const std::size_t count = count_of(use->local);
  FailedUse failed{.request = use->request,
                   .local = use->local,
                   .fault = std::move(*use->fault),
                   .participants = {use->request.size, {}, {}},
                   .awaits_signal = awaits_signal(*use),
                   .fewest = count,
                   .most = count};
  for (const SubmissionPtr& submission : use->submissions) failed.add(*submission);
  add_to(failed, culprit.get());
  if (failed.is_cleared(failed.most) || context_.failures.is_retired(use->key)) return;
  const auto is_anonymous = [](const SubmissionPtr& at) { return at && at->is_anonymous; };
  if (failed.participants.ranks.size() < failed.fewest &&
      (is_anonymous(culprit) || std::ranges::any_of(use->submissions, is_anonymous)))
    failed.make_final();
  charge(failed, use->key);
  failed_uses_[use->key].push_back(std::move(failed));
}

void KeyTable::charge(FailedUse& failed, const std::string& key) {
  failed.charge = context_.failures.charge(
      key, sizeof(FailedUse) + heap_bytes(failed.fault) +
               failed.participants.ranks.capacity() * (sizeof(int) + sizeof(Device)) +
               (failed.local.communicator_key ? sizeof(UniqueId) : 0));
}

void KeyTable::add_to(FailedUse& failed, KeyedSubmission* submission) {
  const CollectiveRequest& request = failed.request;
  const LocalConfig& local = failed.local;
  if (submission != nullptr) {
    context_.fail(*submission, failed.fault);
    if (failed.is_final) return;
    failed.has_duplicate |= failed.has_rank(submission->rank);
    failed.orderly &=
        !failed.has_duplicate && submission->rank >= 0 && submission->rank < request.size &&
        submission->request.size == request.size && submission->request.on_gpu == request.on_gpu &&
        submission->local.size == local.size && same_communicator(submission->local, local);
    failed.add(*submission);
  }
  // The other nodes can learn of the failure only over a connection, and that needs the layout.
  const bool spans_nodes =
      local.communicator_key && local.size < request.size && request.size <= most_ranks;
  if (spans_nodes && failed.orderly && std::ssize(failed.participants.ranks) == local.size)
    listener_.on_layout_known(*local.communicator_key, failed.participants);
}

bool KeyTable::add_to_failed_use(SubmissionPtr& submission) {
  const auto found = failed_uses_.find(submission->key);
  if (found == failed_uses_.end()) return false;
  std::vector<FailedUse>& failed_uses = found->second;
  const auto waiting = std::ranges::find_if(
      failed_uses, [&](const FailedUse& failed) { return failed.lacks(*submission); });
  const bool is_late_participant = waiting != failed_uses.end();
  if (is_late_participant) {
    if (submission->is_anonymous || waiting->has_rank(submission->rank)) waiting->make_final();
    add_to(*waiting, submission.get());
    if (waiting->is_cleared(waiting->most)) {
      failed_uses.erase(waiting);
    } else {
      charge(*waiting, submission->key);
    }
  } else {
    // Where the counts differed, the key's next use shows which was meant.
    std::erase_if(failed_uses, [&](const FailedUse& failed) {
      return failed.is_cleared(std::max(failed.fewest, count_of(submission->local)));
    });
  }
  if (failed_uses.empty()) failed_uses_.erase(found);
  return is_late_participant;
}

void KeyTable::forget_retired() {
  std::erase_if(failed_uses_,
                [&](const auto& each) { return context_.failures.is_retired(each.first); });
}

Fault KeyTable::time_out(const KeyUse& use) const {
  std::vector<int> present = use.ranks();
  std::ranges::sort(present);
  const bool all_ranked = present.front() != unranked;
  const std::string counted = concat(present.size(), " of ", use.local.size);
  if (std::ssize(present) == use.local.size) {
    return signal_is_late(all_ranked ? present : absent_ranks(use.request.size, {}),
                          context_.seconds());
  }
  if (all_ranked && !use.spans_nodes())
    return ranks_are_late(absent_ranks(use.request.size, present), context_.seconds());
  const std::string text =
      concat("only ", counted, " local participants arrived within ", context_.seconds(), " s");
  if (!all_ranked) return {ErrorKind::timeout, text};
  std::vector<int> absent = absent_ranks(use.request.size, present);
  return {ErrorKind::timeout, concat(text, "; this node has not heard of ", list_ranks(absent)),
          std::move(absent)};
}

void KeyTable::sweep(Clock::time_point now) {
  for (auto next = open_.begin(); next != open_.end();) {
    const auto entry = next++;
    KeyUse& use = *entry->second;
    const bool newly_overdue = !use.overdue && now >= use.deadline;
    use.overdue |= newly_overdue;
    // The coordinator knows who is missing on every node, so the error is left to it.
    if (use.spans_nodes() && (newly_overdue || use.reported != use.submissions.size()))
      listener_.on_stalled(use);
    if (use.overdue && (!use.reported || now >= use.deadline + grace))
      fail_open(entry, use.fault ? *use.fault : time_out(use), nullptr, true);
  }
}

void KeyTable::fail(const std::string& key, std::uint64_t ticket, const Fault& fault) {
  const auto entry = open_.find(key);
  if (entry != open_.end() && entry->second->ticket == ticket)
    fail_open(entry, fault, nullptr, false);
}

void KeyTable::fail_all(const UniqueId* communicator_key, const Fault& fault) {
  for (auto next = open_.begin(); next != open_.end();) {
    const auto entry = next++;
    const KeyUse& use = *entry->second;
    if (communicator_key == nullptr) {
      context_.fail(use, fault);
      open_.erase(entry);
    } else if (use.spans_nodes() && *use.local.communicator_key == *communicator_key) {
      fail_open(entry, fault, nullptr, false);
    }
  }
}

}  // namespace allfold::keyed
