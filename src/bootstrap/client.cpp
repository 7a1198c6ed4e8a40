#include "bootstrap/client.hpp"

#include <utility>

#include "core/failure.hpp"
#include "util/process.hpp"

namespace allfold::bootstrap {
namespace {

/// How long a rank that gives up waits for the server's answer.
constexpr Seconds time_to_answer{0.5};
/// The same for a rank that only warns, and so is in no hurry.
constexpr Seconds time_before_blaming_server{5};
/// A rank that has left the server may try again with the same id.
constexpr Seconds time_to_come_back{1};
/// How many connections a server on one host keeps in the handshake, beyond one for each rank.
constexpr std::size_t max_unauthenticated = 32;

/// Every host may have the same address on a bridge such as docker0, and that leads nowhere.
std::vector<Address> addresses_to_try(const UniqueId& id) {
  if (was_made_here(id)) return {loopback};
  ServerAddress server = server_address_of(id);
  if (is_other_machine(server.machine)) {
    std::erase_if(server.addresses,
                  [own = interfaces()](const Address& each) { return has_address(own, each); });
  }
  return server.addresses;
}

}  // namespace

Client::Client(const UniqueId& id, int size, int rank, Seconds timeout, Watch watch,
               LateWarning& warning)
    : id_(id),
      is_local_(true),
      hello_(hello_of(id, size, rank)),
      timeout_(timeout),
      watch_(std::move(watch)),
      warning_(warning),
      connector_(id, hello_) {}

Client::Client(const Rendezvous& rendezvous, const Settings& settings, Seconds timeout, Watch watch,
               LateWarning& warning)
    : id_(rendezvous.id),
      is_local_(false),
      hello_(hello_of(id_, rendezvous.size, rendezvous.rank,
                      rendezvous.host.value_or(keyed_hash({machine_key(), 0}, settings.host_id)))),
      timeout_(timeout),
      watch_(std::move(watch)),
      warning_(warning),
      connector_(id_, hello_, addresses_to_try(id_), server_address_of(id_).port,
                 settings.heartbeat),
      server_settings_(rendezvous.serves ? &settings : nullptr) {
  if (rendezvous.serves) try_to_serve_over_tcp();
}

Client::~Client() {
  if (!is_local_) remove_handler(id_);
}

void Client::try_to_serve_on_host() {
  auto socket = std::make_shared<ListeningSocket>(local_address_of(id_));
  if (!*socket) return;
  auto [own_end, server_end] = Connection::open_pair();
  server_ = std::make_shared<Server>();
  server_->admit(std::move(server_end), hello_);
  acceptor_.emplace(size() + max_unauthenticated).add(id_, server_, std::move(socket));
  connection_ = std::move(own_end);
}

// Another of the job's nodes may be on this host and have the port, for this set-up or the last.
void Client::try_to_serve_over_tcp() {
  try {
    start_server(id_, server_address_of(id_).port, *server_settings_);
    server_settings_ = nullptr;
    server_problem_.clear();
  } catch (const ResourceError& error) {
    server_problem_ = concat("; rank ", rank(), " ", error.what());
  }
}

void Client::advance() {
  if (!connection_) connection_ = connector_.advance();
  if (!connection_ && is_local_ && !connector_.is_connecting()) try_to_serve_on_host();
  if (!connection_ && server_settings_ != nullptr && connector_.was_refused())
    try_to_serve_over_tcp();
  if (acceptor_) {
    acceptor_->accept();
    acceptor_->serve();
    // This frees the socket's name before any rank returns, so the id can be used again at once.
    if (!server_->is_open()) acceptor_.reset();
  } else if (server_) {
    server_->serve();
  }
  if (!connection_) return;
  while (const auto message = connection_->receive()) handle(*message);
}

void Client::handle(const Message& message) {
  const auto* data = std::get_if<Data>(&message);
  if (data != nullptr && !has_all_records_ && records_.size() <= size() * max_message_bytes) {
    put_items(records_, data->bytes);
    has_all_records_ = data->bytes.size() < max_data_bytes;
  } else if (const auto* status = std::get_if<ServerStatus>(&message)) {
    if (!status_ || status_->lost_rank != status->lost_rank) lost_at_ = Clock::now();
    status_ = *status;
  } else if (const auto* address = std::get_if<Address>(&message)) {
    address_ = *address;
  } else if (const auto* late = std::get_if<LateRanks>(&message)) {
    warning_.print(late->ranks);
  } else if (const auto* failure = std::get_if<SetUpFailure>(&message)) {
    if (!failure_) failure_ = failure->error;
  } else {
    *connection_ = {};
  }
}

std::vector<std::span<const std::byte>> Client::exchange(std::span<const std::byte> mine,
                                                         int file) {
  if (is_local_ && size() == 1) return {mine};
  if (!connection_) wait_until([&] { return connection_.has_value(); });
  records_.clear();
  has_all_records_ = said_overdue_ = false;
  asked_at_.reset();
  connection_->send(Data{{mine.begin(), mine.end()}}, file);
  // A server on this thread sends nothing more once the thread has returned.
  wait_until([&] { return has_all_records_ && (!server_ || server_->flushed()); });

  std::vector<std::span<const std::byte>> records;
  records.reserve(size());
  for (std::span<const std::byte> rest = records_; std::ssize(records) < size();) {
    ByteReader in(rest);
    const auto length = in.get<std::uint32_t>();
    if (in.flaw() != nullptr || length > in.unread().size())
      throw lost_in_set_up(static_cast<int>(records.size()));
    records.push_back(in.unread().first(length));
    rest = in.unread().subspan(length);
  }
  return records;
}

void Client::finish() {
  if (connection_) connection_->send(ClientNotice::last_round);
  exchange({});
}

void Client::wait_until(const std::function<bool()>& done) {
  for (advance(); !done();) {
    throw_if_failed();
    std::vector<pollfd> events;
    connection_ ? events.push_back(connection_->event()) : connector_.add_events(events);
    if (acceptor_) {
      acceptor_->add_events(events);
    } else if (server_) {
      server_->add_events(events);
    }
    // With no events, the rank that has taken the Unix socket's name is about to listen.
    const auto limit =
        is_local_ && events.empty() ? std::chrono::milliseconds{1} : inspection_period;
    if (!wait_for_any(events, limit)) throw_system_error("wait for the other ranks");
    run_watch();
    advance();
    if (done()) return;
    throw_if_failed();
    check_time();
  }
}

void Client::check() {
  advance();
  throw_if_failed();
  run_watch();
  check_time();
}

void Client::run_watch() {
  if (Clock::now() < next_watch_) return;
  next_watch_ = Clock::now() + inspection_period;
  check_interrupt();
  if (watch_) watch_();
}

int Client::server_rank() const {
  return status_ && status_->server_rank < size() ? status_->server_rank : -1;
}

void Client::throw_if_failed() const {
  if (failure_) failure_->raise();
  if (!connection_ || *connection_) return;
  if (server_rank() >= 0) throw lost_in_set_up(server_rank());
  throw PeerLostError(concat("set-up: the process that brings the ranks together, at ",
                             connector_.destination(), ", has gone"));
}

void Client::warn_if_due() {
  if (!warning_.is_due()) return;
  if (!connection_) {
    if (warning_.is_due(is_local_ ? time_before_blaming_server : time_to_answer))
      warning_.print(is_local_ ? "the first rank to arrive" : "the other ranks", unreached());
  } else if (!asked_at_) {
    asked_at_ = Clock::now();
    connection_->send(LateRanks{});
  } else if (Clock::now() - *asked_at_ > time_before_blaming_server) {
    warning_.print(is_local_ ? concat("rank ", server_rank())
                             : concat("an answer from ", connector_.destination()));
  }
}

void Client::check_time() {
  throw_if_rank_is_lost();
  warn_if_due();
  if (!is_local_) shortage_.check("take the other ranks' connections");
  if (!is_overdue()) return;
  if (!connection_ || (said_overdue_ && is_overdue(time_to_answer))) throw_timeout();
  if (!std::exchange(said_overdue_, true)) connection_->send(Overdue{timeout_.count()});
}

// The server has not said who is missing.
void Client::throw_timeout() const {
  if (!is_local_) {
    throw TimeoutError(concat("set-up did not end within ", timeout_.count(), " s", unreached()));
  }
  if (server_rank() >= 0) throw late_for_set_up({server_rank()}, timeout_);
  std::vector<int> others;
  for (int other = 0; other < size(); ++other) {
    if (other != rank()) others.push_back(other);
  }
  const std::string message = concat("set-up: no answer within ", timeout_.count(), " s from ",
                                     format_ranks(others), "; the first to arrive may be stopped");
  throw TimeoutError(message, std::move(others));
}

void Client::fail(const Error& error) noexcept {
  try {
    acceptor_.reset();
    if (server_) return server_->fail(error);
    if (!connection_) return;
    connection_->send(SetUpFailure{error});
    if (is_local_) return;
    // If the server is in this process, it must have passed the failure on before it stops.
    const Clock::time_point deadline = deadline_after(time_to_answer);
    for (; !failure_ && *connection_ && Clock::now() < deadline; advance()) {
      pollfd event = connection_->event();
      wait_for_any({&event, 1}, inspection_period);
    }
  } catch (const std::exception&) {
    // The others will see this rank disconnect, and name it.
  }
}

void Client::run(const std::function<void()>& steps) {
  try {
    try {
      steps();
    } catch (const OutOfDescriptors& error) {
      if (!is_local_) throw;
      // The server has a socket for each rank, and every process has each other's allocator file.
      throw ResourceError(concat(error.what(), "; setting up ", size(), " ranks needs up to ",
                                 2 * size() + 8, " free ones in each process"));
    }
  } catch (...) {
    fail(as_seen_by_peers(std::current_exception(), rank()));
    throw;
  }
}

std::optional<ServerStatus> Client::poll_status() {
  advance();
  // The server of an earlier set-up with this id may have ended, and another may follow it.
  if (connection_ && !*connection_ && (!status_ || status_->spans_hosts == 0)) {
    connection_.reset();
    status_.reset();
  }
  return status_;
}

void Client::throw_if_rank_is_lost() const {
  const int lost = status_ ? status_->lost_rank : -1;
  if (lost < 0 || lost >= size() || !is_unlimited(timeout_)) return;
  if (Clock::now() - lost_at_ >= time_to_come_back) throw lost_in_set_up(lost);
}

void Client::withdraw() {
  has_withdrawn_ = true;
  if (connection_) return connection_->send(ClientNotice::met_on_host);
  connector_.send_after_hello(ClientNotice::met_on_host);
}

std::string Client::unreached() const {
  if (is_local_ || connection_ || has_withdrawn_ || was_made_here(id_)) return {};
  return concat("; nothing answered at ", connector_.destination(),
                ", where ranks on several hosts meet", server_problem_);
}

}  // namespace allfold::bootstrap
