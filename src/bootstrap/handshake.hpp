// Reaches an office (switchboard.hpp), and makes sure that both ends hold its id.
#pragma once

#include <optional>
#include <vector>

#include "bootstrap/connection.hpp"

namespace allfold::bootstrap {

/// Who is calling.
struct Caller {
  int size;
  int rank;
  std::uint64_t host;
};

/// Tries all addresses side by side, so a dead end delays nothing. No member waits.
class Connector {
 public:
  Connector(const UniqueId& id, const std::vector<Address>& addresses, std::uint16_t port,
            Caller caller, Seconds silence);

  /// The first connection that has been admitted. Until then, it dials again where it must.
  std::optional<Connection> advance();
  /// Whether every address has turned it away, or stayed silent, at least once.
  [[nodiscard]] bool was_refused() const;
  /// Whether every address has no route, has turned it away again and again, or has not answered
  /// within the limit of silence.
  [[nodiscard]] bool is_hopeless() const;
  /// Whether some host turned it away the last time.
  [[nodiscard]] bool was_answered() const;
  /// Whether its host has said again and again that nobody is there. For a connector of one
  /// address.
  [[nodiscard]] bool found_nobody() const;
  /// Whether its host has not answered within the limit of silence. Likewise.
  [[nodiscard]] bool found_silence() const;
  /// Whether its packets are going unanswered. Likewise.
  bool is_stalled() { return lines_.front().connection.look_for_silence(); }
  /// For an office that may have admitted it, though `advance` has yet to hear so.
  void send_after_knock(const Message& message);
  void add_events(std::vector<pollfd>& events) const;
  /// "10.0.0.1 and fd00::1, port 20001"
  [[nodiscard]] std::string destination() const;

 private:
  struct Line {
    Address address;
    Connection connection{};
    std::optional<std::uint64_t> challenge{};
    /// Not 0 once it has knocked.
    std::uint64_t nonce = 0;
    Clock::time_point redial{};
    bool refused = false;
    /// How many times in a row the other host has turned it away.
    int rejections = 0;
    /// False if the last dial failed before a packet left this host.
    bool has_route = true;
  };

  /// True once it has been admitted.
  bool advance(Line& line) const;

  UniqueId id_;
  std::uint16_t port_;
  Caller caller_;
  Seconds silence_;
  Clock::time_point first_dial_ = Clock::now();
  /// Its first dial, or the first since it was admitted.
  std::optional<Clock::time_point> dialing_since_;
  std::vector<Line> lines_;
};

/// Under which the switchboard lists the id's office.
inline Digest handler_name(const UniqueId& id) { return prove(id, "office", 0); }

}  // namespace allfold::bootstrap
