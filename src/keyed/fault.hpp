// Errors as plain data, and their wording.
#pragma once

#include <exception>
#include <new>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "allfold/error.hpp"

namespace allfold::keyed {

/// An error that does not name its key yet.
struct Fault {
  ErrorKind kind = ErrorKind::aborted;
  std::string text;
  std::vector<int> ranks{};
};

/// Joins strings, integers and enumerators that have a `name`.
template <class... Parts>
[[gnu::cold]] std::string words(const Parts&... parts) {
  std::string text;
  const auto add = [&]<class Part>(const Part& part) {
    if constexpr (std::is_integral_v<Part>) {
      text += std::to_string(part);
    } else if constexpr (std::is_enum_v<Part>) {
      text += name(part);
    } else {
      text += std::string_view{part};
    }
  };
  (add(parts), ...);
  return text;
}

/// "rank 2", "ranks 1, 2 and 5". A long list ends in a count.
std::string list_ranks(std::span<const int> ranks);

/// "0.5 s".
std::string format_seconds(double seconds);

/// Making or copying it takes no memory.
inline Fault out_of_memory() { return {ErrorKind::resource, "out of memory"}; }

/// `out_of_memory()` if there is none for a copy.
inline Fault copy_of(const Fault& fault) noexcept {
  try {
    return fault;
  } catch (const std::bad_alloc&) {
    return out_of_memory();
  }
}

/// For the exception that is being handled.
Fault current_fault() noexcept;

}  // namespace allfold::keyed
