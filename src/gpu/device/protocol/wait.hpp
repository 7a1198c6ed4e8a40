// The bounded wait. A kernel never decides that a call has failed: it says what it waits for, and
// gives up once the host has recorded a failure. So no stream drains ahead of its error.
#pragma once

#include <cstdint>

#include "gpu/device/protocol/mailbox.hpp"
#include "gpu/device/protocol/team.hpp"

namespace allfold::protocol {

template <Team T>
ALLFOLD_HOST_DEVICE void write_signature(T& team, Signature& to, const Signature& signature) {
  team.write(to.word, signature.word);
  team.write(to.count, signature.count);
}

ALLFOLD_HOST_DEVICE Stall& stall_on(const Endpoint& at, int peer) {
  return at.mailbox().stalls[Mailbox::activity(at.signature.kind())][peer];
}

template <Team T>
ALLFOLD_HOST_DEVICE void write_call(T& team, Stall& stall, const Endpoint& at) {
  team.write(stall.call, at.call);
  write_signature(team, stall.signature, at.signature);
  team.write(stall.serial, at.serial.bits);
  team.fence(true);
}

/// Whether a call of this rank has failed on the device.
template <Team T>
ALLFOLD_HOST_DEVICE bool has_failed(T& team, const Endpoint& at) {
  return team.read(at.progress().failed) != 0;
}

/// Shows a wait that has lasted, since `start` unless that is 0. Returns whether it should go on.
template <Team T>
ALLFOLD_HOST_DEVICE bool show_wait(T& team, const Endpoint& at, int peer, std::uint64_t& start) {
  Mailbox& mailbox = at.mailbox();
  if (team.read(mailbox.stop) != 0) return false;
  if (start == 0) {
    start = team.nanoseconds();
    write_call(team, stall_on(at, peer), at);
  }
  const std::uint64_t waited = team.nanoseconds() - start;
  team.write(stall_on(at, peer).waited_nanoseconds, waited + 1);
  // Signed, since the clock can be set back.
  if (static_cast<std::int64_t>(waited - team.read(mailbox.limit_nanoseconds)) <= 0) return true;
  team.write(mailbox.expired_call, at.call);
  return false;
}

/// One lane polls `ready`, which depends on `peer`; or with `Together` a warp does, until all its
/// lanes are ready at once. False if it gave up.
template <bool Together = false, Team T, class Ready>
ALLFOLD_HOST_DEVICE bool wait_for(T& team, const Endpoint& at, int peer, const Ready& ready) {
  const auto agreed = [&](bool own) { return Together ? team.all_together(own) : own; };
  std::uint64_t start = 0;
  for (std::uint32_t polls = 1; !agreed(ready()); ++polls) {
    if (polls % T::polls_between_looks == 0) [[unlikely]] {
      if (!agreed(show_wait(team, at, peer, start))) return false;
    }
  }
  if (start != 0) team.write(stall_on(at, peer).waited_nanoseconds, 0);
  return true;
}

template <Team T>
ALLFOLD_HOST_DEVICE void wait_for_stop(T& team, const Endpoint& at) {
  wait_for(team, at, at.rank, [] { return false; });
}

/// One lane reports that `peer` has made a different call, and waits until that is on record.
template <Team T>
ALLFOLD_HOST_DEVICE void disagree(T& team, const Endpoint& at, int peer, const Signature& ours,
                                  const Signature& theirs) {
  Stall& stall = stall_on(at, peer);
  team.write(stall.call, at.call);
  write_signature(team, stall.signature, ours);
  write_signature(team, stall.theirs, theirs);
  team.write(stall.serial, at.serial.bits);
  team.fence(true);
  team.write(stall.disagrees, 1);
  wait_for_stop(team, at);
}

}  // namespace allfold::protocol
