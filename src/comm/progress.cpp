#include "comm/progress.hpp"

#include <algorithm>

namespace allfold::comm {

void Progress::miss(Position& position, std::uint64_t number, const Signature& signature) {
  const bool is_earliest = position.failed_call == 0 || number < position.failed_call;
  if (is_earliest) position.failed_call = number;
  if (!is_point_to_point(signature.kind()) &&
      (is_earliest || position.failed_collective.kind() == CallKind::none))
    position.failed_collective = signature;
}

void Progress::follow(const Call& call, const Request& request) {
  if (pending_.size() >= next_settling_) settle();
  pending_.push_back({request, ++calls_, call.signature, call.peer});
}

void Progress::settle() {
  std::erase_if(pending_, [&](const Pending& call) {
    if (!call.request.done()) return false;
    try {
      call.request.wait();
      done_.count(call.signature.kind(), call.peer);
    } catch (...) {
      miss(done_, call.number, call.signature);
    }
    return true;
  });
  next_settling_ = 2 * pending_.size() + 1;
}

Position Progress::position() {
  settle();
  Position position = done_;
  for (const Pending& call : pending_) miss(position, call.number, call.signature);
  return position;
}

}  // namespace allfold::comm
