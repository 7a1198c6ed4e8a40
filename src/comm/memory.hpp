// Limits on the caller's buffers, and on the memory that a call needs.
#pragma once

#include <cstddef>
#include <new>
#include <string>

namespace allfold::comm {

/// All of a process's address space.
inline constexpr std::size_t longest_buffer = std::size_t{1} << 47U;

/// From this many elements on, it is worth asking the kernel whether a buffer is there.
inline constexpr std::size_t least_long_count = std::size_t{1} << 28U;

/// Why `count` elements of `element_bytes` cannot be at `data`, as the end of a sentence that gives
/// the count. Empty if they can.
std::string flaw_in_length(const void* data, std::size_t count, std::size_t element_bytes);

/// Throws ResourceError, which takes no memory from the heap.
[[noreturn]] void throw_out_of_memory();

template <class Body>
decltype(auto) or_resource_error(Body&& body) {
  try {
    return body();
  } catch (const std::bad_alloc&) {
    throw_out_of_memory();
  }
}

}  // namespace allfold::comm
