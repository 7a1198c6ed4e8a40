// The network transport by itself, used as a GPU's proxy uses it.
#include "transport/transport.hpp"

#include <thread>

#include "net/hosts.hpp"

namespace allfold::test {
namespace {

using transport::NetworkTransport;
using transport::TransportRequest;

constexpr std::array<std::size_t, 11> sizes{
    0,         1,       1200,      16 << 10, (16 << 10) + 1, 64 << 10,
    256 << 10, 300'001, 512 << 10, 1 << 20,  (1 << 20) + 1};

class Transports : public AcrossHosts {
 protected:
  using Body = std::function<void(NetworkTransport& network, int rank)>;

  /// Each rank is a process and a host. The transports last until all ranks have ended `body`.
  static void on_transports(int size, const Body& body) {
    const auto id = shared<UniqueId>();
    const auto posted = shared<std::atomic<bool>>();
    const auto ended = shared<std::atomic<int>>();
    std::vector<Child> ranks;
    ranks.reserve(size);
    for (int rank = 0; rank < size; ++rank) {
      ranks.emplace_back([&] {
        if (rank == 0) *id = UniqueId::generate();
        if (rank == 0) *posted = true;
        wait_until([&] { return posted->load(); });
        const ScopedVariable host("ALLFOLD_HOST_ID", std::to_string(rank));
        const Settings settings = read_settings();
        bootstrap::Bootstrap all(bootstrap::rendezvous_for(*id, size, rank), Seconds{60}, nullptr,
                                 settings);
        const auto network =
            transport::make_network_transport(all, bootstrap::loopback, true, settings);
        all.finish();
        body(*network, rank);
        ++*ended;
        progress_until(*network, [&] { return *ended == size; });
      });
    }
    join_all(ranks);
  }

  static void progress_until(NetworkTransport& network, const std::function<bool()>& done) {
    for (const double deadline = now() + 60; !done();) {
      ASSERT_LT(now(), deadline);
      if (!network.progress()) std::this_thread::yield();
    }
  }

  static void complete(NetworkTransport& network, std::span<TransportRequest> requests) {
    progress_until(network, [&] {
      for (TransportRequest& request : requests) {
        if (!request.done) network.advance(request);
      }
      return std::ranges::all_of(requests, &TransportRequest::done);
    });
  }
};

class ProcessesWithTransports : public Transports {};

std::vector<std::byte> pattern(std::size_t bytes, unsigned seed) {
  std::vector<std::byte> data(bytes);
  std::byte* const first = data.data();
  for (std::size_t index = 0; index < bytes; index += 61)
    first[index] = static_cast<std::byte>(1 + (index / 61 + seed) % 251);
  return data;
}

TransportRequest request_for(int peer, int channel, bool sends, std::span<std::byte> data) {
  return {peer, channel, sends, data.data(), {1, {}, 0, data.size()}};
}

TEST_F(ProcessesWithTransports, EverySizeArrivesOnEveryChannelFromSeveralPeersAtOnce) {
  on_transports(3, [](NetworkTransport& network, int rank) {
    for (int round = 0; round < 3; ++round) {
      std::vector<std::vector<std::byte>> buffers;
      std::vector<TransportRequest> requests;
      for (int channel = 0; channel < transport::network_channels; ++channel) {
        const std::size_t bytes = sizes[(channel + round) % sizes.size()];
        for (const int peer : {(rank + 1) % 3, (rank + 2) % 3}) {
          requests.push_back(request_for(peer, channel, true,
                                         buffers.emplace_back(pattern(bytes, rank + channel))));
          requests.push_back(request_for(peer, channel, false, buffers.emplace_back(bytes)));
        }
      }
      complete(network, requests);
      for (std::size_t index = 1; index < requests.size(); index += 2) {
        const TransportRequest& request = requests[index];
        EXPECT_TRUE(buffers[index] == pattern(request.header.bytes, request.peer + request.channel))
            << request.header.bytes;
      }
    }
  });
}

TEST_F(ProcessesWithTransports, AReceiveMayBePostedWhileItsMessageArrivesOrAfterwards) {
  on_transports(2, [](NetworkTransport& network, int rank) {
    for (const int polls : {0, 1000}) {
      for (const std::size_t bytes : sizes) {
        std::vector<std::byte> data = pattern(bytes, rank);
        std::array requests{request_for(1 - rank, 5, rank == 0, data),
                            request_for(1 - rank, 6, rank == 1, {})};
        if (rank == 1) {
          progress_until(network, [&] { return network.has_message(0, 5); });
          for (int poll = 0; poll < polls; ++poll) network.progress();
        }
        complete(network, requests);
        EXPECT_TRUE(data == pattern(bytes, 0)) << bytes;
      }
    }
  });
}

TEST_F(ProcessesWithTransports, AnUnexpectedMessageWritesNothing) {
  const auto posted = shared<std::atomic<int>>();
  const auto refused = shared<std::atomic<int>>();
  on_transports(2, [&](NetworkTransport& network, int rank) {
    // The transport may use them until it is destroyed.
    static std::array<std::vector<std::byte>, sizes.size()> buffers;
    static std::array<TransportRequest, sizes.size()> requests;
    for (int channel = 0; channel < std::ssize(sizes); ++channel) {
      std::vector<std::byte>& data = buffers[channel] = pattern(sizes[channel], rank);
      TransportRequest& request = requests[channel] =
          request_for(1 - rank, channel, rank == 0, data);
      request.header.collective += rank;
      if (rank == 0) wait_until([&] { return *posted > channel; });
      progress_until(network, [&] {
        if (!request.done) network.advance(request);
        if (rank == 1) *posted = channel + 1;
        return rank == 0 ? *refused > channel : request.unexpected.has_value();
      });
      if (rank == 0) continue;
      EXPECT_EQ(request.unexpected->collective, 1);
      for (int poll = 0; poll < 1000; ++poll) network.progress();
      EXPECT_TRUE(data == pattern(sizes[channel], 1)) << sizes[channel];
      ++*refused;
    }
  });
}

}  // namespace
}  // namespace allfold::test
