#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <string_view>

#include "allfold/export.hpp"

namespace allfold {

/// Names one communicator and admits its holders. Make it on one rank and hand the bytes to the
/// others by any means.
struct ALLFOLD_API UniqueId {
  /// Ranks on other hosts meet through this process. It keeps a thread and a TCP port for them
  /// until one of its own ranks has been set up with the id, or else until it ends. In a job that a
  /// launcher has started on one host, this is `generate_local` unless ALLFOLD_INTERFACE is set.
  static UniqueId generate();
  /// For ranks that all run on one host. It holds no resource.
  static UniqueId generate_local();
  static UniqueId from_hex(std::string_view text);

  /// For an id from `generate` that will not be used: this process stops listening for it.
  void withdraw() const;

  [[nodiscard]] std::string hex() const;
  bool operator==(const UniqueId&) const = default;

  std::array<std::byte, 128> bytes{};
};

}  // namespace allfold
