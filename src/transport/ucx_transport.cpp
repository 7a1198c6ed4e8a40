#include "transport/ucx_transport.hpp"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <thread>
#include <utility>

#include "allfold/error.hpp"
#include "transport/self_test.hpp"
#include "util/math.hpp"
#include "util/standard_descriptors.hpp"
#include "util/text.hpp"

namespace allfold::transport {
namespace {

/// A socket has room for this many short messages, however small its buffer.
constexpr std::uint64_t most_short_untaken = 3;
static_assert(UcxEnvelope::padded_bytes > zero_copy_bytes);

std::uint64_t weight_of(const MessageHeader& header) { return 1 + header.bytes / (64 << 10); }

}  // namespace

UcxTransport::UcxTransport(const Ucx& ucx, UcxDevices devices,
                           std::shared_ptr<UcxSharedWorker> shared, int rank, int ranks,
                           std::uint64_t token)
    : ucx_(ucx),
      devices_(std::move(devices)),
      rank_(rank),
      token_(token),
      peers_(ranks),
      connections_(ranks),
      shared_(std::move(shared)) {
  const auto lock = shared_->lock();
  add_envelopes();
  shared_->add(mix_into(token_, rank_), *this);
}

UcxTransport::~UcxTransport() {
  if (devices_.is_rdma) {
    shared_.reset();
    return;
  }
  auto lock = shared_->lock();
  shared_->remove(mix_into(token_, rank_), connections_, lock);
}

std::vector<std::byte> UcxTransport::address() const {
  const UcxAddress& own = shared_->address();
  std::vector<std::byte> bytes;
  put(bytes, own.id, own.port);
  put_items(bytes, own.of_ucx);
  return bytes;
}

void UcxTransport::set_addresses(const std::vector<std::vector<std::byte>>& addresses) {
  const auto lock = shared_->lock();
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    ByteReader in(addresses[rank]);
    peers_[rank].address = {in.get<std::uint64_t>(), in.get<std::uint16_t>(),
                            in.get_rest<std::vector<std::byte>>(bootstrap::max_data_bytes)};
    if (peers_[rank].address.of_ucx.empty()) throw bootstrap::lost_in_set_up(rank);
  }
}

std::span<std::byte> UcxTransport::allocate(std::size_t bytes) {
  const auto lock = shared_->lock();
  return allocate_with_lock(bytes);
}

std::span<std::byte> UcxTransport::allocate_with_lock(std::size_t bytes) {
  // A forked child may lose registered pages, so they must hold nothing else.
  const auto page = static_cast<std::size_t>(getpagesize());
  bytes = round_up(bytes, page);
  void* first = allocations_.emplace_back(std::aligned_alloc(page, bytes), std::free).get();
  if (first == nullptr) throw std::bad_alloc();
  const std::span memory{static_cast<std::byte*>(first), bytes};
  UcxWorker& worker = shared_->worker();
  if (uses_rdma()) worker.add(worker.register_memory(memory, UCS_MEMORY_TYPE_HOST));
  return memory;
}

// Their number doubles, so the registrations grow only with the sends that are under way at once.
void UcxTransport::add_envelopes() {
  constexpr std::size_t bytes = round_up(sizeof(UcxEnvelope) + most_copied_bytes, 64);
  const std::size_t count = std::max<std::size_t>(envelopes_.size(), network_channels);
  const std::span<std::byte> memory = allocate_with_lock(count * bytes);
  for (std::size_t index = 0; index < count; ++index) {
    envelopes_.push_back({memory.subspan(index * bytes, bytes)});
    spare_envelopes_.push_back(&envelopes_.back());
  }
}

void UcxTransport::add_registration(const UcxRegistration& registration) {
  const auto lock = shared_->lock();
  shared_->worker().add(registration);
}

void UcxTransport::register_memory(std::span<std::byte> memory) {
  if (!uses_rdma() || memory.empty()) return;
  try {
    add_registration(shared_->worker().register_memory(memory, UCS_MEMORY_TYPE_HOST));
  } catch (const ResourceError& error) {
    log_once(LogLevel::warn, concat(error.what(),
                                    ", so it registers each message, which is slow; "
                                    "`ulimit -l` may be too low"));
  }
}

bool UcxTransport::may_reach_gpu_memory() const {
  return devices_.reaches_gpus && ucx_.knows_gpu_memory(ucx_.context(devices_));
}

