#include "bootstrap/host_client.hpp"

#include <algorithm>

namespace allfold::bootstrap {
namespace {

/// The server keeps this many connections in the handshake for ranks, and half as many for strays.
constexpr int most_ranks_in_handshake = 64;
/// If there are more ranks than that, a connection has this long before it gives way.
constexpr std::chrono::milliseconds time_for_handshake{50};
/// The most descriptors that the server, or a rank that keeps its peers' arenas, can need.
constexpr int most_descriptors = 160;

}  // namespace

HostClient::HostClient(const UniqueId& id, int size, int rank, Seconds timeout, Watch watch,
                       LateWarning& warning)
    : Client(hello_of(id, size, rank), timeout, std::move(watch), warning),
      id_(id),
      connector_(id, hello()) {}

std::vector<std::span<const std::byte>> HostClient::exchange(std::span<const std::byte> mine) {
  if (size() == 1) return {mine};
  if (!rounds_) wait_until([&] { return rounds_.has_value(); });
  rounds_->post(mine);
  is_in_round_ = is_arriving_ = true;
  question_.reset();
  wait_until([&] { return rounds_->is_complete(); });
  is_in_round_ = false;
  return rounds_->records();
}

Descriptor HostClient::pass_file(int from, int file) {
  if (size() == 1) return {};
  const FileQueue& queue = rounds_->files().queue;
  if (from == rank()) queue.push(file);
  exchange({});
  Descriptor received = from == rank() ? Descriptor{} : queue.peek();
  if (from != rank() && !received) throw lost_in_set_up(from);
  rounds_->pass_file();
  return received;
}

void HostClient::advance() {
  if (size() == 1) return;
  if (!rounds_) join();
  if (server_) serve();
  // The server's rank arrives last, so the id can be used again as soon as any rank returns.
  if (!server_ && std::exchange(is_arriving_, false)) rounds_->arrive();
}

void HostClient::join() {
  if (!connection_) connection_ = connector_.advance();
  if (!connection_ && !connector_.is_connecting()) try_to_serve();
  while (connection_) {
    const std::optional<Message> message = connection_->receive();
    if (!message) return;
    handle(*message);
  }
}

void HostClient::handle(const Message& message) {
  if (const auto* status = std::get_if<ServerStatus>(&message)) {
    server_rank_ = status->server_rank < size() ? status->server_rank : -1;
  } else if (const auto* failure = std::get_if<SetUpFailure>(&message)) {
    refusal_ = failure->error;
  } else if (const auto* key = std::get_if<Data>(&message); key == nullptr) {
    *connection_ = {};
  } else if (!queue_back_) {
    queue_back_ = connection_->take_file();
  } else {
    const Descriptor back = std::move(queue_back_);
    rounds_.emplace(RoundFiles::open(size(), ByteReader(key->bytes).get<std::uint64_t>(), back,
                                     connection_->take_file()),
                    size(), rank());
    connection_.reset();
  }
}

void HostClient::try_to_serve() {
  auto socket = std::make_shared<ListeningSocket>(local_address_of(id_));
  if (!*socket) return;
  rounds_.emplace(RoundFiles::create(size()), size(), rank());
  server_rank_ = rank();
  server_ = std::make_shared<HostServer>(hello(), *rounds_);
  const bool has_room_for_all = size() <= most_ranks_in_handshake;
  acceptor_
      .emplace(std::min(size(), most_ranks_in_handshake) + most_ranks_in_handshake / 2,
               has_room_for_all ? Clock::duration{} : time_for_handshake)
      .add(id_, server_, std::move(socket));
}

void HostClient::serve() {
  ++rounds_->server_heartbeat();
  if (!server_->is_busy()) acceptor_->accept();
  acceptor_->serve();
  if (const std::optional<Error> conflict = server_->conflict_to_report()) return fail(*conflict);
  if (server_->is_finished() || rounds_->has_failed()) stop_serving();
}

void HostClient::stop_serving() {
  acceptor_.reset();
  const std::shared_ptr<HostServer> server = std::move(server_);
  if (!server) return;
  if (const std::optional<Error> failure = rounds_->failure()) {
    server->pass_on(*failure);
  } else {
    rounds_->server_heartbeat().store(0);
  }
}

void HostClient::sleep() {
  if (rounds_ && !server_) return rounds_->sleep(period());
  std::vector<pollfd> events;
  if (server_) {
    acceptor_->add_events(events, !server_->is_busy());
  } else if (connection_) {
    events.push_back(connection_->event());
  } else {
    connector_.add_events(events);
  }
  // With no events, the rank that has taken the socket's name is about to listen, or to accept.
  const auto limit = events.empty() ? std::max(period() / 20, std::chrono::milliseconds{1})
                     : server_      ? std::min(period(), inspection_period)
                                    : period();
  if (!wait_for_any(events, limit)) throw_system_error("wait for the other ranks");
}

// The last round may have been completed since the caller looked, and a rank may then have left.
void HostClient::throw_if_failed() {
  if (refusal_) refusal_->raise();
  if (rounds_) {
    if (!rounds_->has_failed() || (is_in_round_ && rounds_->is_complete())) return;
    stop_serving();
    rounds_->failure()->raise();
  }
  if (!connection_ || *connection_) return;
  if (server_rank_ >= 0) throw lost_in_set_up(server_rank_);
  throw PeerLostError(concat("set-up: the process that brings the ranks together, at ",
                             connector_.destination(), ", has gone"));
}

void HostClient::check_time() {
  if (size() == 1) return;
  if (!rounds_) {
    if (warning().is_due(time_before_blaming_server)) warning().print("the first rank to arrive");
    if (is_overdue(connection_ ? time_to_answer : Seconds{})) throw_unanswered();
    return;
  }
  rounds_->look_for_deaths();
  if (is_in_round_ && warning().is_due()) warning().print(late_ranks(time_before_blaming_server));
  if (!is_overdue()) return;
  std::vector<int> late = late_ranks(time_to_answer);
  if (!late.empty()) fail(late_for_set_up(std::move(late), timeout()));
}

// Ranks that seem to be missing may be waiting for a stopped server to admit them.
std::vector<int> HostClient::late_ranks(Seconds patience) {
  const std::uint64_t heartbeat = rounds_->server_heartbeat().load();
  if (!question_) question_ = {Clock::now(), heartbeat};
  if (server_ || heartbeat == 0 || heartbeat != question_->heartbeat) {
    std::vector<int> missing = rounds_->missing_ranks();
    if (!missing.empty()) return missing;
  }
  if (Clock::now() - question_->time < patience) return {};
  return {std::max(server_rank_, 0)};
}

void HostClient::throw_unanswered() const {
  if (server_rank_ >= 0) throw late_for_set_up({server_rank_}, timeout());
  std::vector<int> others;
  for (int other = 0; other < size(); ++other) {
    if (other != rank()) others.push_back(other);
  }
  const std::string message = concat("set-up: no answer within ", timeout().count(), " s from ",
                                     format_ranks(others), "; the first to arrive may be stopped");
  throw TimeoutError(message, std::move(others));
}

void HostClient::fail(const Error& error) noexcept {
  try {
    acceptor_.reset();
    if (connection_) connection_->send(SetUpFailure{error});
    if (rounds_) rounds_->fail(error);
    stop_serving();
  } catch (const std::exception&) {
    // The others will see this rank leave, and name it.
    server_.reset();
  }
}

void HostClient::run(const std::function<void()>& steps) {
  Client::run([&] {
    try {
      steps();
    } catch (const OutOfDescriptors& error) {
      throw ResourceError(concat(error.what(), "; setting up ", size(), " ranks needs up to ",
                                 std::min(2 * size() + 8, most_descriptors),
                                 " free ones in each process"));
    }
  });
}

}  // namespace allfold::bootstrap
