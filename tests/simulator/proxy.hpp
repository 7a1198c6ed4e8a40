// A model of the proxy and the network (gpu/device/protocol/proxy.hpp). Its threads run on the
// simulated machine, so they see a kernel's stores only once those are public.
#pragma once

#include <deque>
#include <list>
#include <map>
#include <tuple>
#include <vector>

#include "gpu/device/protocol/proxy.hpp"
#include "simulator/job.hpp"
#include "simulator/machine.hpp"

namespace allfold::simulator {

/// Carries messages in order on each channel from one rank to another.
struct ModelNetwork {
  struct SentMessage {
    protocol::TransferRequest asked;
    testing::Bytes data;
  };
  struct OrderedChannel {
    std::deque<SentMessage> messages;
    std::uint64_t sent = 0;
    std::uint64_t awaited = 0;
    std::uint64_t received = 0;
  };

  /// Whether a send finishes only once it has been received, as a long one does.
  bool waits_for_receiver = false;
  /// By sender, receiver, lane, and being a collective's.
  std::map<std::tuple<int, int, int, bool>, OrderedChannel> channels;

  /// Whether a request made no sense, or did not match the other end's.
  bool has_seen_bad_request = false;
  int transfers_on_gpu = 0;
  /// How often a proxy found a block waiting for room in a queue, and came to a queue's end.
  int full_queues = 0;
  int wraps = 0;
};

/// One rank's.
class ModelProxy {
 public:
  ModelProxy(Machine& machine, ModelNetwork& network, const protocol::ProxyEndpoint& endpoint,
             Defect defect)
      : machine_(machine), network_(network), endpoint_(endpoint), defect_(defect) {}

  /// The body of the thread for one connection.
  void serve(int connection, const std::function<bool()>& has_ended);

 private:
  struct OpenTransfer {
    protocol::TransferRequest asked;
    /// Once it is under way: its number on its channel, from 1.
    std::uint64_t number = 0;
  };

  void read(void* value, const void* address, std::size_t bytes);
  void write(void* address, const void* value, std::size_t bytes);
  void publish(std::uint64_t& word, std::uint64_t value);
  bool take(int connection, std::uint64_t position, std::list<OpenTransfer>& transfers);
  [[nodiscard]] bool makes_sense(const protocol::TransferRequest& asked) const;
  /// Returns whether it has finished.
  bool advance(OpenTransfer& transfer);
  void count_unfinished(int change);

  Machine& machine_;
  ModelNetwork& network_;
  protocol::ProxyEndpoint endpoint_;
  Defect defect_;
  int unfinished_ = 0;
};

}  // namespace allfold::simulator
