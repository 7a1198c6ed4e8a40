#include "multihost/gpu_hosts.hpp"

#include <algorithm>

#include "core/failure.hpp"
#include "gpu/runtime/backend.hpp"
#include "health/gossip.hpp"
#include "health/shrink.hpp"
#include "health/split.hpp"
#include "multihost/gpu_waits.hpp"
#include "multihost/leaving.hpp"
#include "plan/multihost_plan.hpp"
#include "util/back_off.hpp"

namespace allfold::multihost {
namespace {

class GpuHosts final : public gpu::RemoteHosts {
 public:
  GpuHosts(bootstrap::Bootstrap& bootstrap, health::Monitor& monitor, const Options& options,
           const Settings& settings)
      : monitor_(monitor),
        hosts_(bootstrap.hosts()),
        heartbeat_(settings.heartbeat),
        gossip_(monitor, bootstrap, settings) {
    const health::PeerTable& peers = gossip_.peers();
    const bool any_ipv4 =
        std::ranges::any_of(peers, bootstrap::is_ipv4, &health::PeerEntry::address);
    const std::string gpu = gpu::pci_address(options.device->index());
    const auto connect = [&] {
      transports_.push_back(
          transport::make_network_transport(bootstrap, peers[monitor.rank()].address, any_ipv4,
                                            settings, gpu, static_cast<int>(transports_.size())));
    };
    connect();
    uses_rdma_ =
        std::ranges::max(bootstrap.all_gather<char>(transports_[0]->uses_rdma() ? 1 : 0)) != 0;
    connections_ = uses_rdma_ ? 1 : plan::tcp_connections_for(hosts_);
    while (std::ssize(transports_) < connections_) connect();
    if (monitor.rank() == 0) {
      log_once(
          LogLevel::info,
          concat("size ", monitor.size(), ", hosts ", hosts_.count(), ", device ",
                 name(*options.device), ", address ", bootstrap::format_address(peers[0].address),
                 ", timeout ", options.timeout->count(), " s, ",
                 uses_rdma_ ? "RDMA" : concat("TCP connections per peer ", connections_)));
    }
  }

  ~GpuHosts() override {
    at_exit_.reset();
    leave();
  }

  [[nodiscard]] int connections() const override { return connections_; }
  [[nodiscard]] bool uses_rdma() const override { return uses_rdma_; }
  [[nodiscard]] bool may_reach_gpu_memory() const override {
    return transports_[0]->may_reach_gpu_memory();
  }
  [[nodiscard]] std::size_t most_copied_bytes() const override {
    return transport::most_copied_bytes;
  }

  bool start(bootstrap::Bootstrap& bootstrap, const gpu::ProxyMemory& memory) override try {
    std::vector<const transport::NetworkTransport*> connections;
    for (const auto& transport : transports_) {
      transport->register_memory(memory.network);
      connections.push_back(transport.get());
    }
    const bool reaches_gpu =
        !memory.network_on_gpu.empty() &&
        transports_[0]->register_gpu_memory(memory.network_on_gpu, memory.copy);
    mailbox_ = memory.mailbox;
    proxy_.emplace(monitor_, memory, std::move(transports_));
    waits_.emplace(monitor_, *mailbox_,
                   LossTracker(monitor_, hosts_, heartbeat_, std::move(connections)));
    // Nothing tells of a replay, so a rank on a GPU is always active.
    gossip_.start({transport::answer_peers, [] { return true; }, [this] { return finished(); },
                   [this] { return load_word(mailbox_->begun_collectives); }});
    poll_until(BackOff::every(std::chrono::microseconds{200}), [&] {
      bootstrap.check();
      return gossip_.linked();
    });
    at_exit_.emplace([this] { leave_at_exit(); });
    return reaches_gpu;
  } catch (...) {
    bootstrap.fail(as_seen_by_peers(std::current_exception(), monitor_.rank()));
    throw;
  }

  void expect_call(int lanes, std::size_t bytes, bool is_captured) override {
    proxy_->expect_call(lanes, bytes, is_captured);
  }

  void inspect(const std::optional<health::Wait>& on_host) override {
    const Proxy::Pause pause(*proxy_);
    // The process is exiting, and its kernels must not keep it from that. The other ranks are to
    // hear that it has left, and not of this failure.
    if (has_left_) throw UsageError("this communicator has been destroyed");
    if (pause.is_closed()) return;
    pause.progress();
    waits_->inspect(pause.transfers(), on_host);
  }

  void notice_failure() noexcept override {
    if (!monitor_.failed()) return;
    proxy_->open_gate();
    if (!has_told_failure_.exchange(true)) gossip_.wake();
  }
  void split(const health::SplitRequest& request) override {
    health::split(monitor_, request, &gossip_);
  }
  void shrink(const health::ShrinkRequest& request) override {
    health::shrink(monitor_, request, &gossip_);
  }

 private:
  health::FinishedCounts finished() {
    const Proxy::Pause pause(*proxy_);
    return waits_->finished();
  }

  bool is_busy() {
    const Proxy::Pause pause(*proxy_);
    return proxy_->has_eager_calls() || !pause.transfers().empty() ||
           load_word(mailbox_->begun_collectives) > load_word(mailbox_->finished_collectives);
  }

  /// The calls that the program has left on its streams get a moment to finish. Nothing tells of a
  /// replay that has yet to begin, so with graphs the GPU must have been quiet for a while.
  void leave_at_exit() {
    const Clock::time_point deadline = deadline_after(Seconds{2});
    const Seconds quiet{proxy_->has_graphs() ? 0.02 : 0};
    Clock::time_point end = deadline_after(quiet);
    poll_until(BackOff::every(std::chrono::microseconds{200}), [&] {
      const bool is_idle = !is_busy();
      if (!is_idle) end = deadline_after(quiet);
      return (is_idle && Clock::now() >= end) || monitor_.failed() || Clock::now() > deadline;
    });
    leave();
  }

  /// Gossip about this rank's leaving must not overtake its data.
  void leave() {
    const Clock::time_point deadline = deadline_after(transport::time_to_flush);
    if (proxy_) {
      proxy_->close([&](int peer) {
        return !monitor_.failed() && !monitor_.is_lost(peer) && Clock::now() < deadline;
      });
    }
    gossip_.leave();
    has_left_ = true;
  }

  health::Monitor& monitor_;
  const plan::Hosts hosts_;
  const Seconds heartbeat_;
  health::Gossip gossip_;
  /// Until the proxy has them.
  std::vector<std::unique_ptr<transport::NetworkTransport>> transports_;
  int connections_ = 1;
  bool uses_rdma_ = false;
  protocol::ProxyMailbox* mailbox_ = nullptr;
  std::optional<Proxy> proxy_;
  std::optional<GpuWaits> waits_;
  std::optional<LeaveAtExit> at_exit_;
  std::atomic<bool> has_told_failure_{false};
  std::atomic<bool> has_left_{false};
};

}  // namespace

std::unique_ptr<gpu::RemoteHosts> make_remote_hosts(bootstrap::Bootstrap& bootstrap,
                                                    health::Monitor& monitor,
                                                    const Options& options,
                                                    const Settings& settings) {
  plan::check_forced_across_hosts(options.protocol);
  return std::make_unique<GpuHosts>(bootstrap, monitor, options, settings);
}

}  // namespace allfold::multihost
