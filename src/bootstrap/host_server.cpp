#include "bootstrap/host_server.hpp"

#include <algorithm>

#include "core/signature.hpp"

namespace allfold::bootstrap {
namespace {

/// How long it waits for more ranks to tell, once it knows that set-up must fail. Those that come
/// later find nobody.
constexpr std::chrono::milliseconds time_for_stragglers{500};
constexpr std::size_t most_clients = 32;

}  // namespace

HostServer::HostServer(const Hello& own, SharedRounds& rounds)
    : own_(own), rounds_(rounds), is_taken_(max_ranks), expected_arrivals_(own.size) {
  is_taken_[own.rank] = true;
}

// An id may be used again at once, and its next ranks must not be taken for these.
bool HostServer::is_open() const { return arrivals_ < expected_arrivals_ && !rounds_.has_failed(); }

// The callers that are in conflict stay connected until they are told.
bool HostServer::is_busy() const { return !conflict_ && clients_.size() >= most_clients; }

void HostServer::admit(Connection connection, const Hello& hello) {
  ++arrivals_;
  expected_arrivals_ = std::max(expected_arrivals_, hello.size);
  const std::optional<Error> conflict = find_conflict(own_, hello, is_taken_[hello.rank]);
  is_taken_[hello.rank] = true;
  if (conflict && !conflict_) {
    conflict_ = conflict;
    conflict_found_ = Clock::now();
    rounds_.explain_failure_by(*conflict);
  }
  connection.send(ServerStatus{.server_rank = static_cast<std::int16_t>(own_.rank)});
  if (!conflict) {
    const RoundFiles& files = rounds_.files();
    Data key;
    put(key.bytes, files.key);
    connection.send(key, files.queue.back());
    connection.send(key, files.queue.front());
  }
  clients_.push_back({std::move(connection), hello.rank, !conflict});
}

void HostServer::serve() {
  for (Caller& client : clients_) {
    while (const auto message = client.connection.receive()) {
      if (const auto* failure = std::get_if<SetUpFailure>(&*message)) rounds_.fail(failure->error);
    }
    if (!client.connection && !(client.was_given_files && rounds_.has_joined(client.rank)))
      rounds_.report_lost(client.rank);
  }
  clients_.remove_if([](const Caller& client) { return !client.connection; });
}

void HostServer::add_events(std::vector<pollfd>& events) const {
  for (const Caller& client : clients_) events.push_back(client.connection.event());
}

std::optional<Error> HostServer::conflict_to_report() const {
  const bool may_wait = is_open() && Clock::now() < conflict_found_ + time_for_stragglers;
  return may_wait ? std::nullopt : conflict_;
}

void HostServer::pass_on(const Error& failure) {
  for (Caller& client : clients_) client.connection.send(SetUpFailure{failure});
}

}  // namespace allfold::bootstrap
