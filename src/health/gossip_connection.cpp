#include "health/gossip_connection.hpp"

#include <algorithm>

#include "health/gossip_thread.hpp"
#include "util/process.hpp"
#include "util/text.hpp"

namespace allfold::health {
namespace {

using Ending = bootstrap::Connection::Ending;

bootstrap::Digest admission_proof(const UniqueId& id, std::uint64_t nonce) {
  return bootstrap::prove(id, "link admitted", nonce);
}

}  // namespace

UniqueId id_of_listener(std::uint64_t listener) {
  return bootstrap::id_for_wide_job(concat("gossip listener ", listener));
}

bootstrap::Digest name_of_client(const UniqueId& id) { return bootstrap::prove(id, "link to", 0); }

bootstrap::Digest request_proof(const UniqueId& id, std::uint64_t link, std::int64_t rank,
                                std::uint64_t challenge) {
  return bootstrap::prove(id, concat("link ", link, " from ", rank), challenge);
}

GossipLink::GossipLink(GossipClient& client, int rank, GossipConnection& connection,
                       const UniqueId& id)
    : rank(rank),
      client_(client),
      connection_(&connection),
      number_(++connection.last_link_),
      state_(LinkState::connecting),
      id_(id) {
  if (connection.challenge_) connection.request(*this);
  connection.links_[number_] = this;
}

GossipLink::GossipLink(GossipClient& client, GossipConnection& connection,
                       const LinkRequest& request)
    : rank(static_cast<int>(request.rank)),
      client_(client),
      connection_(&connection),
      number_(request.link),
      state_(LinkState::open) {
  connection.queue(LinkAdmission{number_, admission_proof(client.id, request.nonce)});
  connection.links_[number_] = this;
}

GossipLink::~GossipLink() {
  if (connection_ == nullptr) return;
  connection_->links_.erase(number_);
  try {
    if (connection_->challenge_) connection_->queue(LinkEnd{number_});
    // The process may be about to end, and no other link can be harmed.
    if (connection_->links_.empty()) connection_->release(SIZE_MAX);
  } catch (const std::exception&) {
    // The other end keeps its link until the connection closes.
  }
}

std::optional<Error> GossipLink::shortage() const {
  return connection_ != nullptr ? connection_->shortage_ : std::nullopt;
}

bool GossipLink::is_stalled() const {
  if (connection_ == nullptr) return false;
  return connection_->connector_ ? connection_->connector_->is_stalled()
                                 : connection_->connection_.look_for_silence();
}

bool GossipLink::is_up_to_date() const {
  return connection_ == nullptr || connection_->acknowledged_ >= queued_until_;
}

Seconds GossipLink::unread_for() const {
  return is_up_to_date() ? Seconds{} : Clock::now() - connection_->unread_since_;
}

bool GossipLink::has_room_to_spare() const {
  return connection_ != nullptr && connection_->held_.empty() &&
         queued_until_ < connection_->acknowledged_ + GossipConnection::most_unread / 8;
}

void GossipLink::add(std::span<const std::byte> message) {
  if (state_ != LinkState::open) return;
  if (batch_.size() + message.size() > GossipConnection::most_unread / 2) flush();
  // Once there is room, a message cannot be left half written.
  const std::size_t size = batch_.size() + sizeof(std::uint32_t) + message.size();
  if (size > batch_.capacity()) batch_.reserve(2 * size);
  put_list(batch_, message, message.size());
  ++batched_;
}

void GossipLink::flush() {
  if (state_ != LinkState::open || batch_.empty()) return;
  const std::size_t messages = std::exchange(batched_, 0);
  held_back_ += messages;
  connection_->queue(LinkData{number_, std::exchange(batch_, {})}, number_, messages);
  queued_until_ = connection_->queued_;
}

void GossipLink::send(const GossipMessage& message) {
  add(bootstrap::encode(message));
  flush();
}

std::optional<std::span<const std::byte>> GossipLink::receive() {
  if (taken_ < received_.size()) {
    ByteReader in(std::span{received_}.subspan(taken_));
    const auto length = in.get<std::uint32_t>();
    if (in.flaw() == nullptr && length <= in.unread().size()) {
      taken_ += sizeof length + length;
      return in.unread().first(length);
    }
    reject();
  }
  received_ = std::vector<std::byte>{};
  taken_ = 0;
  return std::nullopt;
}

void GossipLink::reject() {
  taken_ = received_.size();
  if (connection_ == nullptr) return;
  connection_->queue(LinkEnd{number_});
  end(LinkState::ended, Ending::closed);
}

void GossipLink::end(LinkState state, Ending ending) {
  std::exchange(connection_, nullptr)->links_.erase(number_);
  state_ = state;
  ending_ = ending;
  client_.schedule();
}

GossipConnection::GossipConnection(const GossipDestination& destination, Seconds patience)
    : destination_(destination), patience_(patience), spans_hosts_(!destination.is_on_this_host) {
  const UniqueId id = id_of_listener(destination.listener);
  connector_.emplace(id, bootstrap::hello_of(id, 1, 0, spans_hosts_ ? 1 : 0),
                     std::vector{destination.address}, destination.port, patience);
}

GossipConnection::GossipConnection(bootstrap::Connection accepted, const bootstrap::Hello& hello,
                                   FindClient find_client)
    : find_client_(std::move(find_client)),
      spans_hosts_(hello.host != 0),
      connection_(std::move(accepted)),
      challenge_(random_word()) {
  queue(bootstrap::Challenge{*challenge_});
}

// One that has stalled may time out before it next tries, even if the network is back.
bool GossipConnection::serves(const GossipDestination& destination, Seconds patience) {
  return destination_ == destination &&
         (connector_ ? patience_ == patience : connection_ && !connection_.look_for_silence());
}

// The end that has connected closes first, since only it knows that no request is on its way.
bool GossipConnection::is_unused(Clock::time_point now) const {
  constexpr Seconds time_for_request{5};
  return links_.empty() && (destination_ || !connection_ || now - last_used_ > time_for_request);
}

void GossipConnection::add_events(std::vector<pollfd>& events) const {
  if (connector_) connector_->add_events(events);
  if (connection_) events.push_back(connection_.event());
}

void GossipConnection::advance() noexcept {
  try {
    if (connector_) connect();
    if (connection_) read();
  } catch (...) {
    fail_clients();
  }
}

void GossipConnection::fail_clients() noexcept {
  for (const auto& [number, link] : links_) link->client_.fail(std::current_exception());
}

void GossipConnection::connect() {
  std::optional<bootstrap::Connection> made;
  try {
    made = connector_->advance();
  } catch (const ResourceError& error) {
    shortage_ = error;
  }
  if (made) {
    connection_ = std::move(*made);
    connection_.end_after_silence(destination_->silence);
    shortage_.reset();
  } else if (connector_->found_nobody()) {
    end_links(LinkState::found_nobody);
  } else if (connector_->found_silence()) {
    end_links(LinkState::found_silence);
  } else {
    return;
  }
  connector_.reset();
}

void GossipConnection::read() {
  while (const auto frame = connection_.receive_as<GossipFrame>()) {
    unanswered_heartbeats_ = 0;
    if (!std::holds_alternative<Acknowledgement>(*frame)) read_ += bootstrap::encode(*frame).size();
    std::visit([&](const auto& body) { handle(body); }, *frame);
  }
  if (!connection_) {
    end_links(connection_.ending() == Ending::silence ? LinkState::found_silence
                                                      : LinkState::interrupted);
  } else if (read_ > 0) {
    acknowledge();
  }
}

void GossipConnection::end_links(LinkState of_connecting) {
  while (!links_.empty()) {
    GossipLink& link = *links_.begin()->second;
    link.end(link.state_ == LinkState::open ? LinkState::ended : of_connecting,
             connection_.ending());
  }
}

GossipLink* GossipConnection::find(std::uint64_t link) const {
  const auto found = links_.find(link);
  return found == links_.end() ? nullptr : found->second;
}

void GossipConnection::request(GossipLink& link) {
  link.nonce_ = random_word();
  const int rank = link.client_.own_rank;
  queue(LinkRequest{link.number_, name_of_client(link.id_),
                    request_proof(link.id_, link.number_, rank, *challenge_), link.nonce_, rank});
}

void GossipConnection::handle(const bootstrap::Challenge& challenge) {
  if (challenge_) return;
  challenge_ = challenge.nonce;
  for (const auto& [number, link] : links_) request(*link);
}

void GossipConnection::handle(const LinkRequest& request) {
  // Numbers only rise, so no request is good twice.
  if (destination_ || request.link <= last_link_) return;
  last_link_ = request.link;
  GossipClient* client = find_client_(request.client);
  if (client != nullptr && request.rank >= 0 && request.rank < max_ranks &&
      request.proof == request_proof(client->id, request.link, request.rank, *challenge_)) {
    if (links_.empty()) connection_.end_after_silence(client->silence);
    client->admitted.emplace_back(*client, *this, request);
    return client->schedule();
  }
  // Refusals must not pile up for a stranger who reads none of them.
  if (held_.size() < most_unread) queue(LinkEnd{request.link});
}

void GossipConnection::handle(const LinkAdmission& admission) {
  GossipLink* link = find(admission.link);
  if (link == nullptr || link->state_ != LinkState::connecting) return;
  if (admission.proof != admission_proof(link->id_, link->nonce_))
    return link->end(LinkState::found_nobody, Ending::closed);
  link->state_ = LinkState::open;
  link->client_.schedule();
}

void GossipConnection::handle(const LinkData& data) {
  GossipLink* link = find(data.link);
  if (link == nullptr || link->state_ != LinkState::open) return;
  link->has_spoken = true;
  put_items(link->received_, data.messages);
  link->client_.schedule();
}

void GossipConnection::handle(const LinkEnd& end) {
  GossipLink* link = find(end.link);
  if (link == nullptr) return;
  link->end(link->state_ == LinkState::open ? LinkState::ended : LinkState::found_nobody,
            Ending::closed);
}

void GossipConnection::handle(const Acknowledgement& acknowledgement) {
  if (acknowledgement.bytes == 0) return;
  acknowledged_ += std::min(sent_ - acknowledged_, acknowledgement.bytes);
  unread_since_ = Clock::now();
  release(most_unread);
}

void GossipConnection::queue(const GossipFrame& frame, std::uint64_t link, std::size_t messages) {
  if (acknowledged_ == queued_) unread_since_ = Clock::now();
  held_.push_back({link, messages, bootstrap::encode(frame)});
  queued_ += held_.back().bytes.size();
  release(most_unread);
}

void GossipConnection::release(std::size_t limit) {
  for (; !held_.empty() && sent_ - acknowledged_ < limit; held_.pop_front()) {
    connection_.send_frame(held_.front().bytes);
    sent_ += held_.front().bytes.size();
    if (GossipLink* link = find(held_.front().link)) link->held_back_ -= held_.front().messages;
  }
}

void GossipConnection::acknowledge() {
  // The kernel's probes are too rare to show both ends a short silence.
  constexpr std::chrono::milliseconds longest_pause{200};
  connection_.send_frame(bootstrap::encode(GossipFrame{Acknowledgement{read_}}));
  read_ = 0;
  next_heartbeat_ = Clock::now() + longest_pause;
}

void GossipConnection::keep_alive(Clock::time_point now) noexcept {
  if (!connection_ || links_.empty() || now < next_look_) return;
  last_used_ = now;
  next_look_ = now + 2 * inspection_period;
  if (!spans_hosts_) return;
  connection_.look_for_silence();
  constexpr int most_unanswered = 16;
  if (now < next_heartbeat_ || unanswered_heartbeats_ >= most_unanswered) return;
  ++unanswered_heartbeats_;
  try {
    acknowledge();
  } catch (const std::exception&) {
    // The kernel still probes.
  }
}

}  // namespace allfold::health
