// Which allocations are registered, and so may be exported. CUDA leaves it undefined what happens
// when memory is freed while another process has it open, so only those are exported that the
// library can keep from being freed.
#pragma once

#include <cstdint>
#include <memory>

namespace allfold::gpu {

/// While it exists, an allocation is likely to be used again.
struct BufferRegistration {
  /// Keeps the allocation from being freed. An export holds it until every peer has closed the
  /// memory.
  std::shared_ptr<const void> owner;
  /// If not, the program may use the memory after the registration is gone.
  bool lasts_until_freed;
};

/// `identity` is the allocation's. The result's end wakes the exporters, and calls no CUDA
/// function.
std::shared_ptr<const BufferRegistration> make_registration(std::uint64_t identity,
                                                            BufferRegistration registration);
/// The allocation's oldest, if it has any.
std::shared_ptr<const BufferRegistration> registration_of(std::uint64_t identity);
/// Costs no call to the driver.
bool any_allocation_is_registered();

}  // namespace allfold::gpu
