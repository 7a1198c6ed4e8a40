#include "allocator.hpp"

#include <ATen/ATen.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>

#include "allfold/memory.hpp"
#include "errors.hpp"

namespace allfold::pytorch {

TensorAllocator::~TensorAllocator() {
  while (!unused_.empty()) free_oldest();
}

at::Tensor TensorAllocator::allocate(std::int64_t count, const at::TensorOptions& options) {
  const auto element_bytes = static_cast<std::int64_t>(options.dtype().itemsize());
  if (count < 0 || count > std::numeric_limits<std::int64_t>::max() / element_bytes)
    refuse("a tensor cannot have ", count, " elements");
  const std::int64_t bytes = count * element_bytes;
  const c10::Device device = options.device();
  if (bytes == 0 || !(device.is_cpu() || device.is_cuda())) return at::empty({count}, options);
  if (device.is_cuda())
    return at::empty({0}, options).set_(on_gpu(bytes, device.index()).storage(), 0, {count}, {1});
  owner_.check();
  const auto release = [allocator = weak_from_this(), owner = owner_, bytes](void* data) {
    const auto alive = owner.is_this_process() ? allocator.lock() : nullptr;
    alive ? alive->give_back(data, bytes) : allfold::deallocate(data);
  };
  // With an allocator, the storage can be resized like any other.
  return at::for_blob(take(bytes), {count})
      .deleter(release)
      .options(options)
      .resizeable_storage()
      .allocator(c10::GetCPUAllocator())
      .make_tensor();
}

void* TensorAllocator::take(std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  const auto same = std::ranges::find(unused_.rbegin(), unused_.rend(), bytes, &UnusedBlock::bytes);
  void* data = nullptr;
  if (same != unused_.rend()) {
    data = same->data;
    unused_.erase(std::prev(same.base()));
    unused_bytes_ -= bytes;
  } else {
    // Sizes that never repeat must not pile up.
    while (unused_bytes_ > 2 * most_used_bytes_) free_oldest();
    data = allfold::allocate_copy_on_fork(bytes);
  }
  most_used_bytes_ = std::max(most_used_bytes_, used_bytes_ += bytes);
  return data;
}

void TensorAllocator::give_back(void* data, std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  unused_.push_back({data, bytes, Clock::now()});
  unused_bytes_ += bytes;
  used_bytes_ -= bytes;
}

void TensorAllocator::trim() {
  constexpr std::chrono::seconds longest_unused{2};
  if (unused_bytes_ == 0) return;
  const std::lock_guard lock(mutex_);
  while (!unused_.empty() && Clock::now() - unused_.front().freed_at > longest_unused)
    free_oldest();
}

void TensorAllocator::free_oldest() {
  allfold::deallocate(unused_.front().data);
  unused_bytes_ -= unused_.front().bytes;
  unused_.pop_front();
}

}  // namespace allfold::pytorch
