// The transport over UCX. Every message has an envelope, which encloses its data, unless that is
// long and goes over RDMA. It then travels apart, straight into the receiver's buffer, under a tag
// that is a hash of its header. So it can only land in a receive that expects exactly that message.
//
// Over RDMA, UCX ends a long send when its notice to the receiver is only queued. So a trailer of
// one byte follows, for which both ends wait, and whose send ends once the receiver's NIC has it.
//
// Flow control is by credit. Each message has a weight, a channel's position is the weight of its
// messages so far, and every envelope says how far its sender has read the opposite direction.
#pragma once

#include <array>
#include <cstdlib>
#include <deque>

#include "transport/transport.hpp"
#include "transport/ucx_shared_worker.hpp"

namespace allfold::transport {

class UcxTransport final : public NetworkTransport, private UcxClient {
 public:
  /// Only the communicator's ranks know `token`. Over RDMA, nobody else may hold `shared`.
  UcxTransport(const Ucx& ucx, UcxDevices devices, std::shared_ptr<UcxSharedWorker> shared,
               int rank, int ranks, std::uint64_t token);
  ~UcxTransport() override;

  [[nodiscard]] std::vector<std::byte> address() const;
  /// Those of all ranks, before the first request.
  void set_addresses(const std::vector<std::vector<std::byte>>& addresses);
  /// Registered host memory that lasts as long as the transport. Throws ResourceError.
  std::span<std::byte> allocate(std::size_t bytes);

  [[nodiscard]] const char* name() const override { return "UCX"; }
  [[nodiscard]] bool uses_rdma() const override { return devices_.is_rdma; }
  void register_memory(std::span<std::byte> memory) override;
  [[nodiscard]] bool may_reach_gpu_memory() const override;
  [[nodiscard]] bool register_gpu_memory(std::span<std::byte> memory, const GpuCopy& copy) override;

  bool advance(TransportRequest& request) override;
  [[nodiscard]] bool has_message(int peer, int number) const override;
  bool progress() override;
  void flush(const std::function<bool(int)>& is_worth_waiting) override;

  [[nodiscard]] std::optional<std::string> connection_error(int peer) const override;
  [[nodiscard]] bool has_heard(int peer) const override;
  [[nodiscard]] Clock::time_point last_received() const override {
    return Clock::time_point{std::chrono::nanoseconds{last_bytes_at.load()}};
  }
  [[nodiscard]] InboundState inbound_state(int peer) const override;
  [[nodiscard]] bool has_stopped_listening() const override {
    return shared_->has_stopped_listening();
  }

 private:
  /// A sender waits while this much has not been taken, which bounds what piles up at a receiver.
  static constexpr std::uint64_t most_untaken = 16;

  /// One direction of a channel.
  struct ChannelDirection {
    TransportRequest* request = nullptr;
    /// The weight of the earlier messages.
    std::uint64_t position = 0;
    bool started = false;
    /// When a receive first found its message missing, or 0.
    std::int64_t waiting_since = 0;
    UcxOperation data{};
    std::optional<UcxOperation> trailer{};
  };

  struct UcxChannel {
    ChannelDirection out, in;
    OutgoingEnvelope* envelope = nullptr;
    /// The weight of the messages that have been started, and of those that the peer has taken.
    std::uint64_t sent = 0;
    std::uint64_t taken_by_peer = 0;
    /// What `sent` was after the latest message that was not short.
    std::uint64_t long_until = 0;
    /// The `in.position` that the peer knows.
    std::uint64_t acknowledged = 0;
    /// By position, modulo their number.
    std::array<std::optional<ArrivedMessage>, most_untaken> arrived{};
    int arrived_count = 0;
    std::byte arrived_trailer{};
  };

  struct UcxPeer {
    UcxAddress address;
    /// What its connection's `envelopes` was after this transport's latest.
    std::uint64_t last_envelope = 0;
    /// Whether the socket may hold what other transports have sent since this one's latest message.
    bool follows_others = false;
    /// Null until they are used.
    std::array<std::unique_ptr<UcxChannel>, network_channels> channels;
    /// The weight, on all channels.
    std::uint64_t untaken = 0;
    int channels_with_long_untaken = 0;
    bool is_heard = false;
    TransitTimer timer;
  };

  /// What went wrong, or an empty text.
  std::string try_gpu_memory(std::span<std::byte> memory, const GpuCopy& copy);
  void add_registration(const UcxRegistration& registration);
  // The rest needs the worker's lock.
  std::span<std::byte> allocate_with_lock(std::size_t bytes);
  void add_envelopes();
  UcxConnection& connection_to(int peer);
  /// Whether a short send to `rank` is sure to find room in the socket.
  bool socket_has_room(int rank);
  UcxChannel& channel_of(std::size_t peer, std::size_t number);
  [[nodiscard]] std::uint64_t enclosed_bytes(const MessageHeader& header) const;
  [[nodiscard]] bool has_trailer(const MessageHeader& header) const {
    return uses_rdma() && header.bytes > most_copied_bytes;
  }
  /// That of data which travels apart. The trailer has the next.
  [[nodiscard]] std::uint64_t tag_of(int source, const TransportRequest& request,
                                     std::uint64_t position) const;
  /// Starts to send an envelope, which is made up to `least_bytes`.
  OutgoingEnvelope* send_envelope(UcxChannel& channel, const TransportRequest& request,
                                  std::uint64_t position, const MessageHeader& header,
                                  std::size_t least_bytes);
  /// If UCX has done with the envelope, it becomes a spare one.
  bool retire(OutgoingEnvelope* outgoing);
  void start_send(UcxChannel& channel, const TransportRequest& request);
  bool send(UcxChannel& channel, const TransportRequest& request);
  bool receive(UcxChannel& channel, TransportRequest& request);
  void give_credit(UcxChannel& channel, const TransportRequest& request);
  static void take_credit(UcxPeer& peer, UcxChannel& channel, std::uint64_t taken);
  ArrivedMessage* on_envelope(const UcxEnvelope& envelope) override;

  const Ucx& ucx_;
  UcxDevices devices_;
  int rank_;
  std::uint64_t token_;
  std::vector<UcxPeer> peers_;
  /// By rank, and null until they are used.
  std::vector<UcxConnection*> connections_;
  std::vector<std::unique_ptr<void, void (*)(void*)>> allocations_;
  std::deque<OutgoingEnvelope> envelopes_;
  std::vector<OutgoingEnvelope*> spare_envelopes_;
  /// Those that are being sent.
  std::vector<OutgoingEnvelope*> credits_;
  /// Declared after the memory that it uses, so that it is destroyed first.
  std::shared_ptr<UcxSharedWorker> shared_;
};

}  // namespace allfold::transport
