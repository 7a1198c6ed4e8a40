#include "bootstrap/tcp_client.hpp"

#include <utility>

#include "bootstrap/server.hpp"

namespace allfold::bootstrap {
namespace {

/// A rank that has left the server may try again with the same id.
constexpr Seconds time_to_come_back{1};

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

TcpClient::TcpClient(const Rendezvous& rendezvous, const Settings& settings, Seconds timeout,
                     Watch watch, LateWarning& warning)
    : Client(hello_of(rendezvous.id, rendezvous.size, rendezvous.rank,
                      rendezvous.host.value_or(keyed_hash({machine_key(), 0}, settings.host_id))),
             timeout, std::move(watch), warning),
      id_(rendezvous.id),
      connector_(id_, hello(), addresses_to_try(id_), server_address_of(id_).port,
                 settings.heartbeat),
      server_settings_(rendezvous.serves ? &settings : nullptr) {
  if (rendezvous.serves) try_to_serve();
}

// Another of the job's nodes may be on this host and have the port, for this set-up or the last.
void TcpClient::try_to_serve() {
  try {
    start_server(id_, server_address_of(id_).port, *server_settings_);
    server_settings_ = nullptr;
    server_problem_.clear();
  } catch (const ResourceError& error) {
    server_problem_ = concat("; rank ", rank(), " ", error.what());
  }
}

void TcpClient::advance() {
  if (!connection_) connection_ = connector_.advance();
  if (!connection_ && server_settings_ != nullptr && connector_.was_refused()) try_to_serve();
  if (!connection_) return;
  while (const auto message = connection_->receive()) handle(*message);
}

void TcpClient::handle(const Message& message) {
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
    warning().print(late->ranks);
  } else if (const auto* failure = std::get_if<SetUpFailure>(&message)) {
    if (!failure_) failure_ = failure->error;
  } else {
    *connection_ = {};
  }
}

std::vector<std::span<const std::byte>> TcpClient::exchange(std::span<const std::byte> mine) {
  if (!connection_) wait_until([&] { return connection_.has_value(); });
  records_.clear();
  has_all_records_ = said_overdue_ = false;
  asked_at_.reset();
  connection_->send(Data{{mine.begin(), mine.end()}});
  wait_until([&] { return has_all_records_; });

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

void TcpClient::finish() {
  if (connection_) connection_->send(ClientNotice::last_round);
  exchange({});
}

void TcpClient::sleep() {
  std::vector<pollfd> events;
  connection_ ? events.push_back(connection_->event()) : connector_.add_events(events);
  if (!wait_for_any(events, period())) throw_system_error("wait for the other ranks");
}

void TcpClient::throw_if_failed() {
  if (failure_) failure_->raise();
  if (!connection_ || *connection_) return;
  const int server_rank = status_ ? status_->server_rank : -1;
  if (server_rank >= 0 && server_rank < size()) throw lost_in_set_up(server_rank);
  throw PeerLostError(concat("set-up: the process that brings the ranks together, at ",
                             connector_.destination(), ", has gone"));
}

void TcpClient::warn_if_due() {
  if (!warning().is_due()) return;
  if (!connection_) {
    if (warning().is_due(time_to_answer)) warning().print("the other ranks", unreached());
  } else if (!asked_at_) {
    asked_at_ = Clock::now();
    connection_->send(LateRanks{});
  } else if (Clock::now() - *asked_at_ > time_before_blaming_server) {
    warning().print(concat("an answer from ", connector_.destination()));
  }
}

void TcpClient::check_time() {
  throw_if_rank_is_lost();
  warn_if_due();
  shortage_.check("take the other ranks' connections");
  if (!is_overdue()) return;
  if (!connection_ || (said_overdue_ && is_overdue(time_to_answer)))
    throw TimeoutError(concat("set-up did not end within ", timeout().count(), " s", unreached()));
  if (!std::exchange(said_overdue_, true)) connection_->send(Overdue{timeout().count()});
}

void TcpClient::fail(const Error& error) noexcept {
  try {
    if (!connection_) return;
    connection_->send(SetUpFailure{error});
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

std::optional<ServerStatus> TcpClient::poll_status() {
  advance();
  // The server of an earlier set-up with this id may have ended, and another may follow it.
  if (connection_ && !*connection_ && (!status_ || status_->spans_hosts == 0)) {
    connection_.reset();
    status_.reset();
  }
  return status_;
}

void TcpClient::throw_if_rank_is_lost() const {
  const int lost = status_ ? status_->lost_rank : -1;
  if (lost < 0 || lost >= size() || !is_unlimited(timeout())) return;
  if (Clock::now() - lost_at_ >= time_to_come_back) throw lost_in_set_up(lost);
}

void TcpClient::withdraw() {
  has_withdrawn_ = true;
  if (connection_) return connection_->send(ClientNotice::met_on_host);
  connector_.send_after_hello(ClientNotice::met_on_host);
}

std::string TcpClient::unreached() const {
  if (connection_ || has_withdrawn_ || was_made_here(id_)) return {};
  return concat("; nothing answered at ", connector_.destination(),
                ", where ranks on several hosts meet", server_problem_);
}

}  // namespace allfold::bootstrap
