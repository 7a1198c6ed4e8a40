#include "comm/descendants.hpp"

#include <algorithm>

#include "comm/member.hpp"

namespace allfold::comm {

void Descendants::Trace::add(const health::Session& session) {
  if (const std::optional<Error> failure = session.failure())
    was_interrupted |=
        failure->kind() == ErrorKind::peer_lost || failure->kind() == ErrorKind::timeout;
  for (const health::PostedCall& call : session.board().slot(session.rank()).history.calls()) {
    if (std::ranges::count(signatures, call.signature) == 0) signatures.push_back(call.signature);
  }
}

void Descendants::add(std::weak_ptr<const Member> member) {
  const std::lock_guard lock(mutex_);
  std::erase_if(members_, [](const auto& each) { return each.expired(); });
  members_.push_back(std::move(member));
}

void Descendants::keep_trace(const health::Session& session) {
  constexpr std::ptrdiff_t most_kept = 256;
  const std::lock_guard lock(mutex_);
  of_ended_.add(session);
  std::vector<Signature>& kept = of_ended_.signatures;
  if (std::ssize(kept) > most_kept) kept.erase(kept.begin(), kept.end() - most_kept);
}

Descendants::Trace Descendants::trace() const {
  std::unique_lock lock(mutex_);
  Trace trace = of_ended_;
  const auto members = members_;
  lock.unlock();
  for (const auto& each : members) {
    if (const auto member = each.lock()) member->add_trace(trace);
  }
  return trace;
}

}  // namespace allfold::comm
