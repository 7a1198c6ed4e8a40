#include "keyed/delegate.hpp"

#include <algorithm>
#include <utility>

namespace allfold::keyed {
namespace {

/// A key with less time than this left gets it all the same, for the nodes to meet in.
constexpr std::chrono::milliseconds least_patience{200};
constexpr std::chrono::milliseconds time_to_part{500};
/// More than one takes, since each also costs the dispatcher time in every round.
constexpr std::size_t delegate_bytes = 4096;

}  // namespace

Delegate::Delegate(Office& office, Table& table, const UniqueId& communicator_key)
    : office_(office), table_(table), communicator_key_(communicator_key) {
  if (!office.failures.is_retired(budget_key())) return;
  ended_ = Fault{ErrorKind::resource, "its communicator key failed long ago; use a new one"};
}

std::string_view Delegate::budget_key() const {
  return {reinterpret_cast<const char*>(communicator_key_.bytes.data()), sizeof(UniqueId)};
}

void Delegate::keep_until_nodes_meet(Use& use) {
  if (link_) return;
  // It may be the only use that keeps this delegate.
  const std::size_t shared = backlog_.size() <= 1 ? delegate_bytes : 0;
  use.charge =
      office_.failures.charge(use.key, sizeof(Use) + heap_bytes(*use.fault) +
                                           use.arrivals.capacity() * sizeof(void*) + shared);
}

void Delegate::forget_retired() {
  if (arbiter_) arbiter_->forget_retired();
  std::erase_if(backlog_, [&](const UsePtr& use) {
    return use->charge && office_.failures.is_retired(use->key);
  });
}

bool Delegate::is_spent() const {
  if (team_ || offered_ || !backlog_.empty()) return false;
  return !ended_ || office_.failures.is_retired(budget_key());
}

void Delegate::release() {
  if (team_ && !team_->has_ended()) return;
  team_.reset();
  arbiter_.reset();
  checkers_ = decltype(checkers_){};
  ranks_ = decltype(ranks_){};
  reminders_ = decltype(reminders_){};
  offered_.reset();
  if (!charge_)
    charge_ = office_.failures.charge(budget_key(), delegate_bytes + heap_bytes(*ended_));
}

void Delegate::propose(UsePtr use) {
  if (ended_) return office_.fail(*use, *ended_);
  if (use->fault) keep_until_nodes_meet(*use);
  backlog_.push_back(std::move(use));
}

void Delegate::offer(Seats seats) {
  if (!team_ && !ended_) offered_ = std::move(seats);
}

void Delegate::report_progress(Use& use) {
  if (link_ && !ended_) reminders_.push_back(make_report(use, Report::State::filling));
}

void Delegate::fail(Use& use, Fault fault) {
  office_.fail(use, fault);
  use.arrivals.clear();
  use.fault = std::move(fault);
  keep_until_nodes_meet(use);
}

void Delegate::advance(Clock::time_point now) {
  if (!link_ && !ended_) assemble(now);
  try {
    if (link_) confer(now);
    if (parting() && (link_->has_ended() || now >= parting_deadline_)) link_.reset();
  } catch (const Error&) {
    const Fault fault = in_ranks(current_fault());
    link_.reset();
    end(fault, fault, now);
  }
  if (ended_ && !link_) release();
}

void Delegate::assemble(Clock::time_point now) {
  if (team_) {
    if (std::optional<Assembly> assembly = team_->take_assembly()) {
      ranks_ = std::move(assembly->ranks);
      checkers_ = std::move(assembly->checkers);
      link_.emplace(std::move(assembly->nodes), office_.bell);
      if (link_->node() != 0) return;
      arbiter_.emplace(ranks_, office_.failures, [this](int node, const Verdict& verdict) {
        if (node == 0) return obey(verdict);
        link_->post(node, verdict);
      });
      return;
    }
    const std::optional<Fault> fault = team_->failure();
    if (!fault) return;
    team_.reset();
    fail_assembly(*fault, now);
  }
  const auto founder =
      std::ranges::find_if(backlog_, [](const UsePtr& use) { return !use->fault; });
  const bool has_founder = founder != backlog_.end();
  if (!has_founder && !offered_) return;
  founder_ = has_founder ? (*founder)->ticket : 0;
  Seats seats = has_founder ? (*founder)->seats() : std::move(*offered_);
  offered_.reset();
  const Clock::duration left = has_founder ? (*founder)->deadline - now : office_.timeout;
  try {
    team_ = std::make_unique<Team>(office_, std::move(seats), communicator_key_,
                                   std::max<Seconds>(left, least_patience));
  } catch (const ResourceError&) {
    fail_assembly(current_fault(), now);
  }
}

void Delegate::fail_assembly(const Fault& fault, Clock::time_point now) {
  // A conflict may be the founder's alone, and later keys have time left. Those try again.
  const bool late = fault.kind == ErrorKind::timeout;
  const Fault told =
      late && !fault.ranks.empty() ? ranks_are_late(fault.ranks, office_.seconds()) : fault;
  for (const UsePtr& use : backlog_) {
    const bool spared =
        late ? use->deadline > now + least_patience : fault.kind == ErrorKind::mismatch;
    if (!use->fault && (use->ticket == founder_ || !spared)) fail(*use, told);
  }
}

Fault Delegate::misplacement(const Use& use) const {
  const Seats& seats = team_->seats();
  const auto unlike = [&](const std::string& here, const std::string& there) {
    return Fault{ErrorKind::mismatch, words(here, ", but its communicator key has ", there),
                 use.ranks()};
  };
  if (use.claim.size != seats.size)
    return unlike(words("its participant count is ", use.claim.size), words(seats.size));
  for (const int rank : use.ranks()) {
    if (!std::ranges::binary_search(seats.ranks, rank))
      return duplicate_rank(rank, ": the communicator key has it on another node");
  }
  if (use.arrivals.size() != seats.ranks.size()) {
    return unlike(words("its local participant count is ", use.arrivals.size()),
                  words(seats.ranks.size()));
  }
  std::size_t i = 0;
  while (use.arrivals[i]->device == seats.devices[i]) ++i;
  return unlike(words("rank ", seats.ranks[i], " is on ", name(use.arrivals[i]->device)),
                words("it on ", name(seats.devices[i])));
}

std::optional<Fault> Delegate::vet(const Use& use) {
  // The arbiter may not have heard of an earlier use, and would match this one with that.
  if (office_.failures.is_retired(use.key)) return key_is_retired();
  if (!use.sits_in(team_->seats())) return misplacement(use);
  for (std::size_t i = 0; i < use.arrivals.size(); ++i) {
    if (auto fault = use.arrivals[i]->check_against(*checkers_[i])) return fault;
  }
  return std::nullopt;
}

Report Delegate::make_report(Use& use, Report::State state) const {
  Report report{use.ticket, use.key, state, !use.reported, use.overdue ? office_.seconds() : 0};
  use.reported = use.arrivals.size();
  switch (state) {
    case Report::State::filling: report.present = use.ranks(); break;
    case Report::State::ready: report.claim = use.claim; break;
    case Report::State::failed: report.fault = *use.fault; break;
  }
  return report;
}

void Delegate::send(const Report& report) {
  if (arbiter_) return arbiter_->hear(0, report);
  link_->post(0, report);
}

void Delegate::confer(Clock::time_point now) {
  link_->receive([&](int node, std::span<const std::byte> message, bool farewell) {
    if (farewell) {
      const Fault reason = read_fault(message);
      end(reason, reason, now);
    }
    while (!ended_ && !message.empty()) {
      if (arbiter_) {
        arbiter_->hear(node, read_report(message));
      } else {
        obey(read_verdict(message));
      }
    }
  });
  if (ended_) return;
  if (const std::optional<Fault> fault = team_->failure()) return end(*fault, *fault, now);

  for (UsePtr& use : backlog_) {
    look_ahead(backlog_, &use - backlog_.data());
    if (!use->fault) {
      if (auto fault = vet(*use)) fail(*use, std::move(*fault));
    }
    const Report report =
        make_report(*use, use->fault ? Report::State::failed : Report::State::ready);
    UsePtr reported = std::move(use);
    if (!reported->fault) awaiting_.emplace(report.ticket, std::move(reported));
    send(report);
  }
  backlog_.clear();
  for (const Report& report : std::exchange(reminders_, {})) send(report);
  // Nodes cannot join batches by themselves, so the next one grows here while the teams are busy.
  if (arbiter_ && (std::exchange(launch_is_due_, false) || !team_->is_behind())) arbiter_->launch();
  link_->flush();
}

void Delegate::obey(const Verdict& verdict) {
  if (verdict.action == Verdict::Action::launch) return team_->run(std::exchange(next_batch_, {}));
  auto entry = awaiting_.extract(verdict.ticket);
  if (verdict.action == Verdict::Action::fail) {
    if (!entry) return table_.fail(verdict.key, verdict.ticket, verdict.fault);
    return office_.fail(*entry.mapped(), verdict.fault);
  }
  if (!entry) refuse_message("it runs a collective that is not ready");
  entry.mapped()->claim.root = verdict.root;
  next_batch_.push_back(std::move(entry.mapped()));
}

void Delegate::sweep(Clock::time_point now) {
  for (const UsePtr& use : backlog_) {
    if (use->fault || now < use->deadline + grace) continue;
    fail(*use, ranks_are_late(absent_ranks(use->claim.size, use->ranks()), office_.seconds()));
  }
  launch_is_due_ = true;
  const auto is_forgotten = [&](const UsePtr& use) { return now >= use->deadline + grace; };
  bool is_silent = std::ranges::any_of(next_batch_, is_forgotten);
  for (const auto& [ticket, use] : awaiting_) {
    is_silent |= is_forgotten(use);
    if (now >= use->deadline && !std::exchange(use->overdue, true))
      reminders_.push_back(make_report(*use, Report::State::ready));
  }
  if (!is_silent) return;
  const Fault silence{ErrorKind::timeout,
                      words("the manager of ", list_ranks(ranks_[0]), " did not answer within ",
                            format_seconds(office_.seconds())),
                      ranks_[0]};
  link_.reset();
  end(silence, silence, now);
}

void Delegate::abort(const Fault& fault, Clock::time_point now) noexcept {
  Fault gone = out_of_memory();
  if (team_) {
    team_->abort(fault);
    try {
      const std::vector<int>& ranks = team_->seats().ranks;
      gone = {ErrorKind::aborted,
              words("the manager of ", list_ranks(ranks), " was aborted or destroyed"), ranks};
    } catch (const std::bad_alloc&) {
      // That is what the others hear.
    }
  }
  // The table is empty by now, so this takes no memory that it cannot do without.
  end(fault, gone, now);
}

void Delegate::end(const Fault& own, const Fault& for_others, Clock::time_point now) {
  if (ended_) return;
  ended_ = copy_of(own);
  parting_deadline_ = now + time_to_part;
  try {
    if (link_) link_->say_farewell(for_others);
  } catch (const std::exception&) {
    // The next receive finds the same.
  }
  for (const auto& [ticket, use] : std::exchange(awaiting_, {})) office_.fail(*use, own);
  for (Batch* batch : {&next_batch_, &backlog_}) {
    for (const UsePtr& use : std::exchange(*batch, {})) {
      if (use) office_.fail(*use, own);
    }
  }
  if (team_) team_->retire();
  table_.fail_all(&communicator_key_, own);
}

Fault Delegate::in_ranks(const Fault& of_nodes) const {
  std::vector<int> ranks;
  for (const int node : of_nodes.ranks) {
    if (node >= 0 && node < std::ssize(ranks_))
      ranks.insert(ranks.end(), ranks_[node].begin(), ranks_[node].end());
  }
  if (ranks.empty()) return of_nodes;
  std::ranges::sort(ranks);
  const std::string manager = words("the manager of ", list_ranks(ranks));
  if (of_nodes.kind == ErrorKind::peer_lost)
    return {of_nodes.kind, words("the process of ", list_ranks(ranks), " died or exited"), ranks};
  if (of_nodes.kind == ErrorKind::aborted) return {of_nodes.kind, manager + " gave up", ranks};
  return {of_nodes.kind, words(manager, " failed: ", of_nodes.text), ranks};
}

}  // namespace allfold::keyed
