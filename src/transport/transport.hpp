// Moving bytes between the ranks of different hosts, through UCX. Each pair of ranks has ordered
// channels in each direction.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "allfold/system.hpp"
#include "bootstrap/address.hpp"
#include "bootstrap/bootstrap.hpp"
#include "core/settings.hpp"
#include "core/signature.hpp"
#include "core/transit.hpp"
#include "util/clock.hpp"

namespace allfold::transport {

/// A network transport has this many, and one costs nothing until it is used.
inline constexpr int network_channels = 32;
/// A message in GPU memory must be empty or longer than this, since the CPU copies shorter ones.
inline constexpr std::size_t most_copied_bytes = 16 << 10;
/// How long a leaving rank waits for its data to arrive, over a slow link or at a peer that is
/// stopped.
inline constexpr Seconds time_to_flush{10};

/// Of the connection on which a peer's process sends to this one. It is `open` until it has been
/// read to its end.
enum class InboundState : std::uint8_t { open, closed, unknown };

/// It travels with every message, and must equal the one that the receiver expects.
struct MessageHeader {
  bool operator==(const MessageHeader&) const = default;

  /// Counts the rank's collectives; 0 in a send.
  std::uint64_t collective;
  Signature signature;
  /// The `total` of the transfer's `plan::Length`.
  std::uint64_t piece_count;
  std::uint64_t bytes;
};

/// A send or a receive in progress, like an MPI request.
struct TransportRequest {
  int peer = 0;
  int channel = 0;
  bool sends = false;
  std::byte* data = nullptr;
  MessageHeader header{};

  bool done = false;
  /// What came in place of `header`. Nothing has been written then.
  std::optional<MessageHeader> unexpected{};
  /// Of a receive that is done.
  Transit transit{};
};

/// Copies between host memory and GPU memory, in either direction, and waits for the copy.
using GpuCopy = std::function<void(void* to, const void* from, std::size_t bytes)>;

/// A transport between hosts. One thread at a time drives it, and its connections can break. It may
/// share them with the process's other transports, whose threads then move its bytes too.
class NetworkTransport {
 public:
  NetworkTransport() = default;
  NetworkTransport(const NetworkTransport&) = delete;
  NetworkTransport& operator=(const NetworkTransport&) = delete;
  /// Afterwards no request, and no request's data, is touched.
  virtual ~NetworkTransport() = default;

  /// Advances the request without waiting; true if it has moved. A channel's requests are served in
  /// the order in which they find it free, and must stay in place until they are done.
  virtual bool advance(TransportRequest& request) = 0;
  /// Whether a message has begun to arrive that no request has taken.
  [[nodiscard]] virtual bool has_message(int peer, int channel) const = 0;

  /// For messages to the user.
  [[nodiscard]] virtual const char* name() const = 0;
  /// Whether data to other hosts travels over RDMA, or else over TCP. All ranks get one answer.
  /// Over RDMA, a send of more than `most_copied_bytes` ends only once its receive is posted.
  [[nodiscard]] virtual bool uses_rdma() const = 0;
  /// Readies host memory for zero-copy transfers, once for all the requests that will lie within
  /// it. The memory must outlive the transport.
  virtual void register_memory(std::span<std::byte> memory) = 0;
  /// Whether `register_gpu_memory` is worth trying. It is cheap.
  [[nodiscard]] virtual bool may_reach_gpu_memory() const = 0;
  /// The same as `register_memory` for GPU memory, which the NIC then reads and writes itself. If
  /// that cannot be done or fails a self-test, it returns false, and no request may lie there.
  [[nodiscard]] virtual bool register_gpu_memory(std::span<std::byte> memory,
                                                 const GpuCopy& copy) = 0;
  /// Lets the network library work. True if anything has happened to this transport since the last
  /// time.
  virtual bool progress() = 0;
  /// Until each peer has all that was sent to it, or is no longer worth waiting for.
  virtual void flush(const std::function<bool(int)>& is_worth_waiting) = 0;
  /// Why no more bytes can travel to or from `peer`, if that is so.
  [[nodiscard]] virtual std::optional<std::string> connection_error(int peer) const = 0;
  /// Whether anything has ever come from `peer`'s process, for which it took a descriptor.
  [[nodiscard]] virtual bool has_heard(int peer) const = 0;
  /// When bytes last came for it, from anyone.
  [[nodiscard]] virtual Clock::time_point last_received() const = 0;
  [[nodiscard]] virtual InboundState inbound_state(int peer) const = 0;
  /// It stops for good when there is no descriptor with which to accept a connection.
  [[nodiscard]] virtual bool has_stopped_listening() const = 0;
};

// CMake links ucx_absent.cpp if it finds no UCX headers.
bool built();

/// Lets all transports of the process answer their peers, even those whose ranks are in no call.
/// To be called each `inspection_period`. It never waits or throws.
void answer_peers();

// These load UCX, or throw ResourceError that says what to install.

UcxInfo describe_ucx();
/// Collective, but it connects to a rank only when a request needs that. The other hosts reach this
/// rank at `address`, and `any_ipv4` says whether any rank's is an IPv4 one. If the rank is on a
/// GPU, `gpu_bus_id` is that GPU's PCI address, such as "0000:1b:00.0". A rank's several
/// transports differ in `connection`, and share nothing with each other.
std::unique_ptr<NetworkTransport> make_network_transport(bootstrap::Bootstrap& bootstrap,
                                                         const bootstrap::Address& address,
                                                         bool any_ipv4, const Settings& settings,
                                                         const std::string& gpu_bus_id = {},
                                                         int connection = 0);

}  // namespace allfold::transport
