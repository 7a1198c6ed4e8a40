// For adapters that put Allfold behind the name of another library.
#pragma once

#include <cstdint>

#include "allfold/export.hpp"

namespace allfold {

enum class Library : std::uint8_t { nccl, gloo };

/// Says that this process uses Allfold under the name of `library`. From then on, a variable that
/// this library would not read only orders the network interfaces, and rules none out.
ALLFOLD_API void stand_in_for(Library library) noexcept;

}  // namespace allfold
