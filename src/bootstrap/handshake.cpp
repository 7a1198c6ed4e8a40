#include "bootstrap/handshake.hpp"

#include <algorithm>

#include "core/signature.hpp"
#include "util/process.hpp"
#include "util/text.hpp"

namespace allfold::bootstrap {
namespace {

using std::chrono::milliseconds;

/// Each address is tried this much later than the one before. So the first that works is the one
/// that is used, and a server with many is not flooded.
constexpr milliseconds stagger{5};

// The words in the proofs over TCP are the same in every release, as the messages are. Those for
// the Unix socket differ from them. Otherwise a proof that was obtained over TCP could be relayed
// to the Unix socket, over which memory is shared.

Digest handler_name(const UniqueId& id) { return prove(id, "office", 0); }

Digest connector_proof(const UniqueId& id, const Connection& connection, std::uint64_t nonce) {
  return prove(id, connection.is_local() ? "connector on host" : "caller", nonce);
}

Digest listener_proof(const UniqueId& id, const Connection& connection, std::uint64_t nonce) {
  return prove(id, connection.is_local() ? "listener on host" : "office", nonce);
}

}  // namespace

Hello hello_of(const UniqueId& id, int size, int rank, std::uint64_t host) {
  return {handler_name(id), {}, 0, protocol_version, size, rank, host, process_token()};
}

std::optional<Error> find_conflict(const Hello& first, const Hello& hello, bool is_rank_taken) {
  const auto differ = [&](const char* what, std::uint64_t of_first, std::uint64_t of_new) {
    std::vector<int> ranks{std::min(first.rank, hello.rank), std::max(first.rank, hello.rank)};
    if (first.rank == hello.rank) ranks.pop_back();
    return MismatchError(
        concat("set-up: rank ", first.rank, what, of_first, ", rank ", hello.rank, what, of_new),
        ranks);
  };
  if (hello.version != first.version)
    return differ(" runs an Allfold with protocol ", first.version, hello.version);
  if (hello.size != first.size) return differ(" passed size ", first.size, hello.size);
  if (!is_rank_taken) return std::nullopt;
  return MismatchError(concat("set-up: two callers claim to be rank ", hello.rank), {hello.rank});
}

Connector::Connector(const UniqueId& id, const Hello& hello) : id_(id), hello_(hello) {
  candidates_.push_back({local_address_of(id)});
}

Connector::Connector(const UniqueId& id, const Hello& hello, const std::vector<Address>& addresses,
                     std::uint16_t port, Seconds silence)
    : id_(id),
      hello_(hello),
      silence_(silence),
      destination_(
          concat(addresses.empty() ? "no address" : format_address(addresses), ", port ", port)) {
  for (const Address& address : addresses) candidates_.push_back({{address, port}});
}

std::optional<Connection> Connector::advance() {
  if (!trying_since_) {
    trying_since_ = Clock::now();
    for (int index = 1; index < std::ssize(candidates_); ++index)
      candidates_[index].next_try = Clock::now() + index * stagger;
  }
  for (Candidate& candidate : candidates_) {
    std::optional<Connection> admitted = advance(candidate);
    if (!admitted) continue;
    for (Candidate& each : candidates_) each.connection = {};
    trying_since_.reset();
    return admitted;
  }
  return std::nullopt;
}

std::optional<Connection> Connector::advance(Candidate& candidate) const {
  Connection& connection = candidate.connection;
  if (!connection) {
    if (Clock::now() < candidate.next_try) return std::nullopt;
    connection = Connection::open(candidate.address);
    connection.end_after_silence(silence_);
    candidate.has_route = static_cast<bool>(connection);
    candidate.challenge.reset();
    candidate.nonce = 0;
  }
  while (const auto message = connection.receive()) {
    const auto* challenge = std::get_if<Challenge>(&*message);
    const auto* admission = std::get_if<Admission>(&*message);
    if (candidate.nonce != 0 && admission != nullptr &&
        admission->proof == listener_proof(id_, connection, candidate.nonce))
      return std::exchange(connection, {});
    if (candidate.challenge || challenge == nullptr) {
      connection = {};
      break;
    }
    candidate.challenge = challenge->nonce;
  }
  // Several addresses may lead to one listener, which must not admit this rank twice.
  const auto sent_hello = [](const Candidate& each) { return each.connection && each.nonce != 0; };
  if (connection && candidate.challenge && std::ranges::none_of(candidates_, sent_hello)) {
    Hello hello = hello_;
    hello.proof = connector_proof(id_, connection, *candidate.challenge);
    hello.nonce = candidate.nonce = random_word() | 1U;
    connection.send(hello);
  }
  if (!connection) {
    candidate.refused = true;
    const bool answered = connection.ending() != Connection::Ending::silence;
    candidate.rejections = answered ? candidate.rejections + 1 : 0;
    candidate.next_try =
        Clock::now() + (candidate.address.is_local() ? milliseconds{} : inspection_period);
  }
  return std::nullopt;
}

bool Connector::is_connecting() const {
  return std::ranges::any_of(candidates_, [](const Candidate& each) { return !!each.connection; });
}

bool Connector::was_refused() const {
  return std::ranges::all_of(candidates_, &Candidate::refused);
}

// A busy listener may drop a connection too.
bool Connector::found_nobody() const { return candidates_.front().rejections >= 3; }

bool Connector::is_hopeless() const {
  constexpr int enough_rejections = 10;
  if (!trying_since_) return false;
  // A link that is down may come back, whatever a router or the neighbour table says meanwhile.
  const bool is_overdue = Clock::now() - *trying_since_ >= silence_;
  return std::ranges::all_of(candidates_, [&](const Candidate& each) {
    if (each.rejections > 0) return each.rejections >= enough_rejections;
    return each.refused && (!each.has_route || is_overdue);
  });
}

bool Connector::was_answered() const {
  return std::ranges::any_of(candidates_,
                             [](const Candidate& each) { return each.rejections > 0; });
}

bool Connector::found_silence() const {
  // The kernel gives a connection up a second early, and an error from the network sooner still.
  const Candidate& only = candidates_.front();
  return !only.connection && only.refused && only.rejections == 0 &&
         Clock::now() - first_try_ >= silence_ - Seconds{1.1};
}

void Connector::send_after_hello(const Message& message) {
  for (Candidate& candidate : candidates_) {
    if (candidate.nonce != 0) candidate.connection.send(message);
  }
}

void Connector::add_events(std::vector<pollfd>& events) const {
  for (const Candidate& candidate : candidates_) {
    if (candidate.connection) events.push_back(candidate.connection.event());
  }
}

void Acceptor::add(const UniqueId& id, std::shared_ptr<ConnectionHandler> handler,
                   std::shared_ptr<ListeningSocket> socket) {
  services_[handler_name(id)] = {id, std::move(handler), std::move(socket)};
}

bool Acceptor::remove(const UniqueId& id) {
  if (services_.erase(handler_name(id)) == 0) return false;
  if (empty()) unauthenticated_.clear();
  return true;
}

std::vector<const ListeningSocket*> Acceptor::sockets() const {
  std::vector<const ListeningSocket*> all;
  for (const auto& [name, service] : services_) {
    if (std::ranges::count(all, service.socket.get()) == 0) all.push_back(service.socket.get());
  }
  return all;
}

bool Acceptor::has_room() const {
  return unauthenticated_.size() < capacity_ ||
         Clock::now() - unauthenticated_.front().since >= patience_;
}

// It takes only some at a time, so that a flood leaves each connection time to answer.
void Acceptor::accept() {
  for (const ListeningSocket* socket : sockets()) {
    for (std::size_t turn = 0; turn < capacity_ / 4 && has_room(); ++turn) {
      Connection connection = socket->accept();
      if (!connection) break;
      const Challenge challenge{random_word()};
      connection.send(challenge);
      if (unauthenticated_.size() == capacity_) unauthenticated_.pop_front();
      unauthenticated_.push_back({std::move(connection), challenge.nonce, Clock::now()});
    }
  }
}

void Acceptor::serve() {
  for (auto& [connection, challenge, since] : unauthenticated_) {
    const auto message = connection.receive();
    if (!message) continue;
    if (const auto* hello = std::get_if<Hello>(&*message))
      admit(std::move(connection), challenge, *hello);
    connection = {};
  }
  std::erase_if(unauthenticated_, [](const auto& each) { return !each.connection; });
  for (const auto& [name, service] : services_) service.handler->serve();
}

void Acceptor::admit(Connection connection, std::uint64_t challenge, const Hello& hello) {
  const auto found = services_.find(hello.handler);
  if (found == services_.end()) return;
  const auto& [id, handler, socket] = found->second;
  if (!handler->is_open() || hello.proof != connector_proof(id, connection, challenge) ||
      hello.rank < 0 || hello.rank >= hello.size || hello.size > max_ranks)
    return;
  connection.send(Admission{listener_proof(id, connection, hello.nonce)});
  handler->admit(std::move(connection), hello);
}

void Acceptor::add_events(std::vector<pollfd>& events, bool accepts) const {
  if (accepts && has_room()) {
    for (const ListeningSocket* socket : sockets()) events.push_back(socket->event());
  }
  for (const Stranger& each : unauthenticated_) events.push_back(each.connection.event());
  for (const auto& [name, service] : services_) service.handler->add_events(events);
}

}  // namespace allfold::bootstrap