bool UcxTransport::register_gpu_memory(std::span<std::byte> memory, const GpuCopy& copy) {
  if (!may_reach_gpu_memory() || memory.size() < self_test_bytes) return false;
  // The self-test overwrites both ends.
  const std::array ends{memory.first(self_test_bytes), memory.last(self_test_bytes)};
  std::vector<std::byte> saved(ends.size() * self_test_bytes);
  for (std::size_t end = 0; end < ends.size(); ++end)
    copy(&saved[end * self_test_bytes], ends[end].data(), self_test_bytes);
  const std::string problem = try_gpu_memory(memory, copy);
  for (std::size_t end = 0; end < ends.size(); ++end)
    copy(ends[end].data(), &saved[end * self_test_bytes], self_test_bytes);
  log_once(LogLevel::info, problem.empty() ? "the NIC reads and writes GPU memory"
                                           : "GPU data passes through pinned memory: " + problem);
  return problem.empty();
}

std::string UcxTransport::try_gpu_memory(std::span<std::byte> memory, const GpuCopy& copy) {
  try {
    const auto registration = shared_->worker().register_memory(memory, UCS_MEMORY_TYPE_CUDA);
    // A transfer that hangs ends only with its transport, so the test has one of its own.
    UcxTransport trial(ucx_, devices_, std::make_shared<UcxSharedWorker>(ucx_, devices_), 0, 1,
                       token_);
    trial.set_addresses({trial.address()});
    trial.add_registration(registration);
    std::string problem = test_gpu_memory(trial, memory, trial.allocate(self_test_bytes), copy);
    if (problem.empty()) add_registration(registration);
    return problem;
  } catch (const ResourceError& error) {
    return error.what();
  }
}

UcxConnection& UcxTransport::connection_to(int peer) {
  UcxConnection*& connection = connections_[peer];
  if (connection == nullptr) connection = &shared_->take_connection(peers_[peer].address);
  return *connection;
}

// It has if the peer has taken nearly all that it was sent.
bool UcxTransport::socket_has_room(int rank) {
  UcxPeer& peer = peers_[rank];
  peer.follows_others |= connection_to(rank).envelopes != peer.last_envelope;
  return !peer.follows_others && peer.channels_with_long_untaken == 0 &&
         peer.untaken < most_short_untaken;
}

bool UcxTransport::progress() {
  bool moved = false;
  if (const auto lock = shared_->try_lock()) {
    // Over RDMA the worker is its own, and long data passes no inbox.
    moved = shared_->poll() && uses_rdma();
    if (moved) note_bytes();
    std::erase_if(credits_, [&](OutgoingEnvelope* credit) { return retire(credit); });
    if (failure) std::rethrow_exception(failure);
  }
  return (has_news.load(std::memory_order_relaxed) && has_news.exchange(false)) || moved;
}

void UcxTransport::flush(const std::function<bool(int)>& is_worth_waiting) {
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (connections_[rank] != nullptr) ranks.push_back(rank);
  }
  const auto is_done = [&](int rank) {
    if (!is_worth_waiting(rank)) return true;
    const auto lock = shared_->lock();
    return shared_->has_flushed(*connections_[rank], peers_[rank].last_envelope);
  };
  for (std::erase_if(ranks, is_done); !ranks.empty(); std::erase_if(ranks, is_done)) {
    auto lock = shared_->lock();
    const bool moved = shared_->poll();
    lock.unlock();
    if (!moved) std::this_thread::sleep_for(std::chrono::microseconds{50});
  }
}

std::optional<std::string> UcxTransport::connection_error(int peer) const {
  const auto lock = shared_->lock();
  if (connections_[peer] == nullptr) return std::nullopt;
  return shared_->worker().connection_error(connections_[peer]->peer);
}

bool UcxTransport::has_heard(int peer) const {
  const auto lock = shared_->lock();
  return shared_->has_heard(peers_[peer].address);
}

InboundState UcxTransport::inbound_state(int peer) const {
  const auto lock = shared_->lock();
  return shared_->inbound_state(peers_[peer].address);
}

