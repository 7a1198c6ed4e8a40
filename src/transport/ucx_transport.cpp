// The transport over UCX. Every message has an envelope. A long message's data travels apart,
// straight into the receiver's buffer, under a tag that is a hash of its header. So it can only
// land in a receive that expects exactly that message.
//
// Flow control is by credit. Each message has a weight, a channel's position is the weight of its
// messages so far, and every envelope says how far its sender has read the opposite direction.
#include <algorithm>
#include <bit>
#include <list>
#include <utility>

#include "bootstrap/connection.hpp"
#include "bootstrap/identity.hpp"
#include "transport/transport.hpp"
#include "transport/ucx_envelope.hpp"
#include "transport/ucx_worker.hpp"
#include "util/bytes.hpp"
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
        has_heard_(bootstrap.size()),
        worker_(ucx, devices),
        listening_(worker_.receive(rank_, token_, inbox_)) {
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

  [[nodiscard]] bool has_heard(int peer) const override { return has_heard_[peer]; }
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
    bool moved = worker_.progress();
    std::erase_if(credits_, [&](OutgoingEnvelope& outgoing) {
      return worker_.has_ended(outgoing.operation) || outgoing.operation.failed;
    });
    for (std::size_t bytes = 0; worker_.has_ended(listening_, &bytes) || listening_.failed;
         moved = true) {
      if (!listening_.failed) on_envelope(std::span{inbox_}.first(bytes));
      listening_ = worker_.receive(rank_, token_, inbox_);
      if (listening_.failed) break;
    }
    return moved;
  }

  bool advance(TransportRequest& request) override {
    UcxChannel& channel = channels_[{request.peer, request.channel}];
    ChannelDirection& direction = request.sends ? channel.out : channel.in;
    if (direction.request == nullptr) direction.request = &request;
    if (direction.request != &request) return false;
    request.done = request.sends ? send(channel, request) : receive(channel, request);
    if (request.done) direction = {.position = direction.position + weight_of(request.header)};
    if (request.done && channel.in.position - channel.acknowledged >= most_untaken / 2)
      give_credit(channel, request);
    return request.done || request.unexpected;
  }

  [[nodiscard]] bool has_message(int peer, int number) const override {
    const auto found = channels_.find({peer, number});
    return found != channels_.end() && !found->second.arrived.empty();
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

  /// An envelope that is being sent.
  struct OutgoingEnvelope {
    std::vector<std::byte> bytes;
    UcxOperation operation;
  };

  struct ArrivedMessage {
    MessageHeader header;
    std::vector<std::byte> data;
  };

  struct UcxChannel {
    ChannelDirection out, in;
    OutgoingEnvelope envelope;
    std::uint64_t taken_by_peer = 0;
    /// The `out.position` after the latest message that was not short.
    std::uint64_t long_until = 0;
    /// The `in.position` that the peer knows.
    std::uint64_t acknowledged = 0;
    std::map<std::uint64_t, ArrivedMessage> arrived;
  };

  [[nodiscard]] std::uint64_t tag_of(int source, const TransportRequest& request,
                                     std::uint64_t position) const {
    std::uint64_t tag = mix_into(mix_into(mix_into(token_, source), request.channel), position);
    for (const auto word :
         std::bit_cast<std::array<std::uint64_t, sizeof(MessageHeader) / 8>>(request.header))
      tag = mix_into(tag, word);
    return tag;
  }

  /// Whether the peer has taken nearly all that it was sent.
  [[nodiscard]] bool socket_has_room(int peer) const {
    std::uint64_t untaken = 0;
    for (auto entry = channels_.lower_bound({peer, 0});
         entry != channels_.end() && entry->first.first == peer; ++entry) {
      const UcxChannel& channel = entry->second;
      if (channel.taken_by_peer < channel.long_until) return false;
      untaken += channel.out.position - channel.taken_by_peer;
    }
    return untaken < most_short_untaken;
  }

  void send_envelope(UcxChannel& channel, OutgoingEnvelope& outgoing,
                     const TransportRequest& request, std::uint64_t position,
                     const MessageHeader& header) {
    channel.acknowledged = channel.in.position;
    const UcxEnvelope envelope{static_cast<std::uint32_t>(rank_),
                               static_cast<std::uint32_t>(request.channel), position,
                               channel.acknowledged, header};
    outgoing.bytes.clear();
    put(outgoing.bytes, envelope);
    put_items(outgoing.bytes, std::span{request.data, envelope.enclosed()});
    if (position != UcxEnvelope::credit_only) {
      const bool is_short = sizeof envelope + header.bytes < UcxEnvelope::padded_bytes;
      if (!is_short) channel.long_until = position + weight_of(header);
      if (is_short && !socket_has_room(request.peer))
        outgoing.bytes.resize(UcxEnvelope::padded_bytes);
    }
    outgoing.operation = worker_.send(request.peer, token_, outgoing.bytes);
  }

  bool send(UcxChannel& channel, const TransportRequest& request) {
    ChannelDirection& direction = channel.out;
    if (!direction.started) {
      if (direction.position >= channel.taken_by_peer + most_untaken) return false;
      direction.started = true;
      send_envelope(channel, channel.envelope, request, direction.position, request.header);
      if (request.header.bytes > UcxEnvelope::most_enclosed)
        direction.data = worker_.send(request.peer, tag_of(rank_, request, direction.position),
                                      {request.data, request.header.bytes});
    }
    return worker_.has_ended(channel.envelope.operation) && worker_.has_ended(direction.data);
  }

  bool receive(UcxChannel& channel, TransportRequest& request) {
    ChannelDirection& direction = channel.in;
    const bool enclosed = request.header.bytes <= UcxEnvelope::most_enclosed;
    // UCX is about to accept a connection, and the program may have closed a standard descriptor
    // since set-up, whose number the socket would take.
    if (!direction.started && !has_heard_[request.peer]) keep_standard_descriptors_taken();
    if (!std::exchange(direction.started, true) && !enclosed)
      direction.data =
          worker_.receive(request.peer, tag_of(request.peer, request, direction.position),
                          {request.data, request.header.bytes});
    const auto next = channel.arrived.find(direction.position);
    if (next == channel.arrived.end()) return false;
    if (next->second.header != request.header) request.unexpected = next->second.header;
    if (request.unexpected || !worker_.has_ended(direction.data)) return false;
    std::ranges::copy(next->second.data, request.data);
    channel.arrived.erase(next);
    return true;
  }

  void give_credit(UcxChannel& channel, const TransportRequest& request) {
    send_envelope(channel, credits_.emplace_back(), request, UcxEnvelope::credit_only, {});
  }

  void on_envelope(std::span<const std::byte> message) {
    const auto envelope = read_envelope(message, has_heard_.size());
    if (!envelope) return;
    has_heard_[envelope->source] = true;
    UcxChannel& channel = channels_[{envelope->source, envelope->channel}];
    channel.taken_by_peer = std::max(channel.taken_by_peer, envelope->taken);
    if (envelope->position - channel.in.position >= most_untaken ||
        envelope->position == UcxEnvelope::credit_only)
      return;
    const auto data = message.subspan(sizeof(UcxEnvelope), envelope->enclosed());
    channel.arrived.emplace(envelope->position,
                            ArrivedMessage{envelope->header, {data.begin(), data.end()}});
  }

  int rank_;
  /// The envelopes' tag, which only the communicator's ranks know.
  std::uint64_t token_;
  std::array<std::byte, sizeof(UcxEnvelope) + UcxEnvelope::most_enclosed> inbox_{};
  /// By peer and channel number, for those that have been used.
  std::map<std::pair<int, int>, UcxChannel> channels_;
  std::list<OutgoingEnvelope> credits_;
  /// By peer.
  std::vector<bool> has_heard_;
  /// Declared after the memory that it uses, so that it is destroyed first.
  UcxWorker worker_;
  UcxOperation listening_;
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
