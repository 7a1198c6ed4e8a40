// The path of every call from its checked arguments to a back end or a group. It is inline, so that
// each method of the communicator keeps only the tests that its kind of call needs.
#pragma once

#include "comm/fused_norm.hpp"
#include "comm/group.hpp"
#include "comm/state.hpp"

namespace allfold::comm {

[[gnu::always_inline]] inline void CommunicatorState::add_to(GroupQueue& queue, Call&& call) {
  const bool is_held = !queue.calls.empty() && queue.calls.back().state.get() == this;
  using Pointer = std::shared_ptr<CommunicatorState>;
  queue.calls.emplace_back(is_held ? Pointer{Pointer{}, this} : shared_from_this(),
                           std::move(call));
}

[[gnu::always_inline]] inline std::size_t CommunicatorState::check_memory(
    const Call& call, const Argument& send, const Argument& recv) const {
  try {
    std::size_t input_bytes = 0;
    std::size_t output_bytes = 0;
    if (send.buffer.count > 0) {
      input_bytes = send.buffer.bytes();
      backend_->check_buffer(send.name, call.input, input_bytes, &call.stream);
    }
    if (recv.buffer.count > 0) {
      output_bytes = recv.buffer.bytes();
      backend_->check_buffer(recv.name, call.output, output_bytes, &call.stream);
    }
    if (call.scalar_address != nullptr)
      backend_->check_buffer("op's scalar", call.scalar_address, size_of(call.type), &call.stream);
    if (call.norm) check_norm_memory(*backend_, *call.norm, call.stream);
    return std::max(input_bytes, output_bytes);
  } catch (const InvalidArgumentError& error) {
    refuse_memory(call.kind, error);
  }
}

[[gnu::always_inline]] inline void CommunicatorState::submit(Call& call, const Argument& send,
                                                             const Argument& recv) {
  const CallLock call_lock(*this);
  if (monitor_->failed()) [[unlikely]] {
    progress_.fail(call);
    throw_failure(call, send, recv);
  }
  if (is_suspended()) [[unlikely]] {
    refuse_while_suspended(call.kind);
  }
  call.bytes = check_memory(call, send, recv);
  if (retry_check_) [[unlikely]] {
    check_retry(call);
  }
  if (GroupQueue* const queue = open_group()) return add_to(*queue, std::move(call));
  try {
    backend_->begin_call(call);
    call.number = monitor_->record(call);
    backend_->run(call);
  } catch (...) {
    end_call_that_throws(call);
    throw;
  }
  progress_.finish(call);
  backend_->end_call(call, false);
}

}  // namespace allfold::comm
