// Over TCP, the transports of a process share a `UcxWorker`, and so one connection to each other
// process. Whichever of them polls it moves the bytes of all. Over RDMA each has its own, since
// only the end of a worker stops a NIC from writing.
//
// Nothing takes a send back from UCX but closing its connection. So the sends that UCX has under
// way on a connection are always those of one transport, and any others wait here for their turn.
// Closing it then costs the rest nothing: what they have finished is in the kernel, which still
// delivers it, and what they send next takes a new connection.
#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <list>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "transport/ucx_inbox.hpp"
#include "transport/ucx_sockets.hpp"

namespace allfold::transport {

/// How other processes reach a shared worker.
struct UcxAddress {
  /// Random. It is also the tag of the envelopes for that worker.
  std::uint64_t id = 0;
  /// Where it listens over TCP, or 0.
  std::uint16_t port = 0;
  std::vector<std::byte> of_ucx{};
};

struct UcxConnection;

/// An envelope that is being sent.
struct OutgoingEnvelope {
  /// Registered, with room for a copy of short data.
  std::span<std::byte> bytes;
  /// The start of `bytes`, and any enclosed data that has not been copied there.
  std::array<ucp_dt_iov_t, 2> parts{};
  /// Null unless it is under way, or waits for its turn.
  UcxConnection* connection = nullptr;
  UcxClient* client = nullptr;
  UcxOperation operation{};
};

/// The way to another worker.
struct UcxConnection {
  /// Its number in the `UcxWorker`.
  int peer;
  std::uint64_t remote_id;
  std::uint16_t remote_port;
  OutboundSocket socket{};
  int clients = 0;
  /// How many envelopes it has been given.
  std::uint64_t envelopes = 0;
  std::vector<OutgoingEnvelope*> started{};
  std::deque<OutgoingEnvelope*> waiting{};
  /// It takes its turn like an envelope, but has no client.
  OutgoingEnvelope flush{};
  /// Of the latest flush: what `envelopes` was, and the time.
  std::uint64_t flush_covers = 0;
  Clock::time_point flush_began{};
};

class UcxSharedWorker {
 public:
  using Lock = std::unique_lock<std::mutex>;

  /// The process's worker for those devices and that `purpose`. It lasts while somebody holds it.
  static std::shared_ptr<UcxSharedWorker> get(const Ucx& ucx, const UcxDevices& devices,
                                              const std::string& purpose);
  /// As `transport::answer_peers`.
  static void poll_all() noexcept;

  /// Throws ResourceError.
  UcxSharedWorker(const Ucx& ucx, const UcxDevices& devices);
  UcxSharedWorker(const UcxSharedWorker&) = delete;
  UcxSharedWorker& operator=(const UcxSharedWorker&) = delete;
  ~UcxSharedWorker();

  [[nodiscard]] const UcxAddress& address() const { return address_; }
  [[nodiscard]] bool has_stopped_listening() const { return has_stopped_listening_.load(); }
  /// It guards the clients too.
  [[nodiscard]] Lock lock();
  /// For a poll, which fails to get it if any other thread has it or wants it.
  [[nodiscard]] Lock try_lock();

  // The rest needs the lock.

  [[nodiscard]] UcxWorker& worker() { return worker_; }
  [[nodiscard]] UcxInbox& inbox() { return inbox_; }
  [[nodiscard]] std::int64_t last_empty_poll() const { return last_empty_poll_; }

  /// It gets the envelopes that are addressed to `key`.
  void add(std::uint64_t key, UcxClient& client) { clients_[key] = &client; }
  /// Over TCP. Afterwards nothing of the client is touched. It gives back `connections`, and may
  /// unlock meanwhile.
  void remove(std::uint64_t key, std::span<UcxConnection* const> connections, Lock& lock) noexcept;
  /// One that has neither broken nor stalled. It connects only once there is something to send.
  UcxConnection& take_connection(const UcxAddress& address);

  /// Throws ResourceError if there is no descriptor with which to connect to `rank`.
  void send(UcxConnection& connection, int rank, OutgoingEnvelope& envelope);
  /// Whether UCX has done with it, even if it has failed.
  bool has_done_with(OutgoingEnvelope& envelope);
  /// Whether the other end has the connection's first `envelopes`, or never will.
  bool has_flushed(UcxConnection& connection, std::uint64_t envelopes);
  /// True if anything has moved, for any client.
  bool poll();

  [[nodiscard]] bool has_heard(const UcxAddress& from) const { return ports_.contains(from.id); }
  [[nodiscard]] InboundState inbound_state(const UcxAddress& from) const;

 private:
  ArrivedMessage* on_envelope(const UcxEnvelope& envelope);
  void connect(UcxConnection& connection);
  void queue(UcxConnection& connection, OutgoingEnvelope& envelope);
  void start(UcxConnection& connection, OutgoingEnvelope& envelope);
  /// Ends the sends that it can, and starts those whose turn it is.
  void advance(UcxConnection& connection);
  void disconnect(UcxConnection& connection);

  std::mutex mutex_;
  std::atomic<int> waiters_{0};
  std::atomic<bool> has_stopped_listening_{false};
  UcxAddress address_;
  std::unordered_map<std::uint64_t, UcxClient*> clients_;
  std::list<UcxConnection> connections_;
  /// Those with an envelope that has not ended.
  std::vector<UcxConnection*> busy_;
  /// By the id of each worker that has sent to this one: the port that it last did so from, or 0,
  /// and the one before that, since a connection that has stalled may be in use beside its
  /// successor.
  std::unordered_map<std::uint64_t, std::array<std::uint16_t, 2>> ports_;
  std::int64_t last_empty_poll_ = 0;
  UcxInbox inbox_;
  /// Declared after the memory that it uses, so that it is destroyed first.
  UcxWorker worker_;
  /// Only over TCP.
  std::optional<InboundSockets> inbound_;
};

}  // namespace allfold::transport
