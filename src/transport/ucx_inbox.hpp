// Receives envelopes. It reads each in UCX's own buffer, so enclosed data is copied only once if
// its receive has been posted.
#pragma once

#include <deque>
#include <exception>
#include <functional>
#include <vector>

#include "transport/ucx_envelope.hpp"
#include "transport/ucx_worker.hpp"

namespace allfold::transport {

/// A message whose envelope has arrived.
struct ArrivedMessage {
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
  /// Returns where the message is to be kept, or null to drop it.
  using Handler = std::function<ArrivedMessage*(const UcxEnvelope&)>;

  UcxInbox(int rank, int ranks, std::uint64_t tag, Handler handler)
      : rank_(rank), ranks_(ranks), tag_(tag), handler_(std::move(handler)) {}

  /// Replaces the receives that UCX has used. The inbox must outlive the worker.
  void post_receives(UcxWorker& worker);
  /// Gives the enclosed data its destination, and moves there what has already come.
  void deliver_to(ArrivedMessage& message, std::byte* data);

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

  ArrivedMessage* open(std::span<const std::byte> fragment);

  int rank_;
  int ranks_;
  std::uint64_t tag_;
  Handler handler_;
  std::deque<EnvelopeReceive> receives_;
  std::vector<std::vector<std::byte>> spare_buffers_;
  /// An exception must not pass through UCX, so it waits here.
  std::exception_ptr failure_;
};

}  // namespace allfold::transport
