#include "keyed/table.hpp"

#include <algorithm>
#include <utility>

namespace allfold::keyed {
namespace {

constexpr std::size_t most_open_keys = 1 << 20;
/// A use without ranks keeps its fault to itself for this long. Participants that come before any
/// has been told cannot be retries, so if they fill it, the key can be used again.
constexpr std::chrono::milliseconds time_to_gather{300};

std::uint64_t bit_of(int rank) { return rank < 0 ? 0 : std::uint64_t{1} << (rank % 64U); }

std::size_t count_of(const LocalTerms& terms) { return std::clamp(terms.size, 1, most_ranks); }

bool has_rank(const Use& use, int rank) {
  return (use.rank_bits & bit_of(rank)) != 0 &&
         std::ranges::any_of(use.arrivals, [&](const ArrivalPtr& at) { return at->rank == rank; });
}

bool awaits_signal(const Use& use) { return use.local.wait_for_ready && !use.signalled; }

void seat(Use& use, ArrivalPtr arrival) {
  use.rank_bits |= bit_of(arrival->rank);
  use.arrivals.push_back(std::move(arrival));
}

void sort_by_rank(Use& use) {
  std::ranges::sort(use.arrivals, {}, [](const ArrivalPtr& arrival) { return arrival->rank; });
}

bool same_communicator(const LocalTerms& a, const LocalTerms& b) {
  if (!a.communicator_key || !b.communicator_key) return a.communicator_key == b.communicator_key;
  return *a.communicator_key == *b.communicator_key;
}

/// Merges the participant's claim, or says why it does not fit.
std::optional<Fault> admit(Use& use, const Arrival& arrival) {
  if (arrival.refusal) return *arrival.refusal;
  if (use.arrivals.empty()) return std::nullopt;
  if (has_rank(use, arrival.rank)) return duplicate_rank(arrival.rank);
  if (auto conflict = merge(use.claim, arrival.claim)) return conflict;

  const auto differ = [&](const char* subject, auto describe) {
    return difference(subject, use.claim.speaker, describe(use.local), arrival.rank,
                      describe(arrival.local));
  };
  if (use.local.size != arrival.local.size) {
    return differ("local participant count",
                  [](const LocalTerms& of) { return words("expects ", of.size); });
  }
  if (!same_communicator(use.local, arrival.local)) {
    // The bytes admit their holder, so they stay out of messages.
    return differ("communicator key", [&](const LocalTerms& of) {
      if (!of.communicator_key) return "has none";
      return &of == &use.local ? "has one" : "has its own";
    });
  }
  if (use.local.wait_for_ready != arrival.local.wait_for_ready) {
    return differ("wait_for_ready",
                  [](const LocalTerms& of) { return of.wait_for_ready ? "waits" : "does not"; });
  }
  if (std::ssize(use.arrivals) < use.local.size) return std::nullopt;
  return Fault{ErrorKind::mismatch,
               words("more participants came than the local participant count, ", use.local.size)};
}

/// The root goes to the one that sends, or that has the output. The others take the free ranks by
/// device, then as they came.
std::optional<Fault> assign_ranks(Use& use) {
  std::vector<Arrival*> waiting;
  for (const ArrivalPtr& arrival : use.arrivals) {
    if (arrival->rank == unranked) waiting.push_back(arrival.get());
  }
  std::ranges::stable_sort(waiting, {}, [](const Arrival* at) { return at->device.index(); });
  std::vector<int> free = absent_ranks(use.claim.size, use.ranks());
  const auto rooted = std::ranges::find_if(waiting, [](const Arrival* at) {
    return at->claim.sender != nobody || (at->claim.kind == Kind::reduce && at->output.count > 0);
  });
  if (rooted != waiting.end() && std::erase(free, use.claim.root) > 0)
    free.insert(free.begin() + (rooted - waiting.begin()), use.claim.root);

  for (std::size_t i = 0; i < waiting.size(); ++i) waiting[i]->rank = free[i];
  if (use.claim.sender == unranked) {
    const int sender = (*rooted)->rank;
    if (use.claim.root != nobody && use.claim.root != sender) {
      return Fault{ErrorKind::mismatch,
                   words("the source rank is ", use.claim.root, ", but that rank receives"),
                   {use.claim.root}};
    }
    use.claim.sender = use.claim.root = sender;
  }
  for (Arrival* arrival : waiting) {
    if (auto fault = arrival->check_buffers()) return fault;
  }
  return std::nullopt;
}

/// The checks that need all of this node's participants.
std::optional<Fault> settle(Use& use) {
  if (!use.spans_nodes()) {
    if (auto fault = check_source(use.claim)) return fault;
    const auto is_unranked = [](const ArrivalPtr& arrival) { return arrival->rank == unranked; };
    if (std::ranges::any_of(use.arrivals, is_unranked)) {
      if (auto fault = assign_ranks(use)) return fault;
    }
  }
  sort_by_rank(use);
  return std::nullopt;
}

}  // namespace

bool Table::Wreck::has_rank(int rank) const {
  return rank >= 0 && std::ranges::find(seats, rank, &Seat::rank) != seats.end();
}

bool Table::Wreck::lacks(const Arrival& arrival) const {
  return is_final || (seats.size() < std::max(fewest, count_of(arrival.local)) &&
                      (has_duplicate || !has_rank(arrival.rank)));
}

bool Table::Wreck::is_cleared(std::size_t count) const {
  return !is_final && seats.size() >= count && !awaits_signal;
}

void Table::Wreck::make_final() {
  if (std::exchange(is_final, true)) return;
  fault.text += "; without distinct ranks a late participant looks like a retry, so use a new key";
}

void Table::add(ArrivalPtr arrival, Clock::time_point now) {
  if (arrival->is_signal) return signal(arrival->key);
  if (!wrecks_.empty() && give_to_wreck(arrival)) return;
  auto entry = open_.find(arrival->key);
  const bool opens = entry == open_.end();
  if (opens) entry = open(*arrival, now);
  Use& use = *entry->second;
  std::optional<Fault> fault = use.fault ? use.fault : admit(use, *arrival);
  if (!fault) fault = check_limits(*arrival, opens);
  if (fault && fault->kind != ErrorKind::resource && !use.spans_nodes() &&
      (use.fault || arrival->is_anonymous) &&
      use.arrivals.size() + 1 < std::min(count_of(use.local), count_of(arrival->local))) {
    if (!use.fault) use.deadline = std::min(use.deadline, now + time_to_gather);
    use.fault = std::move(fault);
    return seat(use, std::move(arrival));
  }
  if (fault) return wreck(entry, std::move(*fault), std::move(arrival), true);
  seat(use, std::move(arrival));
  close_if_ready(entry);
}

std::optional<Fault> Table::check_limits(const Arrival& arrival, bool opens) const {
  if (office_.failures.is_retired(arrival.key)) return key_is_retired();
  if (!opens) return std::nullopt;
  if (arrival.local.wait_for_ready && signal_budget_.is_retired(arrival.key)) {
    return Fault{ErrorKind::resource,
                 "the key is retired: too many ready signals have waited for their participants, "
                 "and the manager has dropped this one's; use a new key"};
  }
  if (open_.size() <= most_open_keys) return std::nullopt;
  return Fault{ErrorKind::resource,
               words(most_open_keys, " keys are waiting for participants, which is the limit")};
}

Table::Open::iterator Table::open(const Arrival& first, Clock::time_point now) {
  auto use = std::make_unique<Use>();
  use->key = first.key;
  use->claim = first.claim;
  use->local = first.local;
  use->arrivals.reserve(std::min<std::size_t>(count_of(first.local), 64));
  use->deadline = now + office_.timeout;
  use->ticket = ++tickets_;
  if (first.local.wait_for_ready) {
    const auto early = signals_.find(first.key);
    use->signalled = early != signals_.end();
    if (use->signalled && --early->second.count == 0) signals_.erase(early);
  }
  const std::string_view key = use->key;
  return open_.emplace(key, std::move(use)).first;
}

void Table::close_if_ready(Open::iterator entry) {
  Use& use = *entry->second;
  if (std::ssize(use.arrivals) < use.local.size) return;
  if (awaits_signal(use)) return;
  if (auto fault = settle(use)) return wreck(entry, std::move(*fault), nullptr, true);
  listener_.on_ready(std::move(open_.extract(entry).mapped()));
}

void Table::signal(const std::string& key) {
  const auto entry = open_.find(key);
  if (entry != open_.end() && awaits_signal(*entry->second)) {
    entry->second->signalled = true;
    return close_if_ready(entry);
  }
  if (const auto found = wrecks_.find(key); found != wrecks_.end()) {
    std::vector<Wreck>& wrecks = found->second;
    const auto owed = std::ranges::find(wrecks, true, &Wreck::awaits_signal);
    if (owed != wrecks.end()) {
      owed->awaits_signal = false;
      if (owed->is_cleared(owed->most)) wrecks.erase(owed);
      if (wrecks.empty()) wrecks_.erase(found);
      return;
    }
  }
  if (entry != open_.end()) return;
  Signals& early = signals_[key];
  ++early.count;
  early.charge = signal_budget_.charge(key, 0);
  if (!signal_budget_.retire_oldest()) return;
  std::erase_if(signals_, [&](const auto& each) { return signal_budget_.is_retired(each.first); });
}

void Table::wreck(Open::iterator entry, Fault fault, ArrivalPtr culprit, bool tell) {
  const UsePtr use = std::move(open_.extract(entry).mapped());
  use->fault = std::move(fault);
  office_.fail(*use, *use->fault);
  if (tell) listener_.on_failed(*use, culprit.get());

  const std::size_t count = count_of(use->local);
  Wreck remains{use->claim, use->local, std::move(*use->fault), {}, awaits_signal(*use),
                count,      count};
  for (const ArrivalPtr& arrival : use->arrivals) {
    remains.seats.push_back({arrival->rank, arrival->device});
    remains.fewest = std::min(remains.fewest, count_of(arrival->local));
    remains.most = std::max(remains.most, count_of(arrival->local));
  }
  add_to(remains, culprit.get());
  if (remains.is_cleared(remains.most) || office_.failures.is_retired(use->key)) return;
  const auto is_anonymous = [](const ArrivalPtr& at) { return at && at->is_anonymous; };
  if (remains.seats.size() < remains.fewest &&
      (is_anonymous(culprit) || std::ranges::any_of(use->arrivals, is_anonymous)))
    remains.make_final();
  charge(remains, use->key);
  wrecks_[use->key].push_back(std::move(remains));
}

void Table::charge(Wreck& wreck, const std::string& key) {
  wreck.charge = office_.failures.charge(
      key, sizeof(Wreck) + heap_bytes(wreck.fault) + wreck.seats.capacity() * sizeof(Wreck::Seat) +
               (wreck.local.communicator_key ? sizeof(UniqueId) : 0));
}

void Table::add_to(Wreck& wreck, Arrival* arrival) {
  const Claim& claim = wreck.claim;
  const LocalTerms& local = wreck.local;
  if (arrival != nullptr) {
    office_.fail(*arrival, wreck.fault);
    if (wreck.is_final) return;
    wreck.has_duplicate |= wreck.has_rank(arrival->rank);
    wreck.orderly &= !wreck.has_duplicate && arrival->rank >= 0 && arrival->rank < claim.size &&
                     arrival->claim.size == claim.size && arrival->claim.on_gpu == claim.on_gpu &&
                     arrival->local.size == local.size && same_communicator(arrival->local, local);
    wreck.fewest = std::min(wreck.fewest, count_of(arrival->local));
    wreck.most = std::max(wreck.most, count_of(arrival->local));
    wreck.seats.push_back({arrival->rank, arrival->device});
  }
  if (!wreck.orderly || !local.communicator_key || local.size >= claim.size ||
      claim.size > most_ranks || std::ssize(wreck.seats) != local.size)
    return;
  std::ranges::sort(wreck.seats, {}, &Wreck::Seat::rank);
  Seats seats{claim.size, {}, {}};
  for (const auto& [rank, device] : wreck.seats) {
    seats.ranks.push_back(rank);
    seats.devices.push_back(device);
  }
  listener_.on_seated(*local.communicator_key, std::move(seats));
}

bool Table::give_to_wreck(ArrivalPtr& arrival) {
  const auto found = wrecks_.find(arrival->key);
  if (found == wrecks_.end()) return false;
  std::vector<Wreck>& wrecks = found->second;
  const auto owed =
      std::ranges::find_if(wrecks, [&](const Wreck& wreck) { return wreck.lacks(*arrival); });
  const bool is_owed = owed != wrecks.end();
  if (is_owed) {
    if (arrival->is_anonymous || owed->has_rank(arrival->rank)) owed->make_final();
    add_to(*owed, arrival.get());
    if (owed->is_cleared(owed->most)) {
      wrecks.erase(owed);
    } else {
      charge(*owed, arrival->key);
    }
  } else {
    // Where the counts differed, the key's next use shows which was meant.
    std::erase_if(wrecks, [&](const Wreck& wreck) {
      return wreck.is_cleared(std::max(wreck.fewest, count_of(arrival->local)));
    });
  }
  if (wrecks.empty()) wrecks_.erase(found);
  return is_owed;
}

void Table::forget_retired() {
  std::erase_if(wrecks_, [&](const auto& each) { return office_.failures.is_retired(each.first); });
}

Fault Table::time_out(const Use& use) const {
  std::vector<int> present = use.ranks();
  std::ranges::sort(present);
  const bool all_ranked = present.front() != unranked;
  const std::string tally = words(present.size(), " of ", use.local.size);
  if (std::ssize(present) == use.local.size) {
    return signal_is_late(all_ranked ? present : absent_ranks(use.claim.size, {}),
                          office_.seconds());
  }
  if (all_ranked && !use.spans_nodes())
    return ranks_are_late(absent_ranks(use.claim.size, present), office_.seconds());
  const std::string text = words("only ", tally, " local participants arrived within ",
                                 format_seconds(office_.seconds()));
  if (!all_ranked) return {ErrorKind::timeout, text};
  std::vector<int> absent = absent_ranks(use.claim.size, present);
  return {ErrorKind::timeout, words(text, "; this node has not heard of ", list_ranks(absent)),
          std::move(absent)};
}

void Table::sweep(Clock::time_point now) {
  for (auto next = open_.begin(); next != open_.end();) {
    const auto entry = next++;
    Use& use = *entry->second;
    const bool newly_overdue = !use.overdue && now >= use.deadline;
    use.overdue |= newly_overdue;
    // The arbiter knows who is missing on every node, so the verdict is left to it.
    if (use.spans_nodes() && (newly_overdue || use.reported != use.arrivals.size()))
      listener_.on_stalled(use);
    if (use.overdue && (!use.reported || now >= use.deadline + grace))
      wreck(entry, use.fault ? *use.fault : time_out(use), nullptr, true);
  }
}

void Table::fail(const std::string& key, std::uint64_t ticket, const Fault& fault) {
  const auto entry = open_.find(key);
  if (entry != open_.end() && entry->second->ticket == ticket) wreck(entry, fault, nullptr, false);
}

void Table::fail_all(const UniqueId* communicator_key, const Fault& fault) {
  for (auto next = open_.begin(); next != open_.end();) {
    const auto entry = next++;
    const Use& use = *entry->second;
    if (communicator_key == nullptr) {
      office_.fail(use, fault);
      open_.erase(entry);
    } else if (use.spans_nodes() && *use.local.communicator_key == *communicator_key) {
      wreck(entry, fault, nullptr, false);
    }
  }
}

}  // namespace allfold::keyed
