// The bounded wait. A kernel never decides that a call has failed: it says what it waits for, and
// gives up once the host has recorded a failure. So no stream drains ahead of its error.
#pragma once

#include <cstdint>

#include "gpu/device/protocol/block.hpp"
#include "gpu/device/protocol/mailbox.hpp"

namespace allfold::protocol {

template <ThreadBlock T>
ALLFOLD_HOST_DEVICE void write_signature(T& block, Signature& to, const Signature& signature) {
  block.write(to.word, signature.word);
  block.write(to.count, signature.count);
}

ALLFOLD_HOST_DEVICE StallReport& stall_on(const Endpoint& at, int peer) {
  return at.mailbox().stalls[Mailbox::activity(at.signature.kind())][peer];
}

template <ThreadBlock T>
ALLFOLD_HOST_DEVICE void write_call(T& block, StallReport& stall, const Endpoint& at) {
  block.write(stall.call, at.call);
  write_signature(block, stall.signature, at.signature);
  block.write(stall.serial, at.serial.bits);
  block.fence(true);
}

/// Whether a call of this rank has failed on the device.
template <ThreadBlock T>
ALLFOLD_HOST_DEVICE bool has_failed(T& block, const Endpoint& at) {
  return block.read(at.progress().failed) != 0;
}

/// Whether a wait may go on without word from the host. If not, this reports it.
template <ThreadBlock T>
ALLFOLD_HOST_DEVICE bool is_within_limit(T& block, const Endpoint& at, std::uint64_t waited) {
  Mailbox& mailbox = at.mailbox();
  // Signed, since the clock can be set back.
  if (static_cast<std::int64_t>(waited - block.read(mailbox.limit_nanoseconds)) <= 0) return true;
  block.write(mailbox.expired_call, at.call);
  return false;
}

/// Shows a wait that has lasted, since `start` unless that is 0. Returns whether it should go on.
template <ThreadBlock T>
ALLFOLD_HOST_DEVICE bool show_wait(T& block, const Endpoint& at, int peer, std::uint64_t& start) {
  Mailbox& mailbox = at.mailbox();
  if (block.read(mailbox.stop) != 0) return false;
  if (start == 0) {
    start = block.nanoseconds();
    write_call(block, stall_on(at, peer), at);
  }
  const std::uint64_t waited = block.nanoseconds() - start;
  block.write(stall_on(at, peer).waited_nanoseconds, waited + 1);
  return is_within_limit(block, at, waited);
}

/// One thread polls `ready`, which depends on `peer`; or with `Together` a warp does, until all its
/// threads are ready at once. False if it gave up.
template <bool Together = false, ThreadBlock T, class Ready>
ALLFOLD_HOST_DEVICE bool wait_for(T& block, const Endpoint& at, int peer, const Ready& ready) {
  const auto agreed = [&](bool own) { return Together ? block.all_together(own) : own; };
  std::uint64_t start = 0;
  for (std::uint32_t polls = 1; !agreed(ready()); ++polls) {
    if (polls % T::polls_between_looks == 0) [[unlikely]] {
      if (!agreed(show_wait(block, at, peer, start))) return false;
    }
  }
  if (start != 0) block.write(stall_on(at, peer).waited_nanoseconds, 0);
  return true;
}

/// How many looks count as a short wait. If longer ones are logged, they take about 10 µs.
template <ThreadBlock T, bool IsLogged = false>
inline constexpr std::uint32_t short_wait_polls =
    IsLogged ? T::polls_between_looks / 64 + 1 : T::polls_between_looks / 16;

/// Whether `ready` comes true within a short wait, which nobody is told of.
template <ThreadBlock T, bool IsLogged = false, class Ready>
ALLFOLD_HOST_DEVICE bool wait_briefly(const Ready& ready) {
  bool is_ready = false;
  ALLFOLD_KEEP_LOOP
  for (std::uint32_t looks = 0; !is_ready && looks < short_wait_polls<T, IsLogged>; ++looks)
    is_ready = ready();
  return is_ready;
}

template <ThreadBlock T>
ALLFOLD_HOST_DEVICE void wait_for_stop(T& block, const Endpoint& at) {
  wait_for(block, at, at.rank, [] { return false; });
}

/// One thread reports that `peer` has made a different call, and waits until that is on record.
template <ThreadBlock T>
ALLFOLD_HOST_DEVICE void disagree(T& block, const Endpoint& at, int peer, const Signature& ours,
                                  const Signature& theirs) {
  StallReport& stall = stall_on(at, peer);
  block.write(stall.call, at.call);
  write_signature(block, stall.signature, ours);
  write_signature(block, stall.theirs, theirs);
  block.write(stall.serial, at.serial.bits);
  block.fence(true);
  block.write(stall.disagrees, 1);
  wait_for_stop(block, at);
}

}  // namespace allfold::protocol
