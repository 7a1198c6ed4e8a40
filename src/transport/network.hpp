// The channels between hosts. UCX moves the bytes; CMake links ucx_absent.cpp if it has no headers.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "allfold/system.hpp"
#include "bootstrap/devices.hpp"
#include "core/settings.hpp"
#include "transport/wires.hpp"
#include "util/clock.hpp"

namespace allfold::transport {

class Network : public Wires {
 public:
  using Contact = std::vector<std::byte>;

  [[nodiscard]] virtual Contact contact() const = 0;
  /// Takes every rank's. It connects to a rank only when a parcel needs that.
  virtual void introduce(std::vector<Contact> contacts) = 0;
  /// Lets UCX work, which it does at no other time. True if anything happened.
  virtual bool progress() = 0;
  /// Until each peer has all that was sent to it, or is no longer worth waiting for.
  virtual void flush(const std::function<bool(int)>& is_worth_waiting) = 0;
  /// Why no more bytes can travel to or from `peer`, if that is so.
  [[nodiscard]] virtual std::optional<std::string> breakdown(int peer) const = 0;
  /// Whether anything has ever come from `peer`, for which it took a descriptor.
  [[nodiscard]] virtual bool has_heard(int peer) const = 0;
  /// When bytes last came from anyone.
  [[nodiscard]] virtual Clock::time_point last_received() const = 0;
  /// As `Inbound`'s.
  [[nodiscard]] virtual std::optional<int> inbound_connections() const = 0;
  [[nodiscard]] virtual bool has_stopped_listening() const = 0;
};

bool built();

// These load UCX, or throw ResourceError that says what to install.

UcxInfo describe_ucx();
std::unique_ptr<Network> make_network(int rank, std::uint64_t token,
                                      const bootstrap::Devices& devices, const Settings& settings);

}  // namespace allfold::transport
