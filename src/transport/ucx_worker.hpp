// One end of UCX: tagged messages to and from other workers.
#pragma once

#include <deque>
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

/// One thread at a time calls it, and only `progress` and `disconnect` let UCX work.
class UcxWorker {
 public:
  UcxWorker(const Ucx& ucx, const UcxDevices& devices);
  UcxWorker(const UcxWorker&) = delete;
  UcxWorker& operator=(const UcxWorker&) = delete;
  /// Nothing can take a send back from UCX. But once its worker is gone, it moves no byte.
  ~UcxWorker();

  [[nodiscard]] std::vector<std::byte> address() const;
  /// Returns a number for the worker that has that `address`.
  int add_peer(std::vector<std::byte> address);
  /// Once it is disconnected, and no operation with it is left.
  void remove_peer(int peer) { peers_[peer] = {}; }
  [[nodiscard]] bool leads_to(int peer, const std::vector<std::byte>& address) const {
    return peers_[peer].address == address;
  }
  /// Whether it is neither connected nor broken.
  [[nodiscard]] bool must_connect(int peer) const {
    return peers_[peer].out.endpoint == nullptr && peers_[peer].out.status == UCS_OK;
  }
  void connect(int peer) { connect(peers_[peer].out, sender_, peer); }
  /// Drops the sends that are under way, which must then be forgotten.
  void disconnect(int peer);

  /// Throws ResourceError. Any worker on the same devices can use the result.
  [[nodiscard]] UcxRegistration register_memory(std::span<std::byte> memory,
                                                ucs_memory_type_t type) const;
  /// From now on, sends and receives within its memory use it.
  void add(const UcxRegistration& registration) { registrations_.push_back(registration); }

  /// Not while it `must_connect`.
  UcxOperation send(int peer, std::uint64_t tag, std::span<const std::byte> data);
  /// The parts travel as one message. The list, too, must stay in place until the send has ended.
  UcxOperation send(int peer, std::uint64_t tag, std::span<const ucp_dt_iov_t> parts);
  /// From anyone who has the tag. A failure is put down to `peer`, if there is one.
  UcxOperation receive(int peer, std::uint64_t tag, std::span<std::byte> data);
  UcxOperation receive(std::uint64_t tag, UcxFragmentReader& reader);
  /// It ends once the peer has all that was sent to it.
  UcxOperation flush(int peer);
  bool has_ended(UcxOperation& operation);
  void forget(UcxOperation& operation);

  bool progress();
  [[nodiscard]] std::optional<std::string> connection_error(int peer) const;

 private:
  struct UcxEndpoint {
    ucp_ep_h endpoint = nullptr;
    ucs_status_t status = UCS_OK;
  };

  struct UcxRemoteWorker {
    /// Empty if its number is free.
    std::vector<std::byte> address;
    UcxEndpoint out;
    /// For the receiving worker. It is made only in order to be closed.
    UcxEndpoint in;
  };

  using WorkerHandle = std::unique_ptr<ucp_worker, decltype(Ucx::worker_destroy)>;

  [[nodiscard]] WorkerHandle make_worker() const;
  [[nodiscard]] ucp_request_param_t params_for(std::span<const std::byte> data) const;
  void append_address(std::vector<std::byte>& bytes, const WorkerHandle& worker) const;
  /// From one of these two workers to the other one of `peer`.
  void connect(UcxEndpoint& end, const WorkerHandle& from, int peer);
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
  std::deque<UcxRemoteWorker> peers_;
  /// Those under way.
  std::vector<UcxRequest*> requests_;
  std::size_t sends_under_way_ = 0;
  unsigned idle_polls_ = 0;
};

}  // namespace allfold::transport
