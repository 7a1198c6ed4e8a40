#pragma once

#include <cstddef>

namespace allfold::cuda {

/// Throws InvalidArgumentError, naming `argument`, unless kernels on `device` can use the memory.
void check_reachable(const char* argument, const void* data, std::size_t bytes, int device);

}  // namespace allfold::cuda
