#include "bootstrap/client.hpp"

#include <thread>
#include <utility>

#include "bootstrap/listener.hpp"
#include "bootstrap/machine.hpp"
#include "bootstrap/server.hpp"

namespace allfold::bootstrap {
namespace {

constexpr std::chrono::milliseconds time_to_answer{500};
/// A rank that has left the meeting may try again with the same id.
constexpr Seconds time_to_come_back{1};

bool is_at_venue(const UniqueId& id) { return server_address_of(id).machine == machine_key(); }

/// Every host may have the same address on a bridge such as docker0, and that leads nowhere.
std::vector<Address> addresses_to_try(const UniqueId& id) {
  if (is_at_venue(id)) return {loopback};
  ServerAddress venue = server_address_of(id);
  if (is_other_machine(venue.machine)) {
    std::erase_if(venue.addresses,
                  [own = interfaces()](const Address& each) { return has_address(own, each); });
  }
  return venue.addresses;
}

}  // namespace

Client::Client(const Rendezvous& place, const Settings& settings, Seconds timeout,
               std::function<void()> watch, std::shared_ptr<LateWarning> warning)
    : seat_(place.id, place.size, place.rank, timeout, std::move(watch), std::move(warning)),
      host_(place.host.value_or(keyed_hash({machine_key(), 0}, settings.host_id))),
      expects_other_hosts_(place.spans_hosts),
      first_call_(Clock::now() +
                  (is_at_venue(place.id) && settings.host_id.empty() ? 1 : 0) * time_to_meet_here),
      connector_(place.id, addresses_to_try(place.id), server_address_of(place.id).port,
                 {place.size, place.rank, host_}, settings.heartbeat) {
  if (!place.serves) return;
  if (place.port_is_open) {
    start_server(place.id, 0, settings);
    return;
  }
  open_ = [this, &settings] { start_server(id(), server_address_of(id()).port, settings); };
  try_to_open();
}

// Another of the job's nodes may be on this host and have the port, for this meeting or the last.
void Client::try_to_open() {
  try {
    open_();
    open_ = nullptr;
    refusal_.clear();
  } catch (const ResourceError& error) {
    refusal_ = concat("; rank ", rank(), " ", error.what());
  }
}

Client::~Client() { remove_handler(seat_.id); }

void Client::advance() {
  if (!connection_) connection_ = connector_.advance();
  if (!connection_ && open_ && connector_.was_refused()) try_to_open();
  if (!connection_) return;
  while (auto message = connection_->receive()) {
    auto* data = std::get_if<Data>(&*message);
    if (data != nullptr && std::ssize(received_) < size()) {
      received_.push_back(std::move(data->bytes));
    } else if (const auto* spread = std::get_if<Spread>(&*message)) {
      spread_ = *spread;
    } else if (const auto* gone = std::get_if<Gone>(&*message)) {
      lost_rank_ = gone->rank;
      lost_at_ = Clock::now();
    } else if (const auto* late = std::get_if<Late>(&*message)) {
      seat_.warning->print(late->ranks);
    } else if (const auto* failure = std::get_if<Failure>(&*message)) {
      if (!failure_) failure_ = failure->error;
    } else {
      *connection_ = {};
    }
  }
}

bool Client::sees_other_hosts() {
  if (expects_other_hosts_) return true;
  if (Clock::now() >= first_call_) advance();
  if (spread_ && spread_->spans_hosts != 0) return true;
  if (connection_ && !*connection_) {
    connection_.reset();
    spread_.reset();
    lost_rank_ = -1;
  }
  return false;
}

void Client::note_meeting_on_host() {
  has_met_on_host_ = true;
  const Gone farewell{rank(), static_cast<std::uint32_t>(health::Presence::left)};
  if (connection_) return connection_->send(farewell);
  connector_.send_after_knock(farewell);
}

void Client::throw_if_rank_is_lost() const {
  if (lost_rank_ < 0 || lost_rank_ >= size() || !is_unlimited(seat_.timeout)) return;
  if (Clock::now() - lost_at_ >= time_to_come_back) throw lost_in_set_up(lost_rank_);
}

void Client::throw_if_maker_has_gone() const {
  if (connection_ || !connector_.is_hopeless() || !connector_.was_answered()) return;
  throw PeerLostError(concat("set-up: the process that made the unique id no longer listens at ",
                             connector_.destination(),
                             "; it has ended, has withdrawn the id, or has used it already, "
                             "perhaps in a set-up that failed"));
}

void Client::throw_if_maker_is_out_of_reach() const {
  throw_if_maker_has_gone();
  if (connection_ || !connector_.is_hopeless()) return;
  const ServerAddress venue = server_address_of(id());
  const std::string fault =
      venue.addresses.empty()
          ? "had no address but loopback, or was confined to that"
          : concat("cannot be reached at ", format_address(venue.addresses), ", port ", venue.port);
  throw ResourceError(
      concat("set-up: the unique id was made on another host, which ", fault,
             "; check the firewall, and that host's ALLFOLD_INTERFACE, NCCL_SOCKET_IFNAME and "
             "GLOO_SOCKET_IFNAME"));
}

bool Client::ask_for_other_hosts() {
  first_call_ = {};
  const Clock::time_point deadline = Clock::now() + time_to_answer;
  while (!sees_other_hosts() && !spread_ && !connector_.was_refused() && Clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::milliseconds{1});
  return sees_other_hosts();
}

std::string Client::unreached() const {
  if (connection_ || has_met_on_host_ || (is_at_venue(seat_.id) && !expects_other_hosts_))
    return {};
  return concat("; nothing answered at ", connector_.destination(),
                ", where ranks on several hosts meet", refusal_);
}

void Client::throw_if_failed() const {
  if (failure_) failure_->raise();
  if (!connection_ || *connection_) return;
  const int server = spread_ ? spread_->server_rank : -1;
  if (server >= 0 && server < size()) throw lost_in_set_up(server);
  throw PeerLostError(concat("set-up: the process that brings the ranks together, at ",
                             connector_.destination(), ", has gone"));
}

void Client::check() {
  advance();
  throw_if_failed();
  seat_.wait({}, {});
  check_time();
}

void Client::warn_if_due() {
  if (!connection_ && seat_.warning->is_due(time_to_answer))
    seat_.warning->print("the other ranks", unreached());
  if (!connection_ || !seat_.warning->is_due()) return;
  if (!asked_at_) {
    asked_at_ = Clock::now();
    connection_->send(Late{});
  } else if (Clock::now() - *asked_at_ > 10 * time_to_answer) {
    seat_.warning->print(concat("an answer from ", connector_.destination()));
  }
}

void Client::check_time() {
  throw_if_rank_is_lost();
  warn_if_due();
  shortage_.check("take the other ranks' connections");
  if (!seat_.overdue()) return;
  if (connection_ && !std::exchange(said_overdue_, true))
    connection_->send(Overdue{seat_.timeout.count()});
  if (connection_ && !seat_.overdue(time_to_answer)) return;
  throw TimeoutError(
      concat("set-up did not end within ", seat_.timeout.count(), " s", unreached()));
}

void Client::wait_until(const std::function<bool()>& done) {
  for (advance(); !done(); advance()) {
    throw_if_failed();
    std::vector<pollfd> events;
    if (connection_) {
      events.push_back(connection_->event());
    } else {
      connector_.add_events(events);
    }
    seat_.wait(events);
    advance();
    if (!done()) check_time();
  }
}

std::vector<Client::Record> Client::exchange(std::span<const std::byte> mine) {
  wait_until([&] { return connection_.has_value(); });
  connection_->send(Data{{mine.begin(), mine.end()}});
  asked_at_.reset();
  wait_until([&] { return std::ssize(received_) == size(); });
  std::vector<Record> records;
  for (std::vector<std::byte>& bytes : std::exchange(received_, {})) {
    Record record{{}, std::move(bytes)};
    record.address = read<Address>(record, records.size());
    record.bytes.erase(record.bytes.begin(), record.bytes.begin() + sizeof(Address));
    records.push_back(std::move(record));
  }
  return records;
}

void Client::leave() {
  connection_->send(Data{});
  wait_until([&] { return !received_.empty(); });
}

void Client::fail(const Error& error) noexcept {
  try {
    if (!connection_) return;
    connection_->send(Failure{error});
    // If the meeting is in this process, it must have passed the failure on before it closes.
    const Clock::time_point deadline = Clock::now() + time_to_answer;
    for (; !failure_ && *connection_ && Clock::now() < deadline; advance())
      wait_for_any({connection_->event()}, inspection_period);
  } catch (const std::exception&) {
    // The others will see this rank hang up, and name it.
  }
}

}  // namespace allfold::bootstrap
