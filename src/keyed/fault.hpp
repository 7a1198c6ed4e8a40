// Errors as plain data, and their wording.
#pragma once

#include <exception>
#include <new>
#include <span>
#include <string>
#include <vector>

#include "allfold/error.hpp"
#include "util/text.hpp"

namespace allfold::keyed {

/// An error that does not name its key yet.
struct Fault {
  ErrorKind kind = ErrorKind::aborted;
  std::string text;
  std::vector<int> ranks{};
};

/// "rank 2", "ranks 1, 2 and 5". A long list ends in a count.
std::string list_ranks(std::span<const int> ranks);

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
