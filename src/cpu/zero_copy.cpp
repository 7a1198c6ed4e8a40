#include "cpu/zero_copy.hpp"

#include <algorithm>
#include <functional>
#include <thread>

#include "util/back_off.hpp"
#include "util/process.hpp"
#include "util/text.hpp"

namespace allfold::cpu {
namespace {

/// Marks a handle that is an offset in the exporter's arena. Any other is an address.
constexpr BufferHandle arena_bit = BufferHandle{1} << 63U;
/// Marks an address that the kernel is to copy from.
constexpr BufferHandle single_copy_bit = BufferHandle{1} << 62U;

bool covers(const Mapping& mapping, std::uint64_t start, std::size_t offset, std::size_t bytes) {
  const std::size_t size = mapping.size();
  return start <= size && offset <= size - start && bytes <= size - start - offset;
}

}  // namespace

std::atomic<std::uint32_t>& ZeroCopy::begin_reading(const Call& call) const {
  auto& flag = scratch_.reading(team_.rank());
  // Pairs with revoke_exports: either the exporter sees this flag, or this rank sees the failure.
  flag.store(1);
  try {
    check_exporters(call);
  } catch (...) {
    flag.store(0);
    throw;
  }
  return flag;
}

void ZeroCopy::fail_if_exporter_failed(const Call& call) const {
  team_.throw_if_failed();
  if (team_.monitor().is_replica()) {
    for (int rank = 0; rank < team_.size(); ++rank) {
      const bool may_export = call.kind != CallKind::recv || rank == call.peer;
      if (may_export && scratch_.wait_status(rank).has_revoked.load() != 0)
        fail_for_revoked(rank, call);
    }
  } else if (call.kind != CallKind::recv) {
    const std::vector<int> lost = team_.lost_ranks();
    // Otherwise the failure is this rank's own, and is being recorded.
    if (!lost.empty()) team_.fail_for(lost, call);
  } else if (team_.has_failed(call.peer)) {
    team_.fail_for({call.peer}, call);
  }
}

void ZeroCopy::fail_for_revoked(int exporter, const Call& call) const {
  // The exporter may be waiting for this before it lets its gossip go on.
  scratch_.reading(team_.rank()).store(0);
  // Gossip brings the cause, which may be the death of another rank.
  const Clock::time_point deadline = deadline_after(Seconds{0.5});
  poll_until(growing_sleeps,
             [&] { return team_.is_lost(exporter) || team_.failed() || Clock::now() >= deadline; });
  if (team_.is_lost(exporter)) team_.fail_for({exporter}, call);
  team_.throw_if_failed();
  const int rank = team_.in_communicator(exporter);
  throw AbortedError(concat("call ", call.number, ": rank ", rank, " has failed"), {rank},
                     call.number);
}

ZeroCopy::ZeroCopy(bootstrap::Bootstrap& bootstrap, const health::Team& team,
                   const CpuScratch& scratch, const plan::CpuTopology& topology)
    : team_(team),
      scratch_(scratch),
      failures_(team.monitor().is_replica() ? scratch.revocations()
                                            : team.monitor().board().header().failed_ranks),
      one_process_(std::ranges::count(bootstrap.processes(), process_token()) == team.size()),
      single_copy_(bootstrap, team, !one_process_ && plan::cpu_may_use_single_copy(topology),
                   topology.forced.protocol == Protocol::direct),
      arenas_(bootstrap, team, scratch),
      mappings_(team.size()) {}

BufferHandle ZeroCopy::make_handle(const void* data, std::size_t bytes, bool within_process) {
  if (bytes == 0) return 0;
  if (within_process) return reinterpret_cast<BufferHandle>(data);
  const auto offset = arenas_.offset_of(data, bytes);
  return offset ? arena_bit | *offset : 0;
}

BufferHandle ZeroCopy::export_single_copy(const void* data, std::size_t bytes) const {
  const auto address = reinterpret_cast<BufferHandle>(data);
  const bool can_export = bytes > 0 && address < single_copy_bit && single_copy_.can_offer();
  return can_export ? single_copy_bit | address : 0;
}

bool ZeroCopy::is_single_copy(BufferHandle handle) { return (handle & single_copy_bit) != 0; }

bool ZeroCopy::copy(int exporter, BufferHandle handle, std::size_t offset, std::size_t bytes,
                    std::byte* to, const Copier& copier) {
  if (is_single_copy(handle)) {
    handle ^= single_copy_bit;
    if (!team_.same_process(exporter))
      return single_copy_.read_from(exporter, handle + offset, to, bytes);
  }
  const std::byte* from = import_bytes(exporter, handle, offset, bytes);
  // Within one process, a rank may be sent the very bytes that it receives into.
  if (std::less<>{}(from, to + bytes) && std::less<>{}(to, from + bytes)) {
    std::memmove(to, from, bytes);
  } else {
    copier.deliver(to, from, bytes);
  }
  return true;
}

const std::byte* ZeroCopy::import_bytes(int exporter, BufferHandle handle, std::size_t offset,
                                        std::size_t bytes) {
  if ((handle & arena_bit) == 0 && team_.same_process(exporter))
    return reinterpret_cast<const std::byte*>(handle) + offset;
  std::shared_ptr<const Mapping>& mapping = mappings_[exporter];
  const std::uint64_t start = handle ^ arena_bit;
  if (mapping && covers(*mapping, start, offset, bytes)) return mapping->data() + start + offset;
  mapping = arenas_.map(exporter);
  if (mapping && covers(*mapping, start, offset, bytes)) return mapping->data() + start + offset;
  const int rank = team_.in_communicator(exporter);
  throw MismatchError(concat("rank ", rank, " registered memory that it does not have"), {rank});
}

void ZeroCopy::revoke_exports() const {
  scratch_.wait_status(team_.rank()).has_revoked.store(1);
  scratch_.revocations().store(1);
  release_fence();
  for (int rank = 0; rank < team_.size(); ++rank) {
    if (!team_.same_process(rank)) continue;
    while (scratch_.reading(rank).load() != 0) std::this_thread::yield();
  }
}

}  // namespace allfold::cpu
