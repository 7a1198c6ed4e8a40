// The network transport by itself, used as a GPU's proxy uses it.
#include <dlfcn.h>

#include <cstring>

#include "net/transports.hpp"
#include "transport/self_test.hpp"

namespace allfold::test {
namespace {

constexpr std::array<std::size_t, 12> sizes{
    0,        1,         1200,    16300,     16 << 10, (16 << 10) + 1,
    64 << 10, 256 << 10, 300'001, 512 << 10, 1 << 20,  (1 << 20) + 1};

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

using transport::self_test_bytes;

// Host memory stands in for the GPU's.
TEST_F(ProcessesWithTransports, TheSelfTestOfGpuMemoryFindsBytesThatTheGpuDoesNotSee) {
  on_transports(1, [](NetworkTransport& network, int /*rank*/) {
    std::vector<std::byte> gpu(3 * self_test_bytes);
    std::vector<std::byte> host(self_test_bytes);
    const auto problem_if_wrong = [&](int wrong_copy) {
      int copies = 0;
      const auto copy = [&](void* to, const void* from, std::size_t bytes) {
        std::memcpy(to, from, bytes);
        if (++copies == wrong_copy) static_cast<std::byte*>(to)[bytes / 2] ^= std::byte{1};
      };
      return transport::test_gpu_memory(network, gpu, host, copy);
    };
    EXPECT_EQ(problem_if_wrong(0), "");
    for (const int copy : {1, 2, 3, 4})
      expect_mentions(problem_if_wrong(copy), {copy % 2 == 1 ? "NIC wrote" : "NIC read"});
  });
}

TEST_F(ProcessesWithTransports, TheSelfTestOfALinkEndsIfThePartnerIsSilent) {
  on_transports(2, [](NetworkTransport& network, int rank) {
    static std::vector<std::byte> memory(2 * self_test_bytes);
    const auto test = [&](double limit) {
      return transport::test_links(
          network, rank, std::array{1 - rank}, memory, [] {}, Seconds{limit});
    };
    EXPECT_EQ(test(60), "");
    if (rank == 0) expect_mentions(test(0.2), {"rank 1 did not arrive within 0.2 s"});
  });
}

TEST(SelfTestPartners, AreMutualAndOnOtherHosts) {
  for (const Layout layout : {"ab", "aabb", "aaab", "abcabca", "aaaabbbbccccdddd"}) {
    const std::vector<std::uint64_t> hosts(layout.begin(), layout.end());
    for (int rank = 0; rank < std::ssize(hosts); ++rank) {
      const std::vector<int> partners = transport::self_test_partners(hosts, rank);
      EXPECT_FALSE(partners.empty()) << layout;
      for (const int partner : partners) {
        EXPECT_NE(hosts[partner], hosts[rank]);
        EXPECT_EQ(std::ranges::count(transport::self_test_partners(hosts, partner), rank), 1);
      }
    }
  }
  EXPECT_EQ(transport::self_test_partners({1, 1, 2, 2}, 0), std::vector{3});
}

TEST_F(ProcessesWithTransports, OverTcpNoGpuMemoryIsRegisteredAndCudaIsNotLoaded) {
  const ScopedVariable no_rdma("NCCL_IB_DISABLE", "1");
  const auto body = [](NetworkTransport& network, int /*rank*/) {
    std::vector<std::byte> memory(1 << 20);
    EXPECT_FALSE(network.uses_rdma());
    EXPECT_FALSE(network.may_reach_gpu_memory());
    EXPECT_FALSE(network.register_gpu_memory(memory, nullptr));
    EXPECT_EQ(dlopen("libuct_cuda.so.0", RTLD_LAZY | RTLD_NOLOAD), nullptr);
  };
  on_transports(2, body, "0000:1b:00.0");
}

}  // namespace
}  // namespace allfold::test
