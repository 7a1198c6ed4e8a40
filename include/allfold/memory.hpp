// Memory for zero-copy collectives: other ranks can read it in place.
#pragma once

#include <cstddef>
#include <memory>

#include "allfold/export.hpp"
#include "allfold/types.hpp"

namespace allfold {

/// At least 256-byte aligned; null for 0 bytes. Collectives on such host memory are zero-copy:
/// every process that shares a communicator with this one can read it. A forked child shares it
/// with its parent.
[[nodiscard]] ALLFOLD_API void* allocate(std::size_t bytes, Device device);
/// The same. On a GPU, the memory is from CUDA's virtual memory management, in units of 2 MiB, so
/// `cuMemExportToShareableHandle` can export it and `cudaIpcGetMemHandle` cannot.
[[nodiscard]] ALLFOLD_API void* allocate_exportable(std::size_t bytes, Device device);
/// `allocate` on the CPU, except that what a forked child writes there stays in the child.
[[nodiscard]] ALLFOLD_API void* allocate_copy_on_fork(std::size_t bytes);
/// Frees what any of those returned; null is ignored. GPU memory that peers have imported for
/// zero-copy is freed once they have unmapped it.
ALLFOLD_API void deallocate(void* memory);

/// Copies between host and GPU memory in any direction, after the work on `stream`, and waits.
ALLFOLD_API void copy(void* to, const void* from, std::size_t bytes, Stream stream = {});

struct Deallocate {
  void operator()(void* memory) const { deallocate(memory); }
};

/// Owns what `allocate` returned.
template <class T>
using Allocation = std::unique_ptr<T[], Deallocate>;

/// `count` uninitialised elements.
template <class T>
[[nodiscard]] Allocation<T> allocate_array(std::size_t count, Device device) {
  constexpr std::size_t most = ~std::size_t{0};
  const std::size_t bytes = count > most / sizeof(T) ? most : count * sizeof(T);
  return Allocation<T>{static_cast<T*>(allocate(bytes, device))};
}

}  // namespace allfold
