// A *link* joins two ranks of one communicator. All the links that one process opens to another
// share a TCP connection, along with its heartbeat and its flow control. The connection proves
// nothing, so the ends of each link prove that they hold their communicator's id.
//
// Everything here needs the lock of gossip_thread.hpp.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "bootstrap/handshake.hpp"
#include "health/gossip_messages.hpp"

namespace allfold::health {

class GossipClient;
class GossipConnection;

/// Where a process takes connections, and how long its host may be silent.
struct GossipDestination {
  bool operator==(const GossipDestination&) const = default;

  bootstrap::Address address;
  std::uint16_t port;
  /// As `GossipThread::listener` gives it.
  std::uint64_t listener;
  Seconds silence;
  bool is_on_this_host;
};

/// The id for the handshake with a listener. It tells processes apart, and is no secret.
UniqueId id_of_listener(std::uint64_t listener);
/// What a `LinkRequest` calls the client that has this id.
bootstrap::Digest name_of_client(const UniqueId& id);
/// Its `proof`, on a connection that began with `challenge`.
bootstrap::Digest request_proof(const UniqueId& id, std::uint64_t link, std::int64_t rank,
                                std::uint64_t challenge);

enum class LinkState : std::uint8_t {
  connecting,
  /// Three ends of `connecting`: the rank is not there, its host does not answer, or the
  /// connection has ended with neither known.
  found_nobody,
  found_silence,
  interrupted,
  open,
  /// After `open`. Messages may be left to receive.
  ended,
};

class GossipLink {
 public:
  /// Asks for a link to `rank`, whose client has `id`.
  GossipLink(GossipClient& client, int rank, GossipConnection& connection, const UniqueId& id);
  /// Admits the link that `request` asks for.
  GossipLink(GossipClient& client, GossipConnection& connection, const LinkRequest& request);
  GossipLink(const GossipLink&) = delete;
  GossipLink& operator=(const GossipLink&) = delete;
  ~GossipLink();

  [[nodiscard]] LinkState state() const { return state_; }
  /// Once it has `ended`.
  [[nodiscard]] bool is_drained() const { return state_ == LinkState::ended && received_.empty(); }
  [[nodiscard]] bootstrap::Connection::Ending ending() const { return ending_; }
  /// Why its connection cannot be opened for now, if this process is short of something.
  [[nodiscard]] std::optional<Error> shortage() const;
  /// Whether its packets are going unanswered.
  [[nodiscard]] bool is_stalled() const;

  /// Whether the neighbour's process has read all that this link was given.
  [[nodiscard]] bool is_up_to_date() const;
  /// For how long that process has had something to read, and has read nothing.
  [[nodiscard]] Seconds unread_for() const;
  [[nodiscard]] bool has_room_to_spare() const;
  [[nodiscard]] std::size_t held_back() const { return held_back_; }

  /// Adds an encoded message to those that the next `flush` sends in one frame.
  void add(std::span<const std::byte> message);
  void flush();
  void send(const GossipMessage& message);
  /// The next message, still encoded. It is valid until the next call, or until the lock is
  /// released.
  std::optional<std::span<const std::byte>> receive();
  /// Ends the link because of a malformed message.
  void reject();

  const int rank;
  /// The last of this rank's calls that the neighbour has been told of.
  std::uint64_t told = 0;
  Clock::time_point told_at = Clock::now();
  /// What stands for it in the sets of gossip_log.hpp.
  std::uint64_t bit = 0;
  /// Whether the neighbour has sent anything. If so, it says that it leaves before it disconnects.
  bool has_spoken = false;
  /// While it is connecting: what it means if nobody is there.
  Presence if_absent = Presence::ended;

 private:
  friend class GossipConnection;

  void end(LinkState state, bootstrap::Connection::Ending ending);

