// The small kernels that go before and after a call if it is traced, or checked for NaN and
// infinity. The calls' own kernels know of neither.
#pragma once

#include <cstdint>

#include "gpu/device/protocol/epoch.hpp"
#include "gpu/device/protocol/record_ring.hpp"
#include "numeric/inspection.hpp"

namespace allfold::algorithms {

/// The time at which a call begins or ends.
struct alignas(16) StampRecord {
  Signature signature;
  std::uint64_t call;
  std::uint64_t bytes;
  std::uint16_t is_end;
  std::uint16_t is_replayed;
  /// As `Endpoint::mark`.
  std::uint32_t mark;
  // The kernel fills in the rest.
  std::uint64_t time = 0;
  /// As a collective begins, how many have, itself included.
  std::uint64_t collective = 0;
  std::uint64_t has_failed = 0;
};
using StampRing = protocol::RecordRing<StampRecord, 16384>;

struct Stamp {
  StampRecord record;
  StampRing* ring;
  protocol::DeviceProgress* progress;
};

/// For one thread.
template <protocol::ThreadBlock T>
ALLFOLD_HOST_DEVICE void post_stamp(T& block, const Stamp& stamp) {
  StampRecord record = stamp.record;
  record.time = block.nanoseconds();
  record.has_failed = block.read(stamp.progress->failed);
  if (record.is_end == 0 && record.call != 0 && !is_point_to_point(record.signature.kind()))
    record.collective = block.fetch_add(stamp.progress->stamped_collectives, 1) + 1;
  stamp.ring->post(block, block.fetch_add(stamp.progress->stamps, 1), record);
}

/// Raises `DeviceProgress::non_finite` to what it finds.
struct InputScan {
  ScannedRun run;
  std::uint64_t* found;
};

/// For one thread, after the scans of a call.
template <protocol::ThreadBlock T>
ALLFOLD_HOST_DEVICE void report_scan(T& block, const protocol::Endpoint& at) {
  protocol::Mailbox& mailbox = at.mailbox();
  const std::uint64_t found = block.read(at.progress().non_finite);
  const std::uint64_t scans = block.fetch_add(at.progress().scans, 1) + 1;
  if (found != 0 && block.read(mailbox.non_finite) == 0) {
    block.write(mailbox.scanned_call, at.call);
    protocol::write_signature(block, mailbox.scanned_signature, at.signature);
    block.write(mailbox.failed_scan, scans);
    block.fence(true);
    block.write(mailbox.non_finite, found);
    block.fence(true);
  }
  block.write(mailbox.scans, scans);
}

/// If the scans have found a NaN or an infinity, this keeps the call from running until the host
/// has the failure on record, and then has it refused.
template <protocol::ThreadBlock T>
ALLFOLD_HOST_DEVICE void hold_scanned_call(T& block, const protocol::Endpoint& at) {
  if (block.read(at.progress().non_finite) == 0) return;
  if (block.thread() == 0) protocol::wait_for_stop(block, at);
  block.sync();
  protocol::close_epochs(block, at);
}

}  // namespace allfold::algorithms
