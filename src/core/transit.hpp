#pragma once

#include <cstdint>

namespace allfold {

/// A time for which a receive surely waited for a message that had been sent already. It is in
/// nanoseconds on the receiver's steady clock, and empty unless `end` is after `begin`.
struct Transit {
  std::int64_t begin = 0;
  std::int64_t end = 0;
  /// Whether the receive was waiting before the message left.
  bool is_whole = false;
};

}  // namespace allfold
