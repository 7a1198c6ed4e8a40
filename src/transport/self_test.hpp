// Set-up trusts RDMA only once data has come through it intact.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "transport/transport.hpp"

namespace allfold::transport {

/// The length of a test's messages, for which RDMA takes its zero-copy path.
inline constexpr std::size_t self_test_bytes = 2 * most_copied_bytes;
inline constexpr Seconds time_for_self_test{5};

/// The ranks with which `rank` tests its link, and which test theirs with it. `hosts` has a key for
/// each rank. Partners are on neighbouring hosts and in different places there, so that the test
/// also finds NICs that reach only their counterparts.
std::vector<int> self_test_partners(const std::vector<std::uint64_t>& hosts, int rank);

// These return what went wrong, or an empty text. After a failure the transport can only be
// destroyed. `memory` is host memory that outlives it.

/// Exchanges messages with the partners. `memory` has room for two with each. `check` runs now and
/// then, and may throw.
std::string test_links(NetworkTransport& network, int rank, std::span<const int> partners,
                       std::span<std::byte> memory, const std::function<void()>& check,
                       Seconds limit);

/// Moves a pattern into and out of each end of `gpu_memory`, through a transport whose only rank
/// sends to itself. `memory` has room for one message. The GPU memory's contents are lost.
std::string test_gpu_memory(NetworkTransport& network, std::span<std::byte> gpu_memory,
                            std::span<std::byte> memory, const GpuCopy& copy,
                            Seconds limit = time_for_self_test);

}  // namespace allfold::transport
