#include "gpu/memory/payload_pool.hpp"

#include <bit>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

#include "gpu/memory/deferred_free.hpp"
#include "util/process.hpp"
#include "util/text.hpp"

namespace allfold::gpu {
namespace {

/// How much is kept for later groups, beside what is in use.
constexpr std::size_t most_idle_bytes = std::size_t{32} << 20U;

using PayloadPool = std::vector<std::shared_ptr<PinnedPayload>>;

}  // namespace

std::shared_ptr<const PinnedPayload> pin_payload(const GpuDevice& gpu,
                                                 std::span<const std::byte> work) {
  const RelaxedCapture relaxed;
  const std::size_t capacity = std::bit_ceil(work.size());
  auto& [mutex, pools] = per_process<Guarded<std::map<const GpuDevice*, PayloadPool>>>();
  const std::lock_guard lock(mutex);
  PayloadPool& pool = pools[&gpu];
  std::shared_ptr<PinnedPayload> found;
  std::size_t idle_bytes = 0;
  std::erase_if(pool, [&](const std::shared_ptr<PinnedPayload>& payload) {
    if (payload.use_count() > 1 || cudaEventQuery(payload->read.get()) != cudaSuccess) return false;
    if (!found && payload->capacity == capacity) {
      found = payload;
      return false;
    }
    if ((idle_bytes += payload->capacity) <= most_idle_bytes) return false;
    release_later(gpu, [data = payload->data] { cudaFreeHost(data); });
    return true;
  });
  if (!found) {
    pool.reserve(pool.size() + 1);
    found = std::make_shared<PinnedPayload>();
    check(cudaHostAlloc(reinterpret_cast<void**>(&found->data), capacity, cudaHostAllocMapped),
          concat("pin ", format_bytes(capacity), " of host memory for a group's calls"));
    found->capacity = capacity;
    pool.push_back(found);
  }
  std::memcpy(found->data, work.data(), work.size());
  return found;
}

}  // namespace allfold::gpu
