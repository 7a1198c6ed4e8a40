// The transport over UCX. Every message has an envelope, which encloses all but long data. That
// travels apart, straight into the receiver's buffer, under a tag that is a hash of its header. So
// it can only land in a receive that expects exactly that message.
//
// Flow control is by credit. Each message has a weight, a channel's position is the weight of its
// messages so far, and every envelope says how far its sender has read the opposite direction.
#include <algorithm>
#include <bit>
#include <deque>
#include <utility>

#include "bootstrap/connection.hpp"
#include "bootstrap/identity.hpp"
#include "transport/transport.hpp"
#include "transport/ucx_inbox.hpp"
#include "transport/ucx_worker.hpp"
#include "util/math.hpp"
#include "util/standard_descriptors.hpp"
#include "util/text.hpp"

namespace allfold::transport {
namespace {

/// A sender waits while this much has not been taken, which bounds what piles up at a receiver.
constexpr std::uint64_t most_untaken = 16;

/// A socket has room for this many short messages, however small its buffer.
constexpr std::uint64_t most_short_untaken = 3;
static_assert(UcxEnvelope::padded_bytes > zero_copy_bytes);

std::uint64_t weight_of(const MessageHeader& header) { return 1 + header.bytes / (64 << 10); }

class UcxTransport final : public NetworkTransport {
 public:
  UcxTransport(const Ucx& ucx, bootstrap::Bootstrap& bootstrap, const bootstrap::Devices& devices)
      : rank_(bootstrap.rank()),
        token_(bootstrap::prove(bootstrap.id(), "token", 0)[0]),
        peers_(bootstrap.size()),
        inbox_(rank_, bootstrap.size(), token_,
               [this](const UcxEnvelope& envelope) { return on_envelope(envelope); }),
        worker_(ucx, devices, bootstrap.size()) {
    inbox_.post_receives(worker_);
    worker_.set_addresses(bootstrap.all_gather_lists(worker_.address()));
  }

  [[nodiscard]] const char* name() const override { return "UCX"; }
  [[nodiscard]] bool uses_rdma() const override { return false; }
  void register_memory(std::span<std::byte> /*memory*/) override {}
  [[nodiscard]] bool may_reach_gpu_memory() const override { return false; }
  [[nodiscard]] bool register_gpu_memory(std::span<std::byte> /*memory*/,
                                         const GpuCopy& /*copy*/) override {
    return false;
  }
  void flush(const std::function<bool(int)>& is_worth_waiting) override {
    worker_.flush(is_worth_waiting);
  }
  [[nodiscard]] std::optional<std::string> connection_error(int peer) const override {
    return worker_.connection_error(peer);
  }

  [[nodiscard]] bool has_heard(int peer) const override { return peers_[peer].is_heard; }
  [[nodiscard]] Clock::time_point last_received() const override {
    return Clock::time_point{std::chrono::nanoseconds{worker_.last_received()}};
  }
  [[nodiscard]] std::optional<int> inbound_connections() const override {
    return inbound_.connections();
  }
  [[nodiscard]] bool has_stopped_listening() const override {
    return inbound_.has_stopped_listening();
  }

  bool progress() override {
    const bool moved = worker_.progress();
    std::erase_if(credits_, [&](OutgoingEnvelope* credit) { return retire(credit); });
    if (moved) inbox_.post_receives(worker_);
    return moved;
  }

  bool advance(TransportRequest& request) override {
    UcxChannel& channel = channel_of(request.peer, request.channel);
    ChannelDirection& direction = request.sends ? channel.out : channel.in;
    if (direction.request == nullptr) direction.request = &request;
    if (direction.request != &request) return false;
    request.done = request.sends ? send(channel, request) : receive(channel, request);
    if (!request.done) return request.unexpected.has_value();
    direction = {.position = direction.position + weight_of(request.header)};
    if (channel.in.position - channel.acknowledged >= most_untaken / 2)
      give_credit(channel, request);
    return true;
  }

  [[nodiscard]] bool has_message(int peer, int number) const override {
    const std::unique_ptr<UcxChannel>& channel = peers_[peer].channels[number];
    return channel && channel->arrived_count > 0;
  }

 private:
  /// One direction of a channel.
  struct ChannelDirection {
    TransportRequest* request = nullptr;
    /// The weight of the earlier messages.
    std::uint64_t position = 0;
    bool started = false;
    UcxOperation data{};
  };

