#include "keyed/node_agent.hpp"

#include <algorithm>
#include <utility>

namespace allfold::keyed {
namespace {

/// The bootstrap gets at least this long, even if the key that starts it is nearly overdue.
constexpr std::chrono::milliseconds least_bootstrap_time{200};
constexpr std::chrono::milliseconds time_to_close{500};
/// An agent is charged more than its size, since it also costs the dispatcher time in every round.
constexpr std::size_t agent_bytes = 4096;

}  // namespace

NodeAgent::NodeAgent(ManagerContext& context, KeyTable& table, const UniqueId& communicator_key)
    : context_(context), table_(table), communicator_key_(communicator_key) {
  if (!context.failures.is_retired(budget_key())) return;
  ended_ = Fault{ErrorKind::resource, "its communicator key failed long ago; use a new one"};
}

std::string_view NodeAgent::budget_key() const {
  return {reinterpret_cast<const char*>(communicator_key_.bytes.data()), sizeof(UniqueId)};
}

void NodeAgent::keep_until_connected(KeyUse& use) {
  if (link_) return;
  // It may be the only use that keeps this agent.
  const std::size_t shared = backlog_.size() <= 1 ? agent_bytes : 0;
  use.charge =
      context_.failures.charge(use.key, sizeof(KeyUse) + heap_bytes(*use.fault) +
                                            use.submissions.capacity() * sizeof(void*) + shared);
}

void NodeAgent::forget_retired() {
  if (coordinator_) coordinator_->forget_retired();
  std::erase_if(backlog_, [&](const UsePtr& use) {
    return use->charge && context_.failures.is_retired(use->key);
  });
}

bool NodeAgent::is_disposable() const {
  if (worker_ || offered_ || !backlog_.empty()) return false;
  return !ended_ || context_.failures.is_retired(budget_key());
}

void NodeAgent::release() {
  if (worker_ && !worker_->has_ended()) return;
  worker_.reset();
  coordinator_.reset();
  checkers_ = decltype(checkers_){};
  ranks_ = decltype(ranks_){};
  progress_reports_ = decltype(progress_reports_){};
  offered_.reset();
  if (!charge_) charge_ = context_.failures.charge(budget_key(), agent_bytes + heap_bytes(*ended_));
}

void NodeAgent::submit(UsePtr use) {
  if (ended_) return context_.fail(*use, *ended_);
  if (use->fault) keep_until_connected(*use);
  backlog_.push_back(std::move(use));
}

void NodeAgent::offer(NodeLayout layout) {
  if (!worker_ && !ended_) offered_ = std::move(layout);
}

void NodeAgent::report_progress(KeyUse& use) {
  if (link_ && !ended_)
    progress_reports_.push_back(make_report(use, NodeReport::Readiness::filling));
}

void NodeAgent::fail(KeyUse& use, Fault fault) {
  context_.fail(use, fault);
  use.submissions.clear();
  use.fault = std::move(fault);
  keep_until_connected(use);
}

void NodeAgent::advance(Clock::time_point now) {
  if (!link_ && !ended_) bootstrap(now);
  try {
    if (link_) exchange_messages(now);
    if (closing() && (link_->has_ended() || now >= closing_deadline_)) link_.reset();
  } catch (const Error&) {
    const Fault fault = in_ranks(current_fault());
    link_.reset();
    end(fault, fault, now);
  }
  if (ended_ && !link_) release();
}

void NodeAgent::bootstrap(Clock::time_point now) {
  if (worker_) {
    if (std::optional<NodeConnection> connection = worker_->take_connection()) {
      ranks_ = std::move(connection->ranks);
      checkers_ = std::move(connection->checkers);
      link_.emplace(std::move(connection->nodes), context_.wake_event);
      if (link_->node() != 0) return;
      coordinator_.emplace(ranks_, context_.failures, [this](int node, const Response& response) {
        if (node == 0) return apply(response);
        link_->enqueue(node, response);
      });
      return;
    }
    const std::optional<Fault> fault = worker_->failure();
    if (!fault) return;
    worker_.reset();
    fail_bootstrap(*fault, now);
  }
  const auto initiator =
      std::ranges::find_if(backlog_, [](const UsePtr& use) { return !use->fault; });
  const bool has_initiator = initiator != backlog_.end();
  if (!has_initiator && !offered_) return;
  initiator_ = has_initiator ? (*initiator)->ticket : 0;
  NodeLayout layout = has_initiator ? (*initiator)->layout() : std::move(*offered_);
  offered_.reset();
  const Clock::duration left = has_initiator ? (*initiator)->deadline - now : context_.timeout;
  try {
    worker_ = std::make_unique<BatchWorker>(context_, std::move(layout), communicator_key_,
                                            std::max<Seconds>(left, least_bootstrap_time));
  } catch (const ResourceError&) {
    fail_bootstrap(current_fault(), now);
  }
}

void NodeAgent::fail_bootstrap(const Fault& fault, Clock::time_point now) {
  // A conflict may be the initiator's alone, and later keys have time left. Those try again.
  const bool late = fault.kind == ErrorKind::timeout;
  const Fault reported =
      late && !fault.ranks.empty() ? ranks_are_late(fault.ranks, context_.seconds()) : fault;
  for (const UsePtr& use : backlog_) {
    const bool spared =
        late ? use->deadline > now + least_bootstrap_time : fault.kind == ErrorKind::mismatch;
    if (!use->fault && (use->ticket == initiator_ || !spared)) fail(*use, reported);
  }
}

Fault NodeAgent::layout_mismatch(const KeyUse& use) const {
  const NodeLayout& layout = worker_->layout();
  const auto unlike = [&](const std::string& here, const std::string& there) {
    return Fault{ErrorKind::mismatch, concat(here, ", but its communicator key has ", there),
                 use.ranks()};
  };
  if (use.request.size != layout.size)
    return unlike(concat("its participant count is ", use.request.size), concat(layout.size));
  for (const int rank : use.ranks()) {
    if (!std::ranges::binary_search(layout.ranks, rank))
      return duplicate_rank(rank, ": the communicator key has it on another node");
  }
  if (use.submissions.size() != layout.ranks.size()) {
    return unlike(concat("its local participant count is ", use.submissions.size()),
                  concat(layout.ranks.size()));
  }
  std::size_t i = 0;
  while (use.submissions[i]->device == layout.devices[i]) ++i;
  return unlike(concat("rank ", layout.ranks[i], " is on ", name(use.submissions[i]->device)),
                concat("it on ", name(layout.devices[i])));
}

std::optional<Fault> NodeAgent::validate(const KeyUse& use) {
  // The coordinator may not have heard of an earlier use, and would match this one with that.
  if (context_.failures.is_retired(use.key)) return key_is_retired();
  if (!use.has_layout(worker_->layout())) return layout_mismatch(use);
  for (std::size_t i = 0; i < use.submissions.size(); ++i) {
    if (auto fault = use.submissions[i]->check_against(*checkers_[i])) return fault;
  }
  return std::nullopt;
}

NodeReport NodeAgent::make_report(KeyUse& use, NodeReport::Readiness state) const {
  NodeReport report{use.ticket, use.key, state, !use.reported,
                    use.overdue ? context_.seconds() : 0};
  use.reported = use.submissions.size();
  switch (state) {
    case NodeReport::Readiness::filling: report.present = use.ranks(); break;
    case NodeReport::Readiness::ready: report.request = use.request; break;
    case NodeReport::Readiness::failed: report.fault = *use.fault; break;
  }
  return report;
}

void NodeAgent::send(const NodeReport& report) {
  if (coordinator_) return coordinator_->on_report(0, report);
  link_->enqueue(0, report);
}

void NodeAgent::exchange_messages(Clock::time_point now) {
  link_->receive([&](int node, std::span<const std::byte> bytes, bool is_last) {
    ByteReader message(bytes);
    if (is_last) {
      const Fault reason = read_fault(message);
      end(reason, reason, now);
    }
    while (!ended_ && !message.unread().empty()) {
      if (coordinator_) {
        coordinator_->on_report(node, read_report(message));
      } else {
        apply(read_response(message));
      }
    }
  });
  if (ended_) return;
  if (const std::optional<Fault> fault = worker_->failure()) return end(*fault, *fault, now);

  for (UsePtr& use : backlog_) {
    look_ahead(backlog_, &use - backlog_.data());
    if (!use->fault) {
      if (auto fault = validate(*use)) fail(*use, std::move(*fault));
    }
    const NodeReport report = make_report(
        *use, use->fault ? NodeReport::Readiness::failed : NodeReport::Readiness::ready);
    UsePtr reported = std::move(use);
    if (!reported->fault) awaiting_.emplace(report.ticket, std::move(reported));
    send(report);
  }
  backlog_.clear();
  for (const NodeReport& report : std::exchange(progress_reports_, {})) send(report);
  // Nodes cannot join batches by themselves, so the next one grows here while the workers are busy.
  if (coordinator_ && (std::exchange(launch_is_due_, false) || !worker_->is_behind()))
    coordinator_->launch();
  link_->flush();
}

void NodeAgent::apply(const Response& response) {
  if (response.action == Response::Action::launch)
    return worker_->run(std::exchange(next_batch_, {}));
  auto entry = awaiting_.extract(response.ticket);
  if (response.action == Response::Action::fail) {
    if (!entry) return table_.fail(response.key, response.ticket, response.fault);
    return context_.fail(*entry.mapped(), response.fault);
  }
  if (!entry) refuse_message("it runs a collective that is not ready");
  entry.mapped()->request.root = response.root;
  next_batch_.push_back(std::move(entry.mapped()));
}

void NodeAgent::sweep(Clock::time_point now) {
  for (const UsePtr& use : backlog_) {
    if (use->fault || now < use->deadline + grace) continue;
    fail(*use, ranks_are_late(absent_ranks(use->request.size, use->ranks()), context_.seconds()));
  }
  launch_is_due_ = true;
  const auto is_forgotten = [&](const UsePtr& use) { return now >= use->deadline + grace; };
  bool is_silent = std::ranges::any_of(next_batch_, is_forgotten);
  for (const auto& [ticket, use] : awaiting_) {
    is_silent |= is_forgotten(use);
    if (now >= use->deadline && !std::exchange(use->overdue, true))
      progress_reports_.push_back(make_report(*use, NodeReport::Readiness::ready));
  }
  if (!is_silent) return;
  const Fault silence{ErrorKind::timeout,
                      concat("the manager of ", list_ranks(ranks_[0]), " did not answer within ",
                             context_.seconds(), " s"),
                      ranks_[0]};
  link_.reset();
  end(silence, silence, now);
}

void NodeAgent::abort(const Fault& fault, Clock::time_point now) noexcept {
  Fault gone = out_of_memory();
  if (worker_) {
    worker_->abort(fault);
    try {
      const std::vector<int>& ranks = worker_->layout().ranks;
      gone = {ErrorKind::aborted,
              concat("the manager of ", list_ranks(ranks), " was aborted or destroyed"), ranks};
    } catch (const std::bad_alloc&) {
      // That is what the others hear.
    }
  }
  // The table is empty by now, so this takes no memory that it cannot do without.
  end(fault, gone, now);
}

void NodeAgent::end(const Fault& own, const Fault& for_others, Clock::time_point now) {
  if (ended_) return;
  ended_ = copy_of(own);
  closing_deadline_ = now + time_to_close;
  try {
    if (link_) link_->send_last_message(for_others);
  } catch (const std::exception&) {
    // The next receive finds the same.
  }
  for (const auto& [ticket, use] : std::exchange(awaiting_, {})) context_.fail(*use, own);
  for (UseBatch* batch : {&next_batch_, &backlog_}) {
    for (const UsePtr& use : std::exchange(*batch, {})) {
      if (use) context_.fail(*use, own);
    }
  }
  if (worker_) worker_->retire();
  table_.fail_all(&communicator_key_, own);
}

Fault NodeAgent::in_ranks(const Fault& of_nodes) const {
  std::vector<int> ranks;
  for (const int node : of_nodes.ranks) {
    if (node >= 0 && node < std::ssize(ranks_))
      ranks.insert(ranks.end(), ranks_[node].begin(), ranks_[node].end());
  }
  if (ranks.empty()) return of_nodes;
  std::ranges::sort(ranks);
  const std::string manager = concat("the manager of ", list_ranks(ranks));
  if (of_nodes.kind == ErrorKind::peer_lost)
    return {of_nodes.kind, concat("the process of ", list_ranks(ranks), " died or exited"), ranks};
  if (of_nodes.kind == ErrorKind::aborted) return {of_nodes.kind, manager + " gave up", ranks};
  return {of_nodes.kind, concat(manager, " failed: ", of_nodes.text), ranks};
}

}  // namespace allfold::keyed
