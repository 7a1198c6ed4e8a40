// Which allocations may be lent. CUDA leaves it undefined what happens when memory is freed while
// another process has it open, so only those are lent that the library can keep from being freed.
#pragma once

#include <cstdint>
#include <memory>

namespace allfold::gpu {

/// While it exists, an allocation is likely to be used again.
struct Promise {
  /// Keeps the allocation from being freed. A loan holds it until every peer has closed the memory.
  std::shared_ptr<const void> owner;
  /// If not, the program may use the memory after the promise is gone.
  bool lasts_until_freed;
};

/// `identity` is the allocation's. The result's end wakes the lenders, and calls no CUDA function.
std::shared_ptr<const Promise> make_promise(std::uint64_t identity, Promise promise);
/// The allocation's oldest, if it has any.
std::shared_ptr<const Promise> promise_of(std::uint64_t identity);
/// Costs no call to the driver.
bool any_allocation_is_promised();

}  // namespace allfold::gpu