bool UcxTransport::advance(TransportRequest& request) {
  const auto lock = shared_->lock();
  UcxChannel& channel = channel_of(request.peer, request.channel);
  ChannelDirection& direction = request.sends ? channel.out : channel.in;
  if (direction.request == nullptr) direction.request = &request;
  if (direction.request != &request) return false;
  request.done = request.sends ? send(channel, request) : receive(channel, request);
  if (!request.done) {
    if (!request.sends && direction.waiting_since == 0) direction.waiting_since = now_nanoseconds();
    return request.unexpected.has_value();
  }
  direction = {.position = direction.position + weight_of(request.header)};
  if (channel.in.position - channel.acknowledged >= most_untaken / 2) give_credit(channel, request);
  return true;
}

bool UcxTransport::has_message(int peer, int number) const {
  const auto lock = shared_->lock();
  const std::unique_ptr<UcxChannel>& channel = peers_[peer].channels[number];
  return channel && channel->arrived_count > 0;
}

UcxTransport::UcxChannel& UcxTransport::channel_of(std::size_t peer, std::size_t number) {
  std::unique_ptr<UcxChannel>& channel = peers_[peer].channels[number];
  if (!channel) channel = std::make_unique<UcxChannel>();
  return *channel;
}

std::uint64_t UcxTransport::enclosed_bytes(const MessageHeader& header) const {
  // Over RDMA an envelope must stay too short for a rendezvous.
  return uses_rdma() && header.bytes > most_copied_bytes - sizeof(UcxEnvelope) ? 0 : header.bytes;
}

std::uint64_t UcxTransport::tag_of(int source, const TransportRequest& request,
                                   std::uint64_t position) const {
  std::uint64_t tag = mix_into(mix_into(mix_into(token_, source), request.channel), position);
  for (const auto word :
       std::bit_cast<std::array<std::uint64_t, sizeof(MessageHeader) / 8>>(request.header))
    tag = mix_into(tag, word);
  return tag;
}

OutgoingEnvelope* UcxTransport::send_envelope(UcxChannel& channel, const TransportRequest& request,
                                              std::uint64_t position, const MessageHeader& header,
                                              std::size_t least_bytes) {
  if (spare_envelopes_.empty()) add_envelopes();
  OutgoingEnvelope& outgoing = *spare_envelopes_.back();
  spare_envelopes_.pop_back();
  UcxPeer& peer = peers_[request.peer];
  channel.acknowledged = channel.in.position;
  const UcxEnvelope envelope{mix_into(token_, request.peer),
                             shared_->address().id,
                             static_cast<std::uint32_t>(rank_),
                             static_cast<std::uint16_t>(request.channel),
                             0,
                             position,
                             channel.acknowledged,
                             enclosed_bytes(header),
                             header,
                             peer.timer.send(now_nanoseconds())};
  std::memcpy(outgoing.bytes.data(), &envelope, sizeof envelope);
  if (envelope.enclosed > most_copied_bytes) {
    outgoing.parts = {{{outgoing.bytes.data(), sizeof envelope}, {request.data, header.bytes}}};
  } else {
    const std::span message =
        outgoing.bytes.first(std::max(sizeof envelope + envelope.enclosed, least_bytes));
    std::fill(std::copy_n(request.data, envelope.enclosed, message.begin() + sizeof envelope),
              message.end(), std::byte{});
    outgoing.parts = {{{message.data(), message.size()}, {}}};
  }
  outgoing.client = this;
  UcxConnection& connection = connection_to(request.peer);
  shared_->send(connection, request.peer, outgoing);
  peer.last_envelope = connection.envelopes;
  return &outgoing;
}

bool UcxTransport::retire(OutgoingEnvelope* outgoing) {
  if (!shared_->has_done_with(*outgoing)) return false;
  spare_envelopes_.push_back(outgoing);
  return true;
}

void UcxTransport::start_send(UcxChannel& channel, const TransportRequest& request) {
  UcxPeer& peer = peers_[request.peer];
  const MessageHeader& header = request.header;
  if (enclosed_bytes(header) > UcxEnvelope::most_enclosed) {
    throw ResourceError(concat("a transfer of ", format_bytes(header.bytes), " is longer than the ",
                               format_bytes(UcxEnvelope::most_enclosed), " that TCP allows"));
  }
  const bool is_short = sizeof(UcxEnvelope) + header.bytes < UcxEnvelope::padded_bytes;
  const bool is_padded = !uses_rdma() && !socket_has_room(request.peer);
  channel.envelope = send_envelope(channel, request, channel.sent, header,
                                   is_padded ? UcxEnvelope::padded_bytes : 0);
  if (enclosed_bytes(header) != header.bytes)
    channel.out.data = shared_->worker().send(connection_to(request.peer).peer,
                                              tag_of(rank_, request, channel.sent),
                                              std::span{request.data, header.bytes});
  channel.sent += weight_of(header);
  peer.untaken += weight_of(header);
  // Once it has been taken, so has all that other transports have sent before it.
  if (!std::exchange(peer.follows_others, false) && is_short) return;
  if (channel.taken_by_peer >= channel.long_until) ++peer.channels_with_long_untaken;
  channel.long_until = channel.sent;
}

