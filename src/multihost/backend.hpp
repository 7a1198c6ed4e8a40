// One rank of a communicator that spans hosts.
#pragma once

#include "bootstrap/bootstrap.hpp"
#include "core/backend.hpp"
#include "health/gossip.hpp"
#include "health/shrink.hpp"
#include "health/split.hpp"
#include "multihost/driver.hpp"

namespace allfold::multihost {

class MultihostBackend final : public Backend {
 public:
  /// Collective.
  MultihostBackend(bootstrap::Bootstrap& bootstrap, health::Monitor& monitor,
                   const Options& options, const Settings& settings,
                   std::unique_ptr<Reducer> reducer);
  ~MultihostBackend() override;

  void check_buffer(const char* argument, const void* data, std::size_t bytes,
                    std::optional<Stream> /*stream*/) override {
    engine.reducer().check_buffer(argument, data, bytes);
  }
  void begin_call(Call& call) override { engine.reducer().check_stream(call.stream); }
  void end_call(const Call& call, bool throws) noexcept override;
  void run(const Call& call) override;
  void run_group(std::span<const Submission> calls) override;
  /// Only the caller's thread may advance the calls of a rank on a GPU.
  std::shared_ptr<Completion> start_group(std::span<const Submission> calls) override;
  void split(const health::SplitRequest& request) override;
  void shrink(const health::ShrinkRequest& request) override {
    health::shrink(engine.monitor(), request, &gossip);
  }
  void drain() override;
  /// Whatever waits here looks for failures by itself.
  void notice_failure() noexcept override { gossip.wake(); }
  [[nodiscard]] bool has_message(int peer) const override { return engine.has_message(peer); }
  [[nodiscard]] bool may_yet_deliver(int peer) const override {
    return engine.may_yet_deliver(peer);
  }
  [[nodiscard]] Choice last_choice() const override { return engine.last_choice(); }

  /// Ends this rank's part in good order.
  void leave();

  health::Gossip gossip;
  mutable MultihostEngine engine;
  BackgroundDriver background{engine};
};

/// Collective. `monitor` is a replica, and outlives the result.
std::unique_ptr<Backend> make_backend(bootstrap::Bootstrap& bootstrap, health::Monitor& monitor,
                                      const Options& options, const Settings& settings,
                                      std::unique_ptr<Reducer> reducer);

}  // namespace allfold::multihost
