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
  /// This process is the bootstrap server for ranks on other hosts. It keeps a thread and a TCP
  /// port for them until one of its own ranks has been set up with the id, or else until it ends.
  static UniqueId generate();
  /// For ranks that all run on this host. It holds no resource.
  static UniqueId generate_local();
  /// For ranks that cannot pass an id: each calls this with the same "host:port" on rank 0's host.
  /// The id holds no secret, so its ranks are admitted as those of a launcher's job are.
  static UniqueId from_address(std::string_view address);
  static UniqueId from_hex(std::string_view text);

  /// For an id from `generate` that will not be used: this process stops listening for it.
  void withdraw() const;

  [[nodiscard]] std::string hex() const;
  bool operator==(const UniqueId&) const = default;

  std::array<std::byte, 128> bytes{};
};

}  // namespace allfold
