// One rank's end of UCX: tagged messages to and from the other ranks.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "transport/ucx.hpp"
#include "util/clock.hpp"

namespace allfold::transport {

/// A send or a receive. One that has failed never ends; `connection_error` says why.
struct UcxOperation {
  int peer = -1;
  UcxRequest* request = nullptr;
  bool failed = false;
};

/// Reads a message piece by piece, in UCX's own buffers. The piece at offset 0 comes first.
class UcxFragmentReader {
 public:
  virtual void read(std::size_t offset, std::span<const std::byte> fragment) noexcept = 0;

 protected:
  ~UcxFragmentReader() = default;
};

struct UcxRegistration {
  std::span<std::byte> memory;
  ucs_memory_type_t type;
  /// The last copy ends the registration.
  std::shared_ptr<ucp_mem> handle;
};

/// One thread at a time calls it, and only `progress` and `flush` let UCX work.
class UcxWorker {
 public:
  UcxWorker(const Ucx& ucx, const UcxDevices& devices, int ranks);
  UcxWorker(const UcxWorker&) = delete;
  UcxWorker& operator=(const UcxWorker&) = delete;
  /// Nothing can take a send back from UCX. But once its worker is gone, it moves no byte.
  ~UcxWorker();

  [[nodiscard]] std::vector<std::byte> address() const;
  /// What `address` gives on each rank.
  void set_addresses(std::vector<std::vector<std::byte>> addresses) {
    addresses_ = std::move(addresses);
  }

  /// Throws ResourceError. Any worker on the same devices can use the result.
  [[nodiscard]] UcxRegistration register_memory(std::span<std::byte> memory,
                                                ucs_memory_type_t type) const;
  /// From now on, sends and receives within its memory use it.
  void add(const UcxRegistration& registration) { registrations_.push_back(registration); }

  /// The first to a peer connects to it.
  UcxOperation send(int peer, std::uint64_t tag, std::span<const std::byte> data);
  /// The parts travel as one message. The list, too, must stay in place until the send has ended.
  UcxOperation send(int peer, std::uint64_t tag, std::span<const ucp_dt_iov_t> parts);
  /// From anyone who has the tag. A failure is put down to `peer`.
  UcxOperation receive(int peer, std::uint64_t tag, std::span<std::byte> data);
  UcxOperation receive(int peer, std::uint64_t tag, UcxFragmentReader& reader);
  bool has_ended(UcxOperation& operation);

  bool progress();
  /// When `progress` last found bytes from anyone, by `coarse_nanoseconds`.
  [[nodiscard]] std::int64_t last_received() const { return last_received_; }
  /// Until each peer has all that was sent to it, or is no longer worth waiting for.
  void flush(const std::function<bool(int)>& is_worth_waiting);
  [[nodiscard]] std::optional<std::string> connection_error(int peer) const;

 private:
  struct UcxEndpoint {
    ucp_ep_h endpoint = nullptr;
    ucs_status_t status = UCS_OK;
  };

  using WorkerHandle = std::unique_ptr<ucp_worker, decltype(Ucx::worker_destroy)>;

  [[nodiscard]] WorkerHandle make_worker() const;
  [[nodiscard]] ucp_request_param_t params_for(std::span<const std::byte> data) const;
  void append_address(std::vector<std::byte>& bytes, const WorkerHandle& worker) const;
  /// From one of this rank's workers to the other worker of `rank`.
  void connect(UcxEndpoint& peer, const WorkerHandle& from, int rank);
  void close(const UcxEndpoint& peer, const WorkerHandle& worker) const;
  UcxOperation start_send(int peer, std::uint64_t tag, const void* buffer, std::size_t count,
                          const ucp_request_param_t& params);
  UcxOperation note_start(int peer, void* request, bool sends);

  const Ucx& ucx_;
  ucp_context_h context_;
  bool is_rdma_;
  std::vector<UcxRegistration> registrations_;
  /// With one worker for both, two ranks would share a TCP connection. UCX aborts if a rank goes
  /// away while they agree on which.
  WorkerHandle sender_, receiver_;
  std::vector<std::vector<std::byte>> addresses_;
  std::vector<UcxEndpoint> peers_;
  /// By rank, for the receiving worker. They are made only in order to be closed.
  std::vector<UcxEndpoint> inbound_;
  /// Those under way.
  std::vector<UcxRequest*> requests_;
  std::size_t sends_under_way_ = 0;
  unsigned idle_polls_ = 0;
  std::int64_t last_received_ = 0;
};

/// The TCP sockets on which a UCX worker receives. UCX does not tell a receiver that a connection
/// has ended, or that it has stopped listening, so this asks the kernel.
class InboundSockets {
 public:
  /// Finds this process's listening socket whose port is in the worker's `address`.
  explicit InboundSockets(std::span<const std::byte> address);

  /// How many connections it has accepted and not yet read to their end. Nothing if that cannot be
  /// told, as when data does not travel over TCP.
  [[nodiscard]] std::optional<int> connections() const;
  /// UCX closes the socket for good when it cannot accept a connection.
  [[nodiscard]] bool has_stopped_listening() const;

 private:
  int listener_ = -1;
  std::uint16_t port_ = 0;
};

}  // namespace allfold::transport
