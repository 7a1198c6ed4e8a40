#include "bootstrap/handshake.hpp"

#include <algorithm>

#include "util/process.hpp"
#include "util/text.hpp"

namespace allfold::bootstrap {
namespace {

/// Each address is tried this much later than the one before. So the first that works is the one
/// that is used, and a server with many is not flooded.
constexpr std::chrono::milliseconds stagger{5};

}  // namespace

Connector::Connector(const UniqueId& id, const std::vector<Address>& addresses, std::uint16_t port,
                     Caller caller, Seconds silence)
    : id_(id), port_(port), caller_(caller), silence_(silence) {
  for (const Address& address : addresses) lines_.push_back({address});
}

std::optional<Connection> Connector::advance() {
  if (!dialing_since_) {
    dialing_since_ = Clock::now();
    for (int index = 1; index < std::ssize(lines_); ++index)
      lines_[index].redial = Clock::now() + index * stagger;
  }
  for (Line& line : lines_) {
    if (!advance(line)) continue;
    Connection admitted = std::move(line.connection);
    for (Line& other : lines_) other.connection = {};
    dialing_since_.reset();
    return admitted;
  }
  return std::nullopt;
}

bool Connector::advance(Line& line) const {
  if (!line.connection) {
    if (Clock::now() < line.redial) return false;
    line.connection = Connection::open(line.address, port_);
    line.has_route = static_cast<bool>(line.connection);
    line.connection.end_after_silence(silence_);
    line.challenge.reset();
    line.nonce = 0;
  }
  while (const auto message = line.connection.receive()) {
    const auto* challenge = std::get_if<Challenge>(&*message);
    const auto* admission = std::get_if<Admission>(&*message);
    if (line.nonce != 0 && admission != nullptr &&
        admission->proof == prove(id_, "office", line.nonce))
      return true;
    if (line.challenge || challenge == nullptr) {
      line.connection = {};
      break;
    }
    line.challenge = challenge->nonce;
  }
  // Several addresses may lead to one office, which must not admit this rank twice.
  const auto is_knocking = [](const Line& each) { return each.connection && each.nonce != 0; };
  if (line.connection && line.challenge && std::ranges::none_of(lines_, is_knocking)) {
    line.nonce = random_word() | 1U;
    const Hello hello{prove(id_, "caller", *line.challenge), line.nonce, protocol_version,
                      caller_.size, caller_.rank};
    line.connection.send(Knock{handler_name(id_), hello, caller_.host, process_token()});
  }
  if (!line.connection) {
    line.refused = true;
    const bool answered = line.connection.ending() != Connection::Ending::silence;
    line.rejections = answered ? line.rejections + 1 : 0;
    line.redial = Clock::now() + inspection_period;
  }
  return false;
}

bool Connector::was_refused() const { return std::ranges::all_of(lines_, &Line::refused); }

// A busy switchboard may drop a caller too.
bool Connector::found_nobody() const { return lines_.front().rejections >= 3; }

bool Connector::is_hopeless() const {
  constexpr int enough_rejections = 10;
  if (!dialing_since_) return false;
  // A link that is down may come back, whatever a router or the neighbour table says meanwhile.
  const bool is_overdue = Clock::now() - *dialing_since_ >= silence_;
  return std::ranges::all_of(lines_, [&](const Line& line) {
    if (line.rejections > 0) return line.rejections >= enough_rejections;
    return line.refused && (!line.has_route || is_overdue);
  });
}

bool Connector::was_answered() const {
  return std::ranges::any_of(lines_, [](const Line& line) { return line.rejections > 0; });
}

bool Connector::found_silence() const {
  // The kernel gives a connection up a second early, and an error from the network sooner still.
  const Line& line = lines_.front();
  return !line.connection && line.refused && line.rejections == 0 &&
         Clock::now() - first_dial_ >= silence_ - Seconds{1.1};
}

void Connector::send_after_knock(const Message& message) {
  for (Line& line : lines_) {
    if (line.nonce != 0) line.connection.send(message);
  }
}

void Connector::add_events(std::vector<pollfd>& events) const {
  for (const Line& line : lines_) {
    if (line.connection) events.push_back(line.connection.event());
  }
}

std::string Connector::destination() const {
  std::string text;
  for (const Line& line : lines_)
    text += concat(text.empty() ? "" : " and ", format_address(line.address));
  return concat(text.empty() ? "no address" : text, ", port ", port_);
}

}  // namespace allfold::bootstrap
