// Network transports without a communicator around them.
#pragma once

#include <thread>

#include "net/hosts.hpp"
#include "transport/transport.hpp"

namespace allfold::test {

using transport::NetworkTransport;
using transport::TransportRequest;

class ProcessesWithTransports : public AcrossHosts {
 protected:
  using Body = std::function<void(NetworkTransport& network, int rank)>;

  /// Each rank is a process and a host. The transports last until all ranks have ended `body`.
  static void on_transports(int size, const Body& body, const std::string& gpu_bus_id = {}) {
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
            transport::make_network_transport(all, bootstrap::loopback, true, settings, gpu_bus_id);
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

inline std::vector<std::byte> pattern(std::size_t bytes, unsigned seed) {
  std::vector<std::byte> data(bytes);
  std::byte* const first = data.data();
  for (std::size_t index = 0; index < bytes; index += 61)
    first[index] = static_cast<std::byte>(1 + (index / 61 + seed) % 251);
  return data;
}

inline TransportRequest request_for(int peer, int channel, bool sends, std::span<std::byte> data) {
  return {peer, channel, sends, data.data(), {1, {}, 0, data.size()}};
}

}  // namespace allfold::test
