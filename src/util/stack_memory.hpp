#pragma once

#include <array>
#include <cstddef>
#include <memory_resource>

namespace allfold {

/// For the containers of one small group of calls, which malloc would make twice as slow. What
/// does not fit comes from the heap.
class StackMemory : public std::pmr::monotonic_buffer_resource {
 public:
  StackMemory() : monotonic_buffer_resource(&bytes_, sizeof bytes_) {}

 private:
  alignas(std::max_align_t) std::array<std::byte, 2048> bytes_;
};

}  // namespace allfold
