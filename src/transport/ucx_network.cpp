// Channels over UCX. Every parcel has an envelope. A long one's data travels apart, straight into
// its place, under a tag that only a receiver who expects exactly that parcel arrives at.
#include <algorithm>
#include <bit>
#include <list>
#include <utility>

#include "bootstrap/connection.hpp"
#include "transport/envelope.hpp"
#include "transport/inbound.hpp"
#include "transport/network.hpp"
#include "transport/ucx_worker.hpp"
#include "util/math.hpp"
#include "util/standard_descriptors.hpp"
#include "util/text.hpp"

namespace allfold::transport {
namespace {

/// A sender waits while this much has not been taken, which bounds what piles up at a receiver.
constexpr std::uint64_t most_untaken = 16;

/// A socket has room for this many short parcels, however small its buffer.
constexpr std::uint64_t most_short_untaken = 3;
static_assert(Envelope::padded_bytes > zero_copy_bytes);

std::uint64_t weight_of(const Stamp& stamp) { return 1 + stamp.bytes / (64 << 10); }

class UcxNetwork final : public Network {
 public:
  UcxNetwork(const Ucx& ucx, int rank, std::uint64_t token, const bootstrap::Devices& devices)
      : rank_(rank),
        token_(token),
        worker_(ucx, devices),
        listening_(worker_.receive(rank, token, inbox_)) {}

  [[nodiscard]] Contact contact() const override { return worker_.address(); }
  void introduce(std::vector<Contact> contacts) override {
    has_heard_.resize(contacts.size());
    worker_.introduce(std::move(contacts));
  }
  void flush(const std::function<bool(int)>& is_worth_waiting) override {
    worker_.flush(is_worth_waiting);
  }
  [[nodiscard]] std::optional<std::string> breakdown(int peer) const override {
    return worker_.breakdown(peer);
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
    std::erase_if(credits_, [&](Letter& letter) {
      return worker_.has_ended(letter.operation) || letter.operation.failed;
    });
    for (std::size_t bytes = 0; worker_.has_ended(listening_, &bytes) || listening_.failed;
         moved = true) {
      if (!listening_.failed) arrive(std::span{inbox_}.first(bytes));
      listening_ = worker_.receive(rank_, token_, inbox_);
      if (listening_.failed) break;
    }
    return moved;
  }

  bool advance(Parcel& parcel) override {
    Channel& channel = channels_[{parcel.peer, parcel.lane}];
    Way& way = parcel.sends ? channel.out : channel.in;
    if (way.parcel == nullptr) way.parcel = &parcel;
    if (way.parcel != &parcel) return false;
    parcel.done = parcel.sends ? send(channel, parcel) : receive(channel, parcel);
    if (parcel.done) way = {.position = way.position + weight_of(parcel.stamp)};
    if (parcel.done && channel.in.position - channel.told >= most_untaken / 2)
      give_credit(channel, parcel);
    return parcel.done || parcel.unexpected;
  }

  [[nodiscard]] bool has_parcel(int peer, int lane) const override {
    const auto found = channels_.find({peer, lane});
    return found != channels_.end() && !found->second.arrived.empty();
  }

 private:
  /// One direction of a channel.
  struct Way {
    Parcel* parcel = nullptr;
    /// What the earlier parcels weigh.
    std::uint64_t position = 0;
    bool started = false;
    UcxWorker::Operation data{};
  };

  /// An envelope on its way out.
  struct Letter {
    std::vector<std::byte> bytes;
    UcxWorker::Operation operation;
  };

  struct Arrival {
    Stamp stamp;
    std::vector<std::byte> data;
  };

  struct Channel {
    Way out, in;
    Letter announcement;
    std::uint64_t taken_there = 0;
    /// The `out.position` after the latest parcel that was not short.
    std::uint64_t long_until = 0;
    /// The `in.position` that the peer knows.
    std::uint64_t told = 0;
    std::map<std::uint64_t, Arrival> arrived;
  };

  [[nodiscard]] std::uint64_t tag_of(int source, const Parcel& parcel,
                                     std::uint64_t position) const {
    std::uint64_t tag = mix_into(mix_into(mix_into(token_, source), parcel.lane), position);
    for (const auto word :
         std::bit_cast<std::array<std::uint64_t, sizeof(Stamp) / 8>>(parcel.stamp))
      tag = mix_into(tag, word);
    return tag;
  }

  /// Whether the peer has taken nearly all that it was sent.
  [[nodiscard]] bool socket_has_room(int peer) const {
    std::uint64_t untaken = 0;
    for (auto entry = channels_.lower_bound({peer, 0});
         entry != channels_.end() && entry->first.first == peer; ++entry) {
      const Channel& channel = entry->second;
      if (channel.taken_there < channel.long_until) return false;
      untaken += channel.out.position - channel.taken_there;
    }
    return untaken < most_short_untaken;
  }

