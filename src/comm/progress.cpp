#include "comm/progress.hpp"

namespace allfold::comm {

void CallProgress::note_unfinished(Position& position, std::uint64_t number,
                                   const Signature& signature) {
  const bool is_earliest = position.failed_call == 0 || number < position.failed_call;
  if (is_earliest) position.failed_call = number;
  if (!is_point_to_point(signature.kind()) &&
      (is_earliest || position.failed_collective.kind() == CallKind::none))
    position.failed_collective = signature;
}

void CallProgress::follow(const Call& call, const std::shared_ptr<Completion>& completion) {
  if (completion) {
    if (is_burst_over_->exchange(false) || burst_last_ != calls_) burst_first_ = calls_ + 1;
    burst_last_ = calls_ + 1;
    // The first call's wait counts in full, however early it was ready.
    completion->join_burst({burst_first_, burst_first_ == burst_last_ ? 0 : now_nanoseconds()},
                           is_burst_over_);
  }
  if (pending_.size() >= next_collection_) collect_finished();
  pending_.push_back({completion, ++calls_, call.signature, call.peer});
}

void CallProgress::collect_finished() {
  std::erase_if(pending_, [&](const AsyncCall& call) {
    if (call.completion && !call.completion->done()) return false;
    try {
      if (call.completion) call.completion->wait_until({});
      done_.count(call.signature.kind(), call.peer);
    } catch (...) {
      note_unfinished(done_, call.number, call.signature);
    }
    return true;
  });
  next_collection_ = 2 * pending_.size() + 1;
}

Position CallProgress::position() {
  collect_finished();
  Position position = done_;
  for (const AsyncCall& call : pending_) note_unfinished(position, call.number, call.signature);
  return position;
}

}  // namespace allfold::comm
