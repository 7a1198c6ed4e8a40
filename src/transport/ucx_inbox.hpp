// Receives envelopes. It reads each in UCX's own buffer, so enclosed data is copied only once if
// its receive has been posted.
#pragma once

#include <atomic>
#include <deque>
#include <exception>
#include <functional>
#include <vector>

#include "transport/ucx_envelope.hpp"
#include "transport/ucx_worker.hpp"

namespace allfold::transport {

struct ArrivedMessage;

/// One of the transports that use a worker.
class UcxClient {
 public:
  /// Returns where the message is to be kept, or null to drop it.
  virtual ArrivedMessage* on_envelope(const UcxEnvelope& envelope) = 0;

  void note_bytes() {
    has_news.store(true, std::memory_order_relaxed);
    last_bytes_at.store(coarse_nanoseconds(), std::memory_order_relaxed);
  }

  /// Set when any thread has moved its bytes.
  std::atomic<bool> has_news{false};
  /// By `coarse_nanoseconds`.
  std::atomic<std::int64_t> last_bytes_at{0};
  /// An exception must not pass through UCX, so it waits here.
  std::exception_ptr failure;

 protected:
  ~UcxClient() = default;
};

/// A message whose envelope has arrived.
struct ArrivedMessage {
  UcxClient* client = nullptr;
  MessageHeader header{};
  std::size_t enclosed = 0;
  /// Where the enclosed data goes: to its receive, or to `buffer` until there is one.
  std::byte* data = nullptr;
  std::vector<std::byte> buffer{};
  std::size_t received = 0;
  /// The end of the last bytes received. Fragments on different connections may leave gaps.
  std::size_t extent = 0;
  SendTime sent{};
};

class UcxInbox {
 public:
  /// As `UcxClient::on_envelope`. It must not throw.
  using Handler = std::function<ArrivedMessage*(const UcxEnvelope&)>;

  UcxInbox(std::uint64_t tag, Handler handler) : tag_(tag), handler_(std::move(handler)) {}

  /// Replaces the receives that UCX has used. The inbox must outlive the worker.
  void post_receives(UcxWorker& worker);
  /// Gives the enclosed data its destination, and moves there what has already come.
  void deliver_to(ArrivedMessage& message, std::byte* data);
  /// Drops the rest of each message for `client` that has begun to arrive.
  void forget(const UcxClient& client);

 private:
  struct EnvelopeReceive final : UcxFragmentReader {
    explicit EnvelopeReceive(UcxInbox& inbox) : inbox(inbox) {}
    void read(std::size_t offset, std::span<const std::byte> fragment) noexcept override;

    UcxInbox& inbox;
    UcxOperation operation{};
    bool is_matched = false;
    /// Null unless enclosed data is still to come.
    ArrivedMessage* message = nullptr;
  };

  ArrivedMessage* open(std::span<const std::byte> fragment) noexcept;

  std::uint64_t tag_;
  Handler handler_;
  std::deque<EnvelopeReceive> receives_;
  std::vector<std::vector<std::byte>> spare_buffers_;
};

}  // namespace allfold::transport
