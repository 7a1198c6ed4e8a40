// All that a rank on a GPU needs from the ranks of other hosts. src/multihost provides it.
#pragma once

#include <functional>
#include <optional>
#include <span>

#include "bootstrap/bootstrap.hpp"
#include "core/backend.hpp"
#include "gpu/device/protocol/proxy.hpp"
#include "health/monitor.hpp"

namespace allfold::gpu {

/// What the proxy shares with a rank's kernels, as the CPU sees it. It outlives the proxy.
struct ProxyMemory {
  protocol::ProxyMailbox* mailbox;
  std::span<std::byte> network;
  /// Empty unless the NIC may be able to reach it.
  std::span<std::byte> network_on_gpu;
  /// Copies between that and the host, and waits for the copy.
  std::function<void(void* to, const void* from, std::size_t bytes)> copy;
  /// Whether streams wait at the mailbox's gate.
  bool is_time_sliced;
};

/// Its destructor tells the other ranks that this one has left.
class RemoteHosts {
 public:
  RemoteHosts() = default;
  RemoteHosts(const RemoteHosts&) = delete;
  RemoteHosts& operator=(const RemoteHosts&) = delete;
  virtual ~RemoteHosts() = default;

  // These two are the same on every rank.
  [[nodiscard]] virtual int connections() const = 0;
  [[nodiscard]] virtual bool uses_rdma() const = 0;
  [[nodiscard]] virtual bool may_reach_gpu_memory() const = 0;
  /// No request this short may use the network memory on the GPU, unless it is empty.
  [[nodiscard]] virtual std::size_t most_copied_bytes() const = 0;
  /// Starts the proxy, and links up with the other ranks. Collective. Returns whether requests may
  /// use the network memory on the GPU.
  virtual bool start(bootstrap::Bootstrap& bootstrap, const ProxyMemory& memory) = 0;

  /// The proxy cannot be woken by a kernel, so it is told of each call that is launched. After one
  /// that `is_captured` it keeps looking for replays.
  virtual void expect_call(int lanes, std::size_t bytes, bool is_captured) = 0;
  /// For the watchdog, each `inspection_period`. It takes the place of `Monitor::inspect`, and adds
  /// the proxy's waits to the kernels' wait for a rank of this host, if there is one.
  virtual void inspect(const std::optional<health::Wait>& on_host) = 0;

  // As in `Backend`.
  virtual void notice_failure() noexcept = 0;
  virtual void split(const health::SplitRequest& request) = 0;
  virtual void shrink(const health::ShrinkRequest& request) = 0;
};

}  // namespace allfold::gpu
