#include "transport/self_test.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "util/back_off.hpp"
#include "util/math.hpp"
#include "util/text.hpp"

namespace allfold::transport {
namespace {

std::vector<std::byte> test_pattern(std::uint64_t seed) {
  std::vector<std::byte> pattern(self_test_bytes);
  for (std::size_t index = 0; index < pattern.size(); ++index)
    pattern[index] = static_cast<std::byte>(mix_into(seed, index));
  return pattern;
}

TransportRequest test_request(int peer, bool sends, std::span<std::byte> data) {
  return {peer, 0, sends, data.data(), {0, {}, 0, data.size()}};
}

std::string run_test_requests(NetworkTransport& network, std::span<TransportRequest> requests,
                              Seconds limit, const std::function<void()>& check) {
  const Clock::time_point deadline = deadline_after(limit);
  std::string problem;
  const auto has_ended = [&] {
    // A rank that was stopped for a while gets one more look.
    const bool is_late = Clock::now() >= deadline;
    do {
      for (TransportRequest& request : requests) {
        if (!request.done) network.advance(request);
      }
    } while (network.progress());
    for (const TransportRequest& request : requests) {
      if (request.done) continue;
      if (const auto reason = network.connection_error(request.peer)) {
        problem = concat("a test message to rank ", request.peer, " failed: ", *reason);
      } else if (is_late && problem.empty()) {
        problem = concat("a test message ", request.sends ? "to" : "from", " rank ", request.peer,
                         " did not arrive within ", limit.count(), " s");
      }
    }
    return !problem.empty() || std::ranges::all_of(requests, &TransportRequest::done);
  };
  poll_until(growing_sleeps, has_ended, [&](Clock::time_point) { check(); });
  return problem;
}

}  // namespace

std::vector<int> self_test_partners(const std::vector<std::uint64_t>& hosts, int rank) {
  std::map<std::uint64_t, std::vector<int>> by_host;
  for (int each = 0; each < std::ssize(hosts); ++each) by_host[hosts[each]].push_back(each);
  std::set<int> partners;
  const std::vector<int>* previous = &by_host.rbegin()->second;
  for (const auto& [host, ranks] : by_host) {
    for (std::size_t index = 0; index < previous->size(); ++index) {
      const int one = (*previous)[index];
      const int other = ranks[(index + 1) % ranks.size()];
      if (one == rank) partners.insert(other);
      if (other == rank) partners.insert(one);
    }
    previous = &ranks;
  }
  return {partners.begin(), partners.end()};
}

std::string test_links(NetworkTransport& network, int rank, std::span<const int> partners,
                       std::span<std::byte> memory, const std::function<void()>& check,
                       Seconds limit) {
  std::vector<TransportRequest> requests;
  for (const int partner : partners) {
    for (const bool sends : {true, false}) {
      const auto data = memory.subspan(requests.size() * self_test_bytes, self_test_bytes);
      std::ranges::copy(test_pattern(rank), data.begin());
      requests.push_back(test_request(partner, sends, data));
    }
  }
  std::string problem = run_test_requests(network, requests, limit, check);
  if (!problem.empty()) return problem;
  for (TransportRequest& request : requests) {
    const std::span data{request.data, self_test_bytes};
    if (!request.sends && !std::ranges::equal(data, test_pattern(request.peer)))
      problem = concat("a test message from rank ", request.peer, " arrived damaged");
    request = test_request(request.peer, request.sends, {});
  }
  // A long send needs its receiver's progress to end, so each rank waits to hear that it has ended.
  const std::string last_problem = run_test_requests(network, requests, limit, check);
  return problem.empty() ? last_problem : problem;
}

std::string test_gpu_memory(NetworkTransport& network, std::span<std::byte> gpu_memory,
                            std::span<std::byte> memory, const GpuCopy& copy, Seconds limit) {
  const std::span host = memory.first(self_test_bytes);
  std::uint64_t seed = 0;
  for (const std::span gpu : {gpu_memory.first(host.size()), gpu_memory.last(host.size())}) {
    for (const bool to_gpu : {true, false}) {
      const std::vector<std::byte> pattern = test_pattern(++seed);
      if (to_gpu) {
        std::ranges::copy(pattern, host.begin());
      } else {
        copy(gpu.data(), pattern.data(), pattern.size());
      }
      std::array requests{test_request(0, to_gpu, host), test_request(0, !to_gpu, gpu)};
      std::string problem = run_test_requests(network, requests, limit, [] {});
      if (!problem.empty()) return problem;
      std::vector arrived(host.begin(), host.end());
      if (to_gpu) copy(arrived.data(), gpu.data(), gpu.size());
      if (arrived != pattern)
        return concat("the NIC ", to_gpu ? "wrote" : "read", " other bytes than the GPU sees");
    }
  }
  return {};
}

}  // namespace allfold::transport
