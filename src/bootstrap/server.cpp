// Once guests have come from two hosts, the meeting runs rounds: when each has sent a record, it
// sends all of them to each. An empty record ends the meeting. Until then the guests may yet find
// each other on their one host, say so, and leave. One that leaves without that counts as lost
// until it comes back, and all guests are told of the first such rank.
#include "bootstrap/server.hpp"

#include <algorithm>
#include <list>

#include "bootstrap/devices.hpp"
#include "bootstrap/listener.hpp"
#include "bootstrap/star.hpp"
#include "util/process.hpp"

namespace allfold::bootstrap {
namespace {

class Meeting final : public ConnectionHandler {
 public:
  explicit Meeting(Seconds silence) : silence_(silence) {}

  /// A launcher's id is used again at once.
  [[nodiscard]] bool is_open() const override { return !over_; }

  void admit(Connection connection, const Knock& knock) override {
    connection.end_after_silence(silence_);
    if (!present_.empty() && !failure_ && !conflict_) conflict_ = conflict_with(knock.hello);
    const Spread before = spread_;
    if (knock.process == process_token()) spread_.server_rank = knock.hello.rank;
    if (!present_.empty() && knock.host != present_.front().knock.host) spread_.spans_hosts = 1;
    if (spread_.spans_hosts != before.spans_hosts || spread_.server_rank != before.server_rank)
      tell_all(spread_);
    connection.send(spread_);
    if (failure_) return connection.send(Failure{*failure_});
    if (first_lost_ >= 0) connection.send(loss());
    present_.push_back({std::move(connection), knock});
    if (conflict_ && spread_.spans_hosts != 0) fail(*conflict_);
  }

  void serve(std::vector<pollfd>& events) override {
    for (Attendee& guest : present_) hear(guest);
    if (present_.remove_if([](const Attendee& guest) { return !guest.connection; }) > 0 &&
        present_.empty())
      conflict_.reset();
    report_losses();
    if (!failure_ && !present_.empty() && silent_ranks().empty()) finish_round();
    for (const Attendee& guest : present_) events.push_back(guest.connection.event());
  }

 private:
  struct Attendee {
    Connection connection;
    Knock knock;
    std::optional<std::vector<std::byte>> record{};
  };

  [[nodiscard]] std::optional<Error> conflict_with(const Hello& hello) const {
    const Hello& first = present_.front().knock.hello;
    const auto differ = [&](const char* what, std::uint64_t theirs, std::uint64_t own) {
      std::vector<int> ranks{std::min(first.rank, hello.rank), std::max(first.rank, hello.rank)};
      if (first.rank == hello.rank) ranks.pop_back();
      return MismatchError(
          concat("set-up: rank ", first.rank, what, theirs, ", rank ", hello.rank, what, own),
          ranks);
    };
    if (hello.version != first.version)
      return differ(" runs an Allfold with protocol ", first.version, hello.version);
    if (hello.size != first.size) return differ(" passed size ", first.size, hello.size);
    const auto is_twin = [&](const Attendee& guest) {
      return guest.knock.hello.rank == hello.rank;
    };
    if (std::ranges::none_of(present_, is_twin)) return std::nullopt;
    return MismatchError(concat("set-up: two callers claim to be rank ", hello.rank), {hello.rank});
  }

  [[nodiscard]] std::vector<int> silent_ranks() const {
    std::vector<bool> heard(max_ranks);
    for (const Attendee& guest : present_) heard[guest.knock.hello.rank] = guest.record.has_value();
    std::vector<int> ranks;
    for (int rank = 0; rank < present_.front().knock.hello.size; ++rank) {
      if (!heard[rank]) ranks.push_back(rank);
    }
    return ranks;
  }

  void hear(Attendee& guest) {
    bool have_met = false;
    while (auto message = guest.connection.receive()) {
      auto* data = std::get_if<Data>(&*message);
      if (data != nullptr && data->bytes.size() + sizeof(Address) <= max_data_bytes) {
        guest.record = std::move(data->bytes);
        // Its launcher has told it so.
        if (std::exchange(spread_.spans_hosts, 1) == 0) tell_all(spread_);
        if (conflict_) fail(*conflict_);
      } else if (const auto* overdue = std::get_if<Overdue>(&*message)) {
        if (auto late = silent_ranks(); !late.empty())
          fail(late_for_set_up(std::move(late), Seconds{overdue->seconds}));
      } else if (std::holds_alternative<Late>(*message)) {
        if (guest.record) guest.connection.send(Late{silent_ranks()});
      } else if (const auto* failure = std::get_if<Failure>(&*message)) {
        fail(failure->error);
      } else {
        have_met = std::holds_alternative<Gone>(*message);
        guest.connection = {};
      }
    }
    if (guest.connection || over_) return;
    if (spread_.spans_hosts != 0) return fail(lost_in_set_up(guest.knock.hello.rank));
    if (have_met) return lost_.clear();
    lost_.push_back(guest.knock.hello.rank);
  }

  /// With rank -1, it takes an earlier one back.
  [[nodiscard]] Gone loss() const {
    return {first_lost_, static_cast<std::uint32_t>(health::Presence::vanished)};
  }

  void report_losses() {
    if (!lost_.empty()) {
      for (const Attendee& guest : present_) std::erase(lost_, guest.knock.hello.rank);
    }
    const int first = lost_.empty() ? -1 : lost_.front();
    if (std::exchange(first_lost_, first) != first) tell_all(loss());
  }

  /// Each record follows the address at which the others can reach its sender.
  void finish_round() {
    present_.sort([](const Attendee& a, const Attendee& b) {
      return a.knock.hello.rank < b.knock.hello.rank;
    });
    over_ = present_.front().record->empty();
    if (over_) tell_all(Data{});
    Address here = loopback;
    for (const Attendee& guest : present_) {
      if (!is_loopback(guest.connection.peer_address())) here = guest.connection.own_address();
    }
    for (Attendee& guest : present_) {
      std::vector<std::byte> record = *std::exchange(guest.record, std::nullopt);
      if (over_) continue;
      const Address seen = guest.connection.peer_address();
      const auto address = std::as_bytes(std::span{is_loopback(seen) ? here : seen});
      record.insert(record.begin(), address.begin(), address.end());
      tell_all(Data{std::move(record)});
    }
  }

  void tell_all(const Message& message) {
    for (Attendee& guest : present_) guest.connection.send(message);
  }

  void fail(const Error& error) {
    if (failure_) return;
    failure_ = error;
    tell_all(Failure{error});
  }

  Seconds silence_;
  std::list<Attendee> present_;
  Spread spread_{0, -1};
  /// On one host, the guests find this out themselves.
  std::optional<Error> conflict_;
  std::optional<Error> failure_;
  /// In the order in which they left.
  std::vector<int> lost_;
  /// What the guests have been told.
  int first_lost_ = -1;
  bool over_ = false;
};

}  // namespace

std::uint16_t port_for(const UniqueId& id) { return 20'000 + prove(id, "port", 0)[0] % 10'000; }

bool is_loopback_only(const Settings& settings) {
  const bool has_list = !settings.interface.empty() || !settings.nccl_socket_ifname.empty() ||
                        !settings.gloo_socket_ifname.empty();
  return has_list && allowed_interfaces(settings).is_loopback_only();
}

std::uint16_t start_server(const UniqueId& id, std::uint16_t port, const Settings& settings) {
  return add_handler(id, std::make_shared<Meeting>(settings.heartbeat), port,
                     is_loopback_only(settings));
}

}  // namespace allfold::bootstrap
