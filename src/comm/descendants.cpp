#include "comm/descendants.hpp"

#include <algorithm>

#include "comm/state.hpp"

namespace allfold::comm {

void Descendants::Trace::add(const health::Monitor& monitor) {
  if (const std::optional<Error> failure = monitor.failure())
    was_interrupted |=
        failure->kind() == ErrorKind::peer_lost || failure->kind() == ErrorKind::timeout;
  for (const health::PostedCall& call : monitor.board().slot(monitor.rank()).history.calls()) {
    if (std::ranges::count(signatures, call.signature) == 0) signatures.push_back(call.signature);
  }
}

void Descendants::add(std::weak_ptr<const CommunicatorState> state) {
  const std::lock_guard lock(mutex_);
  std::erase_if(members_, [](const auto& each) { return each.expired(); });
  members_.push_back(std::move(state));
}

void Descendants::keep_trace(const health::Monitor& monitor) {
  constexpr std::ptrdiff_t most_kept = 256;
  const std::lock_guard lock(mutex_);
  of_ended_.add(monitor);
  std::vector<Signature>& kept = of_ended_.signatures;
  if (std::ssize(kept) > most_kept) kept.erase(kept.begin(), kept.end() - most_kept);
}

Descendants::Trace Descendants::trace() const {
  std::unique_lock lock(mutex_);
  Trace trace = of_ended_;
  const auto members = members_;
  lock.unlock();
  for (const auto& each : members) {
    if (const auto state = each.lock()) state->add_trace(trace);
  }
  return trace;
}

}  // namespace allfold::comm
