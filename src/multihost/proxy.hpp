// Carries out the transfers that one rank's kernels ask for (gpu/device/protocol/proxy.hpp).
#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "gpu/runtime/remote_hosts.hpp"
#include "multihost/proxy_thread.hpp"
#include "transport/transport.hpp"

namespace allfold::multihost {

/// A request that has been taken from its queue, and has not finished.
struct ProxyTransfer {
  protocol::TransferRequest asked;
  transport::TransportRequest request;
  /// When it was taken, by `coarse_nanoseconds`.
  std::int64_t since;
  bool has_begun = false;
};

/// Any thread may call it.
class Proxy {
 public:
  /// Keeps the proxy's threads out of its connections.
  class Pause {
   public:
    explicit Pause(Proxy& proxy);
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;
    ~Pause();

    /// If so, the transports are gone.
    [[nodiscard]] bool is_closed() const;
    /// Lets the transports answer their peers, which the threads do only while they have work.
    void progress() const;
    [[nodiscard]] std::vector<const ProxyTransfer*> transfers() const;

   private:
    Proxy& proxy_;
  };

  /// `monitor` and `memory` must last until it is closed.
  Proxy(health::Monitor& monitor, const gpu::ProxyMemory& memory,
        std::vector<std::unique_ptr<transport::NetworkTransport>> transports);
  Proxy(const Proxy&) = delete;
  Proxy& operator=(const Proxy&) = delete;
  ~Proxy() { close(nullptr); }

  /// As in `gpu::RemoteHosts`.
  void expect_call(int lanes, std::size_t bytes, bool is_captured);
  /// Whether a call has been launched outside a graph that has yet to finish.
  [[nodiscard]] bool has_eager_calls() const;
  [[nodiscard]] bool has_graphs() const { return has_graphs_; }
  /// For a communicator that has failed: streams wait for the proxy no longer.
  void open_gate();
  /// What has been sent still arrives at each peer for as long as it `is_worth_waiting` for.
  void close(const std::function<bool(int)>& is_worth_waiting);

 private:
  class QueueServer;

  health::Monitor& monitor_;
  const gpu::ProxyMemory memory_;
  std::vector<std::shared_ptr<QueueServer>> servers_;
  std::vector<std::shared_ptr<ProxyThread>> threads_;
  std::atomic<std::uint64_t> eager_calls_{0};
  /// As many of them as are known to have finished.
  mutable std::atomic<std::uint64_t> finished_calls_{0};
  /// Of a call that has just been launched, or 0.
  std::atomic<int> expected_lanes_{0};
  std::atomic<bool> has_graphs_{false};
  /// Only for time-sliced processes: the transfers that keep the gate closed.
  std::mutex gate_mutex_;
  int unfinished_ = 0;
};

/// Reads a word of the mailbox.
inline std::uint64_t load_word(std::uint64_t& word) {
  return std::atomic_ref{word}.load(std::memory_order_acquire);
}

}  // namespace allfold::multihost
