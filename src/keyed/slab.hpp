// Memory for small records that one thread makes and another frees.
#pragma once

#include <cstddef>

namespace allfold::keyed {

/// With malloc, making and freeing the records of a small collective takes longer than running it.
/// Here each thread cuts them off a slab of its own, which goes when the last of them has.
void* take_from_slab(std::size_t bytes);
void return_to_slab(void* memory, std::size_t bytes) noexcept;

/// A base for classes whose objects come from there.
struct OnSlab {
  static void* operator new(std::size_t bytes) { return take_from_slab(bytes); }
  static void operator delete(void* memory, std::size_t bytes) { return_to_slab(memory, bytes); }
};

template <class T>
struct SlabAllocator {
  using value_type = T;

  SlabAllocator() = default;
  template <class Other>
  SlabAllocator(const SlabAllocator<Other>& /*other*/) {}

  T* allocate(std::size_t count) { return static_cast<T*>(take_from_slab(count * sizeof(T))); }
  void deallocate(T* memory, std::size_t count) { return_to_slab(memory, count * sizeof(T)); }
  bool operator==(const SlabAllocator&) const = default;
};

/// Such records, and the buffers that they name, are mostly in another core's cache or in none.
inline void prefetch(const void* memory, std::size_t bytes) {
  for (std::size_t at = 0; at < bytes; at += 64)
    __builtin_prefetch(static_cast<const std::byte*>(memory) + at);
}

}  // namespace allfold::keyed