bool UcxTransport::send(UcxChannel& channel, const TransportRequest& request) {
  UcxWorker& worker = shared_->worker();
  ChannelDirection& direction = channel.out;
  if (!direction.started) {
    if (direction.position >= channel.taken_by_peer + most_untaken) return false;
    start_send(channel, request);
    direction.started = true;
  }
  if (!shared_->has_done_with(*channel.envelope) || channel.envelope->operation.failed ||
      !worker.has_ended(direction.data))
    return false;
  if (has_trailer(request.header) && !direction.trailer)
    direction.trailer = worker.send(connection_to(request.peer).peer,
                                    tag_of(rank_, request, direction.position) + 1,
                                    channel.envelope->bytes.first(1));
  return (!direction.trailer || worker.has_ended(*direction.trailer)) && retire(channel.envelope);
}

bool UcxTransport::receive(UcxChannel& channel, TransportRequest& request) {
  UcxWorker& worker = shared_->worker();
  ChannelDirection& direction = channel.in;
  const std::uint64_t enclosed = enclosed_bytes(request.header);
  if (!std::exchange(direction.started, true)) {
    // UCX is about to accept a connection, and the program may have closed a standard descriptor
    // since set-up, whose number the socket would take.
    if (!peers_[request.peer].is_heard) keep_standard_descriptors_taken();
    if (enclosed != request.header.bytes) {
      const std::uint64_t tag = tag_of(request.peer, request, direction.position);
      direction.data = worker.receive(connection_to(request.peer).peer, tag,
                                      std::span{request.data, request.header.bytes});
      if (has_trailer(request.header))
        direction.trailer = worker.receive(connection_to(request.peer).peer, tag + 1,
                                           std::span{&channel.arrived_trailer, 1});
    }
  }
  std::optional<ArrivedMessage>& next = channel.arrived[direction.position % most_untaken];
  if (!next) return false;
  if (next->header != request.header) {
    request.unexpected = next->header;
    return false;
  }
  shared_->inbox().deliver_to(*next, request.data);
  if (next->received < enclosed || !worker.has_ended(direction.data)) return false;
  if (direction.trailer && !worker.has_ended(*direction.trailer)) return false;
  if (direction.waiting_since != 0)
    request.transit = next->sent.until(direction.waiting_since, shared_->last_empty_poll());
  next.reset();
  --channel.arrived_count;
  return true;
}

void UcxTransport::give_credit(UcxChannel& channel, const TransportRequest& request) {
  // A copy in UCX would be lost if another transport closed the connection.
  const bool is_padded = !uses_rdma() && !socket_has_room(request.peer);
  OutgoingEnvelope* credit = send_envelope(channel, request, UcxEnvelope::credit_only, {},
                                           is_padded ? UcxEnvelope::padded_bytes : 0);
  if (!retire(credit)) credits_.push_back(credit);
}

void UcxTransport::take_credit(UcxPeer& peer, UcxChannel& channel, std::uint64_t taken) {
  if (taken <= channel.taken_by_peer || taken > channel.sent) return;
  if (channel.taken_by_peer < channel.long_until && taken >= channel.long_until)
    --peer.channels_with_long_untaken;
  peer.untaken -= taken - std::exchange(channel.taken_by_peer, taken);
}

ArrivedMessage* UcxTransport::on_envelope(const UcxEnvelope& envelope) {
  if (envelope.source >= peers_.size()) return nullptr;
  UcxPeer& peer = peers_[envelope.source];
  UcxChannel& channel = channel_of(envelope.source, envelope.channel);
  peer.is_heard = true;
  peer.timer.receive(envelope.sent, shared_->last_empty_poll(), now_nanoseconds());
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
  message = ArrivedMessage{this, envelope.header, envelope.enclosed,
                           is_awaited ? request->data : nullptr};
  message->sent = envelope.sent;
  return &*message;
}

}  // namespace allfold::transport
