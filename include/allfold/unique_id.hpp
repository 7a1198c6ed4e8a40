#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <string_view>

#include "allfold/export.hpp"

namespace allfold {

/// Names one communicator and admits its holders. Make it on one rank and hand the bytes to the
/// others by any means. It holds no resource, so an unused one costs nothing.
struct ALLFOLD_API UniqueId {
  static UniqueId generate();
  static UniqueId from_hex(std::string_view text);

  [[nodiscard]] std::string hex() const;
  bool operator==(const UniqueId&) const = default;

  std::array<std::byte, 128> bytes{};
};

}  // namespace allfold
