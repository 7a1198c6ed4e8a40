// One rank of a communicator that spans hosts.
#pragma once

#include "bootstrap/guest.hpp"
#include "core/backend.hpp"
#include "health/overlay.hpp"
#include "multihost/driver.hpp"

namespace allfold::multihost {

class MultihostBackend final : public Backend {
 public:
  /// Collective.
  MultihostBackend(bootstrap::Guest& guest, health::Monitor& monitor, const Options& options,
                   const Settings& settings, std::unique_ptr<Stager> stager);
  ~MultihostBackend() override;

  void check_buffer(const char* argument, const void* data, std::size_t bytes) override {
    engine.stager().check_buffer(argument, data, bytes);
  }
  void run(const Call& call) override;
  void drain() override;
  /// Whatever waits here looks for failures by itself.
  void notice_failure() noexcept override { overlay.wake(); }
  [[nodiscard]] bool has_message(int peer) const override { return engine.has_message(peer); }
  [[nodiscard]] bool may_yet_deliver(int peer) const override {
    return engine.may_yet_deliver(peer);
  }
  [[nodiscard]] Choice last_choice() const override { return engine.last_choice(); }

  /// Ends this rank's part in good order.
  void leave();

  const std::uint64_t nonce;
  health::Overlay overlay;
  const health::Roster roster;
  mutable Engine engine;
  BackgroundDriver background{engine};
};

}  // namespace allfold::multihost