  GossipClient& client_;
  /// Null once it has ended.
  GossipConnection* connection_;
  const std::uint64_t number_;
  LinkState state_;
  bootstrap::Connection::Ending ending_{};
  UniqueId id_{};
  std::uint64_t nonce_ = 0;
  /// Both as in `LinkData`. The first `taken_` bytes of the second have been handed out.
  std::vector<std::byte> batch_, received_;
  std::size_t taken_ = 0;
  /// Messages in `batch_`, and in the frames that the connection has yet to send.
  std::size_t batched_ = 0;
  std::size_t held_back_ = 0;
  /// What the connection's `queued_` was after this link's latest message.
  std::uint64_t queued_until_ = 0;
};

/// It never fills the other end's socket. If that process were stopped, the kernel would take the
/// full socket for a silent host.
class GossipConnection {
 public:
  /// Null if no client has that name.
  using FindClient = std::function<GossipClient*(const bootstrap::Digest& name)>;

  /// Connects. It gives up once the host has been silent for `patience`.
  GossipConnection(const GossipDestination& destination, Seconds patience);
  /// One that has been accepted. Only the other end opens links on it.
  GossipConnection(bootstrap::Connection accepted, const bootstrap::Hello& hello,
                   FindClient find_client);
  GossipConnection(const GossipConnection&) = delete;
  GossipConnection& operator=(const GossipConnection&) = delete;

  /// Whether a new link to `destination` can use it.
  [[nodiscard]] bool serves(const GossipDestination& destination, Seconds patience);
  [[nodiscard]] bool is_connecting() const { return connector_.has_value(); }
  [[nodiscard]] bool is_unused(Clock::time_point now) const;
  void add_events(std::vector<pollfd>& events) const;

  /// Connects, or reads what has come and wakes the clients that it is for.
  void advance() noexcept;
  /// Each `inspection_period`.
  void keep_alive(Clock::time_point now) noexcept;

 private:
  friend class GossipLink;

  struct HeldFrame {
    std::uint64_t link;
    std::size_t messages;
    std::vector<std::byte> bytes;
  };

  static constexpr std::size_t most_unread = 16 << 10;

  void connect();
  void read();
  void handle(const bootstrap::Challenge& challenge);
  void handle(const LinkRequest& request);
  void handle(const LinkAdmission& admission);
  void handle(const LinkData& data);
  void handle(const LinkEnd& end);
  void handle(const Acknowledgement& acknowledgement);
  void request(GossipLink& link);
  /// `frame` holds that many messages of `link`.
  void queue(const GossipFrame& frame, std::uint64_t link = 0, std::size_t messages = 0);
  void release(std::size_t limit);
  void acknowledge();
  void end_links(LinkState of_connecting);
  /// In a handler of an exception.
  void fail_clients() noexcept;
  [[nodiscard]] GossipLink* find(std::uint64_t link) const;

  /// The first two are for the end that connects, and the third for the other.
  std::optional<GossipDestination> destination_;
  Seconds patience_{};
  FindClient find_client_;
  /// Otherwise no path can fail, and it needs no heartbeat. Its `Hello` has this as the host.
  bool spans_hosts_;
  std::optional<bootstrap::Connector> connector_;
  std::optional<Error> shortage_;
  bootstrap::Connection connection_;
  /// It makes the proofs on this connection useless on any other.
  std::optional<std::uint64_t> challenge_;
  std::map<std::uint64_t, GossipLink*> links_;
  std::uint64_t last_link_ = 0;
  Clock::time_point last_used_ = Clock::now();

  std::deque<HeldFrame> held_;
  /// Bytes of frames so far: those that have been queued, sent, and read by the other end.
  std::uint64_t queued_ = 0;
  std::uint64_t sent_ = 0;
  std::uint64_t acknowledged_ = 0;
  Clock::time_point unread_since_;
  /// By this end, since its last acknowledgement.
  std::uint64_t read_ = 0;
  Clock::time_point next_look_;
  Clock::time_point next_heartbeat_;
  int unanswered_heartbeats_ = 0;
};

}  // namespace allfold::health