  void post(Channel& channel, Letter& letter, const Parcel& parcel, std::uint64_t position,
            const Stamp& stamp) {
    channel.told = channel.in.position;
    const Envelope envelope{static_cast<std::uint32_t>(rank_),
                            static_cast<std::uint32_t>(parcel.lane), position, channel.told, stamp};
    const auto head = std::as_bytes(std::span{&envelope, 1});
    letter.bytes.assign(head.begin(), head.end());
    letter.bytes.insert(letter.bytes.end(), parcel.data, parcel.data + envelope.enclosed());
    if (position != Envelope::credit_only) {
      const bool is_short = sizeof envelope + stamp.bytes < Envelope::padded_bytes;
      if (!is_short) channel.long_until = position + weight_of(stamp);
      if (is_short && !socket_has_room(parcel.peer)) letter.bytes.resize(Envelope::padded_bytes);
    }
    letter.operation = worker_.send(parcel.peer, token_, letter.bytes);
  }

  bool send(Channel& channel, const Parcel& parcel) {
    Way& way = channel.out;
    if (!way.started) {
      if (way.position >= channel.taken_there + most_untaken) return false;
      way.started = true;
      post(channel, channel.announcement, parcel, way.position, parcel.stamp);
      if (parcel.stamp.bytes > Envelope::most_enclosed)
        way.data = worker_.send(parcel.peer, tag_of(rank_, parcel, way.position),
                                {parcel.data, parcel.stamp.bytes});
    }
    return worker_.has_ended(channel.announcement.operation) && worker_.has_ended(way.data);
  }

  bool receive(Channel& channel, Parcel& parcel) {
    Way& way = channel.in;
    const bool enclosed = parcel.stamp.bytes <= Envelope::most_enclosed;
    // UCX is about to accept a connection, and the program may have closed one since set-up.
    if (!way.started && !has_heard_[parcel.peer]) keep_standard_descriptors_taken();
    if (!std::exchange(way.started, true) && !enclosed)
      way.data = worker_.receive(parcel.peer, tag_of(parcel.peer, parcel, way.position),
                                 {parcel.data, parcel.stamp.bytes});
    const auto next = channel.arrived.find(way.position);
    if (next == channel.arrived.end()) return false;
    if (next->second.stamp != parcel.stamp) parcel.unexpected = next->second.stamp;
    if (parcel.unexpected || !worker_.has_ended(way.data)) return false;
    std::ranges::copy(next->second.data, parcel.data);
    channel.arrived.erase(next);
    return true;
  }

  void give_credit(Channel& channel, const Parcel& parcel) {
    post(channel, credits_.emplace_back(), parcel, Envelope::credit_only, {});
  }

  void arrive(std::span<const std::byte> message) {
    const auto envelope = read_envelope(message, worker_.ranks());
    if (!envelope) return;
    has_heard_[envelope->source] = true;
    Channel& channel = channels_[{envelope->source, envelope->lane}];
    channel.taken_there = std::max(channel.taken_there, envelope->taken);
    if (envelope->position - channel.in.position >= most_untaken ||
        envelope->position == Envelope::credit_only)
      return;
    const auto data = message.subspan(sizeof(Envelope), envelope->enclosed());
    channel.arrived.emplace(envelope->position,
                            Arrival{envelope->stamp, {data.begin(), data.end()}});
  }

  int rank_;
  /// The envelopes' tag, which only the communicator's ranks know.
  std::uint64_t token_;
  std::array<std::byte, sizeof(Envelope) + Envelope::most_enclosed> inbox_{};
  /// By peer and lane, for those that have been used.
  std::map<std::pair<int, int>, Channel> channels_;
  std::list<Letter> credits_;
  /// By peer.
  std::vector<bool> has_heard_;
  /// After the memory that it uses.
  UcxWorker worker_;
  UcxWorker::Operation listening_;
  Inbound inbound_{worker_.address()};
};

}  // namespace

std::unique_ptr<Network> make_network(int rank, std::uint64_t token,
                                      const bootstrap::Devices& devices, const Settings& settings) {
  // UCX aborts if they run out while it starts.
  constexpr int descriptors_to_start = 16;
  bootstrap::require_descriptors(descriptors_to_start,
                                 concat("find ", descriptors_to_start, " descriptors for UCX"));
  return std::make_unique<UcxNetwork>(load_ucx(settings), rank, token, devices);
}

}  // namespace allfold::transport