  /// An envelope that is being sent, with room for a copy of short data.
  struct OutgoingEnvelope {
    UcxOperation operation;
    std::array<ucp_dt_iov_t, 2> parts;
    std::array<std::byte, sizeof(UcxEnvelope) + most_copied_bytes> bytes;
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
  };

  struct UcxPeer {
    /// Whether the peer has taken nearly all that it was sent.
    [[nodiscard]] bool socket_has_room() const {
      return channels_with_long_untaken == 0 && untaken < most_short_untaken;
    }

    /// Null until they are used.
    std::array<std::unique_ptr<UcxChannel>, network_channels> channels;
    /// The weight, on all channels.
    std::uint64_t untaken = 0;
    int channels_with_long_untaken = 0;
    bool is_heard = false;
  };

  UcxChannel& channel_of(std::size_t peer, std::size_t number) {
    std::unique_ptr<UcxChannel>& channel = peers_[peer].channels[number];
    if (!channel) channel = std::make_unique<UcxChannel>();
    return *channel;
  }

  [[nodiscard]] static std::uint64_t enclosed_bytes(const MessageHeader& header) {
    return header.bytes <= UcxEnvelope::most_enclosed ? header.bytes : 0;
  }

  [[nodiscard]] std::uint64_t tag_of(int source, const TransportRequest& request,
                                     std::uint64_t position) const {
    std::uint64_t tag = mix_into(mix_into(mix_into(token_, source), request.channel), position);
    for (const auto word :
         std::bit_cast<std::array<std::uint64_t, sizeof(MessageHeader) / 8>>(request.header))
      tag = mix_into(tag, word);
    return tag;
  }

  /// Starts to send an envelope, which is made up to `least_bytes`.
  OutgoingEnvelope* send_envelope(UcxChannel& channel, const TransportRequest& request,
                                  std::uint64_t position, const MessageHeader& header,
                                  std::size_t least_bytes) {
    if (spare_envelopes_.empty()) spare_envelopes_.push_back(&envelopes_.emplace_back());
    OutgoingEnvelope& outgoing = *spare_envelopes_.back();
    spare_envelopes_.pop_back();
    channel.acknowledged = channel.in.position;
    const UcxEnvelope envelope{static_cast<std::uint32_t>(rank_),
                               static_cast<std::uint32_t>(request.channel),
                               position,
                               channel.acknowledged,
                               enclosed_bytes(header),
                               header};
    std::memcpy(outgoing.bytes.data(), &envelope, sizeof envelope);
    if (envelope.enclosed > most_copied_bytes) {
      outgoing.parts = {{{outgoing.bytes.data(), sizeof envelope}, {request.data, header.bytes}}};
      outgoing.operation = worker_.send(request.peer, token_, outgoing.parts);
      return &outgoing;
    }
    const std::span message =
        std::span{outgoing.bytes}.first(std::max(sizeof envelope + envelope.enclosed, least_bytes));
    std::fill(std::copy_n(request.data, envelope.enclosed, message.begin() + sizeof envelope),
              message.end(), std::byte{});
    outgoing.operation = worker_.send(request.peer, token_, message);
    return &outgoing;
  }

  /// If UCX has done with the envelope, it becomes a spare one.
  bool retire(OutgoingEnvelope* outgoing) {
    if (!worker_.has_ended(outgoing->operation) && !outgoing->operation.failed) return false;
    spare_envelopes_.push_back(outgoing);
    return true;
  }

  void start_send(UcxChannel& channel, const TransportRequest& request) {
    UcxPeer& peer = peers_[request.peer];
    const MessageHeader& header = request.header;
    const bool is_short = sizeof(UcxEnvelope) + header.bytes < UcxEnvelope::padded_bytes;
    channel.envelope =
        send_envelope(channel, request, channel.sent, header,
                      is_short && !peer.socket_has_room() ? UcxEnvelope::padded_bytes : 0);
    if (enclosed_bytes(header) != header.bytes)
      channel.out.data = worker_.send(request.peer, tag_of(rank_, request, channel.sent),
                                      std::span{request.data, header.bytes});
    channel.sent += weight_of(header);
    peer.untaken += weight_of(header);
    if (is_short) return;
    if (channel.taken_by_peer >= channel.long_until) ++peer.channels_with_long_untaken;
    channel.long_until = channel.sent;
  }

