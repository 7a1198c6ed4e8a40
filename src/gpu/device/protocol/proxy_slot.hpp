// A block's end of the proxy's queues (proxy.hpp).
#pragma once

#include <cstdint>

#include "gpu/device/protocol/proxy.hpp"
#include "gpu/device/protocol/wait.hpp"

namespace allfold::protocol {

/// Every thread makes the same calls. Those that return false have given up.
template <ThreadBlock T>
class ProxySlot {
 public:
  ALLFOLD_HOST_DEVICE ProxySlot(T& block, const Endpoint& at, const ProxyEndpoint& proxy, int slot)
      : block_(block), at_(at), proxy_(proxy), slot_(slot) {}

  /// Posts `count` requests, no more than the queue holds, which one thread gets from `next()`.
  /// Before the proxy sees them, it sees all that the block has written.
  template <class Next>
  ALLFOLD_HOST_DEVICE bool post(int connection, std::uint32_t count, const Next& next) {
    block_.sync();
    return block_.sync_all(block_.thread() != 0 || write_requests(connection, count, next));
  }

  /// Waits for all the slot's requests. Afterwards the block sees what they have brought.
  ALLFOLD_HOST_DEVICE bool wait() {
    bool is_done = true;
    if (block_.thread() == 0) {
      const std::uint64_t posted = block_.read(proxy_.cursors->slots[slot_].posted);
      is_done = poll([&] { return block_.read(proxy_.mailbox->done[slot_].value) == posted; });
      block_.acquire(true);
    }
    return block_.sync_all(is_done);
  }

 private:
  template <class Next>
  ALLFOLD_HOST_DEVICE bool write_requests(int connection, std::uint32_t count, const Next& next) {
    ProxyCursors::QueueCursor& cursor = proxy_.cursors->queues[connection];
    std::uint64_t taken = block_.read(cursor.taken);
    const std::uint64_t first = block_.fetch_add(cursor.reserved, count);
    block_.add(proxy_.cursors->slots[slot_].posted, count);
    const auto has_room = [&] { return first + count - taken <= proxy_.queue_entries; };
    if (!has_room()) [[unlikely]] {
      if (!poll([&] {
            taken = block_.read(proxy_.mailbox->taken[connection].value);
            return has_room();
          }))
        return false;
      block_.fence(true);
      block_.write(cursor.taken, taken);
    }

    const auto entry = [&](std::uint32_t index) -> QueueEntry& {
      return proxy_.mailbox->queues[connection][(first + index) & (proxy_.queue_entries - 1)];
    };
    for (std::uint32_t index = 0; index < count; ++index) {
      struct RequestVectors {
        Vector each[sizeof(TransferRequest) / sizeof(Vector)];
      };
      const auto vectors = numeric::bits_as<RequestVectors>(next());
      auto* to = reinterpret_cast<Vector*>(&entry(index).request);
      ALLFOLD_UNROLL
      for (const Vector& vector : vectors.each) block_.post(*to++, vector);
    }
    if (at_.time_sliced) block_.write(proxy_.mailbox->gate.value, 0);
    block_.release(true);
    for (std::uint32_t index = 0; index < count; ++index)
      block_.write(entry(index).ticket, first + index + 1);
    return true;
  }

  /// As `wait_for`, but it shows no wait, since the proxy knows whom the rank waits for.
  template <class Ready>
  ALLFOLD_HOST_DEVICE bool poll(const Ready& ready) {
    // Each of these polls crosses PCIe.
    constexpr std::uint32_t period = T::polls_between_looks / 4 + 1;
    std::uint64_t start = 0;
    for (std::uint32_t polls = 1; !ready(); ++polls) {
      if (polls % period != 0) continue;
      if (start == 0) start = block_.nanoseconds();
      if (block_.read(at_.mailbox().stop) != 0 ||
          !is_within_limit(block_, at_, block_.nanoseconds() - start))
        return false;
    }
    return true;
  }

  T& block_;
  const Endpoint& at_;
  const ProxyEndpoint& proxy_;
  int slot_;
};

}  // namespace allfold::protocol
