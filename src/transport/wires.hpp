// Ordered channels between ranks. Each pair has one in each direction for each lane.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "core/signature.hpp"

namespace allfold::transport {

/// Chunks of one call that are under way at once.
inline constexpr int window = 2;
/// Collectives have the first `window` lanes; sends and receives have the others.
inline constexpr int lanes = 2 * window;

/// What a message says of itself. Its receiver must expect exactly that.
struct Stamp {
  bool operator==(const Stamp&) const = default;

  /// Counts the rank's collectives; 0 in a send.
  std::uint64_t collective;
  Signature signature;
  std::uint64_t claim;
  std::uint64_t bytes;
};

/// One message on its way out or in.
struct Parcel {
  int peer = 0;
  int lane = 0;
  bool sends = false;
  std::byte* data = nullptr;
  Stamp stamp{};

  bool done = false;
  /// What came in place of `stamp`. Nothing has been written then.
  std::optional<Stamp> unexpected{};
};

/// One thread at a time calls it.
class Wires {
 public:
  Wires() = default;
  Wires(const Wires&) = delete;
  Wires& operator=(const Wires&) = delete;
  /// Afterwards no parcel, and no parcel's data, is touched.
  virtual ~Wires() = default;

  /// Moves the parcel on without waiting; true if it has moved. A channel's parcels are served in
  /// the order in which they find it free, and must stay in place until they are done.
  virtual bool advance(Parcel& parcel) = 0;
  [[nodiscard]] virtual bool has_parcel(int peer, int lane) const = 0;
};

}  // namespace allfold::transport
