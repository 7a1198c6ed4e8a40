// Until a TCP server has heard from two hosts, its clients may yet find each other on their one
// host. So up to then it fails nobody: it leaves conflicts to the server on that host, and only
// reports which rank has disconnected, since that rank may come back.
#include "bootstrap/server.hpp"

#include <algorithm>

#include "bootstrap/devices.hpp"
#include "core/signature.hpp"
#include "util/process.hpp"
#include "util/text.hpp"

namespace allfold::bootstrap {
namespace {

/// How long a server on one host, once it knows that set-up must fail, waits for more ranks to
/// tell. Those that come later find nobody.
constexpr std::chrono::milliseconds time_for_stragglers{500};

}  // namespace

// An id may be used again at once, and its next ranks must not be taken for these.
bool Server::is_open() const {
  return is_local_ ? !failure_ && arrivals_ < expected_arrivals_ : !is_over_;
}

void Server::admit(Connection connection, const Hello& hello) {
  connection.end_after_silence(silence_);
  ++arrivals_;
  expected_arrivals_ = std::max(expected_arrivals_, hello.size);
  if (!clients_.empty() && !failure_ && !conflict_) {
    conflict_ = conflict_with(hello);
    conflict_found_ = Clock::now();
  }
  ServerStatus status = status_;
  if (is_local_ ? clients_.empty() : hello.process == process_token())
    status.server_rank = static_cast<std::int16_t>(hello.rank);
  if (!clients_.empty() && hello.host != clients_.front().hello.host) status.spans_hosts = 1;
  update_status(status);
  connection.send(status);
  if (failure_) return connection.send(SetUpFailure{*failure_});
  clients_.push_back({std::move(connection), hello});
}

std::optional<Error> Server::conflict_with(const Hello& hello) const {
  const Hello& first = clients_.front().hello;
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
  const auto has_same_rank = [&](const AdmittedRank& client) {
    return client.hello.rank == hello.rank;
  };
  if (std::ranges::none_of(clients_, has_same_rank)) return std::nullopt;
  return MismatchError(concat("set-up: two callers claim to be rank ", hello.rank), {hello.rank});
}

bool Server::must_report_conflict() const {
  if (!conflict_) return false;
  if (!is_local_) return status_.spans_hosts != 0;
  return arrivals_ >= expected_arrivals_ || Clock::now() >= conflict_found_ + time_for_stragglers;
}

void Server::serve() {
  // One poll costs much less than a read from every client.
  std::vector<pollfd> events;
  add_events(events);
  if (!wait_for_any(events, {})) throw_system_error("wait for the other ranks");
  auto event = events.begin();
  for (AdmittedRank& client : clients_) {
    if ((event++)->revents != 0) receive_from(client);
  }
  if (must_report_conflict()) fail(*conflict_);
  clients_.remove_if([](const AdmittedRank& client) { return !client.connection; });
  if (clients_.empty()) conflict_.reset();

  for (const AdmittedRank& client : clients_) std::erase(lost_, client.hello.rank);
  const auto first_lost = static_cast<std::int16_t>(lost_.empty() ? -1 : lost_.front());
  update_status({status_.spans_hosts, status_.server_rank, first_lost});

  const auto has_record = [](const AdmittedRank& client) { return client.record.has_value(); };
  if (!failure_ && !conflict_ && !clients_.empty() &&
      std::ssize(clients_) == clients_.front().hello.size &&
      std::ranges::all_of(clients_, has_record))
    finish_round();
}

void Server::receive_from(AdmittedRank& client) {
  const int rank = client.hello.rank;
  bool has_met_on_host = false;
  while (auto message = client.connection.receive()) {
    const auto* notice = std::get_if<ClientNotice>(&*message);
    if (auto* data = std::get_if<Data>(&*message); data != nullptr && !client.record) {
      client.record = std::move(data->bytes);
      if (Descriptor file = client.connection.take_file()) file_ = std::move(file);
      // A client sends a record over TCP only if it knows that it has to.
      if (!is_local_) update_status({1, status_.server_rank, status_.lost_rank});
    } else if (const auto* overdue = std::get_if<Overdue>(&*message)) {
      if (auto late = missing_ranks(); conflict_ || !late.empty())
        give_up(late_for_set_up(std::move(late), Seconds{overdue->seconds}));
    } else if (std::holds_alternative<LateRanks>(*message)) {
      if (client.record) client.connection.send(LateRanks{missing_ranks()});
    } else if (const auto* failure = std::get_if<SetUpFailure>(&*message)) {
      give_up(failure->error);
    } else if (notice != nullptr && *notice == ClientNotice::last_round) {
      is_last_round_ = true;
    } else {
      has_met_on_host = notice != nullptr && *notice == ClientNotice::met_on_host;
      client.connection = {};
    }
  }
  if (client.connection || is_over_) return;
  if (is_local_ || status_.spans_hosts != 0) return give_up(lost_in_set_up(rank));
  if (has_met_on_host) return lost_.clear();
  lost_.push_back(rank);
}

std::vector<int> Server::missing_ranks() const {
  std::vector<bool> has_record(max_ranks);
  for (const AdmittedRank& client : clients_)
    has_record[client.hello.rank] = client.record.has_value();
  std::vector<int> ranks;
  for (int rank = 0; rank < clients_.front().hello.size; ++rank) {
    if (!has_record[rank]) ranks.push_back(rank);
  }
  return ranks;
}

void Server::update_status(const ServerStatus& status) {
  if (std::exchange(status_, status) == status) return;
  for (AdmittedRank& client : clients_) client.connection.send(status);
}

// A client on this host has come over loopback. It gets the address at which others came here.
void Server::send_addresses() {
  Address here = loopback;
  for (const AdmittedRank& client : clients_) {
    if (!is_loopback(client.connection.peer_address())) here = client.connection.own_address();
  }
  for (AdmittedRank& client : clients_) {
    const Address seen = client.connection.peer_address();
    client.connection.send(is_loopback(seen) ? here : seen);
  }
}

// The records travel in rank order, each after its length. A part that is not full is the last.
void Server::finish_round() {
  if (std::exchange(is_first_round_, false)) {
    clients_.sort([](const auto& a, const auto& b) { return a.hello.rank < b.hello.rank; });
    if (!is_local_) send_addresses();
  }
  is_over_ = is_last_round_;
  std::vector<std::byte> records;
  for (AdmittedRank& client : clients_)
    put_list(records, *std::exchange(client.record, std::nullopt), max_data_bytes);
  const Descriptor file = std::move(file_);
  for (std::size_t start = 0; start <= records.size(); start += max_data_bytes) {
    const std::size_t end = std::min(start + max_data_bytes, records.size());
    const Message part = Data{{records.data() + start, records.data() + end}};
    for (AdmittedRank& client : clients_)
      client.connection.send(part, start == 0 ? file.get() : -1);
  }
}

void Server::fail(const Error& error) {
  if (failure_) return;
  failure_ = error;
  for (AdmittedRank& client : clients_) client.connection.send(SetUpFailure{error});
}

bool Server::flushed() const {
  return std::ranges::all_of(clients_, &Connection::flushed, &AdmittedRank::connection);
}

void Server::add_events(std::vector<pollfd>& events) const {
  for (const AdmittedRank& client : clients_) events.push_back(client.connection.event());
}

std::uint16_t start_server(const UniqueId& id, std::uint16_t port, const Settings& settings) {
  return add_handler(id, std::make_shared<Server>(settings.heartbeat), port,
                     is_loopback_only(settings));
}

}  // namespace allfold::bootstrap