  bool send(UcxChannel& channel, const TransportRequest& request) {
    ChannelDirection& direction = channel.out;
    if (!direction.started) {
      if (direction.position >= channel.taken_by_peer + most_untaken) return false;
      start_send(channel, request);
      direction.started = true;
    }
    return worker_.has_ended(channel.envelope->operation) && worker_.has_ended(direction.data) &&
           retire(channel.envelope);
  }

  bool receive(UcxChannel& channel, TransportRequest& request) {
    ChannelDirection& direction = channel.in;
    const std::uint64_t enclosed = enclosed_bytes(request.header);
    if (!std::exchange(direction.started, true)) {
      // UCX is about to accept a connection, and the program may have closed a standard descriptor
      // since set-up, whose number the socket would take.
      if (!peers_[request.peer].is_heard) keep_standard_descriptors_taken();
      if (enclosed != request.header.bytes)
        direction.data =
            worker_.receive(request.peer, tag_of(request.peer, request, direction.position),
                            std::span{request.data, request.header.bytes});
    }
    std::optional<ArrivedMessage>& next = channel.arrived[direction.position % most_untaken];
    if (!next) return false;
    if (next->header != request.header) {
      request.unexpected = next->header;
      return false;
    }
    inbox_.deliver_to(*next, request.data);
    if (next->received < enclosed || !worker_.has_ended(direction.data)) return false;
    next.reset();
    --channel.arrived_count;
    return true;
  }

  void give_credit(UcxChannel& channel, const TransportRequest& request) {
    OutgoingEnvelope* credit = send_envelope(channel, request, UcxEnvelope::credit_only, {}, 0);
    if (!retire(credit)) credits_.push_back(credit);
  }

  static void take_credit(UcxPeer& peer, UcxChannel& channel, std::uint64_t taken) {
    if (taken <= channel.taken_by_peer || taken > channel.sent) return;
    if (channel.taken_by_peer < channel.long_until && taken >= channel.long_until)
      --peer.channels_with_long_untaken;
    peer.untaken -= taken - std::exchange(channel.taken_by_peer, taken);
  }

  ArrivedMessage* on_envelope(const UcxEnvelope& envelope) {
    UcxPeer& peer = peers_[envelope.source];
    UcxChannel& channel = channel_of(envelope.source, envelope.channel);
    peer.is_heard = true;
    take_credit(peer, channel, envelope.taken);
    std::optional<ArrivedMessage>& message = channel.arrived[envelope.position % most_untaken];
    if (envelope.position == UcxEnvelope::credit_only ||
        envelope.position - channel.in.position >= most_untaken || message ||
        envelope.enclosed != enclosed_bytes(envelope.header))
      return nullptr;
    const TransportRequest* request = channel.in.request;
    const bool is_awaited = request != nullptr && envelope.position == channel.in.position &&
                            envelope.header == request->header;
    ++channel.arrived_count;
    message =
        ArrivedMessage{envelope.header, envelope.enclosed, is_awaited ? request->data : nullptr};
    return &*message;
  }

  int rank_;
  /// The envelopes' tag, which only the communicator's ranks know.
  std::uint64_t token_;
  std::vector<UcxPeer> peers_;
  std::deque<OutgoingEnvelope> envelopes_;
  std::vector<OutgoingEnvelope*> spare_envelopes_;
  /// Those that are being sent.
  std::vector<OutgoingEnvelope*> credits_;
  UcxInbox inbox_;
  /// Declared after the memory that it uses, so that it is destroyed first.
  UcxWorker worker_;
  InboundSockets inbound_{worker_.address()};
};

}  // namespace

std::unique_ptr<NetworkTransport> make_network_transport(bootstrap::Bootstrap& bootstrap,
                                                         const bootstrap::Address& address,
                                                         bool any_ipv4, const Settings& settings,
                                                         const std::string& /*gpu_bus_id*/) {
  const bootstrap::Devices devices = devices_of(address, any_ipv4, settings);
  // UCX aborts if they run out while it starts.
  constexpr int descriptors_to_start = 16;
  bootstrap::require_descriptors(descriptors_to_start,
                                 concat("find ", descriptors_to_start, " descriptors for UCX"));
  return std::make_unique<UcxTransport>(load_ucx(settings), bootstrap, devices);
}

}  // namespace allfold::transport
