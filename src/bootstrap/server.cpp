// Until a TCP server has heard from two hosts, its clients may yet find each other on their one
// host. So up to then it fails nobody: it leaves conflicts to the server on that host, and only
// reports which rank has disconnected, since that rank may come back.
#include "bootstrap/server.hpp"

#include <algorithm>

#include "bootstrap/devices.hpp"
#include "core/signature.hpp"
#include "util/process.hpp"

namespace allfold::bootstrap {

void Server::admit(Connection connection, const Hello& hello) {
  connection.end_after_silence(silence_);
  if (!clients_.empty() && !failure_ && !conflict_) conflict_ = conflict_with(hello);
  ServerStatus status = status_;
  if (hello.process == process_token()) status.server_rank = static_cast<std::int16_t>(hello.rank);
  if (!clients_.empty() && hello.host != clients_.front().hello.host) status.spans_hosts = 1;
  update_status(status);
  connection.send(status);
  if (failure_) return connection.send(SetUpFailure{*failure_});
  clients_.push_back({std::move(connection), hello});
}

std::optional<Error> Server::conflict_with(const Hello& hello) const {
  const auto has_same_rank = [&](const AdmittedRank& client) {
    return client.hello.rank == hello.rank;
  };
  return find_conflict(clients_.front().hello, hello, std::ranges::any_of(clients_, has_same_rank));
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
  if (conflict_ && status_.spans_hosts != 0) fail(*conflict_);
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
      // A client sends a record over TCP only if it knows that it has to.
      update_status({1, status_.server_rank, status_.lost_rank});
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
  if (status_.spans_hosts != 0) return give_up(lost_in_set_up(rank));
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
    send_addresses();
  }
  is_over_ = is_last_round_;
  std::vector<std::byte> records;
  for (AdmittedRank& client : clients_)
    put_list(records, *std::exchange(client.record, std::nullopt), max_data_bytes);
  for (std::size_t start = 0; start <= records.size(); start += max_data_bytes) {
    const std::size_t end = std::min(start + max_data_bytes, records.size());
    const Message part = Data{{records.data() + start, records.data() + end}};
    for (AdmittedRank& client : clients_) client.connection.send(part);
  }
}

void Server::fail(const Error& error) {
  if (failure_) return;
  failure_ = error;
  for (AdmittedRank& client : clients_) client.connection.send(SetUpFailure{error});
}

void Server::add_events(std::vector<pollfd>& events) const {
  for (const AdmittedRank& client : clients_) events.push_back(client.connection.event());
}

std::uint16_t start_server(const UniqueId& id, std::uint16_t port, const Settings& settings) {
  return add_handler(id, std::make_shared<Server>(settings.heartbeat), port,
                     is_loopback_only(settings));
}

}  // namespace allfold::bootstrap
