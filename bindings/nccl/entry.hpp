// What every exported function is made of.
#pragma once

#include <type_traits>

#include "allfold/nccl/nccl.h"
#include "failure.hpp"

/// Exports `function` a second time with a p in front, for profilers that replace the first.
#define ALLFOLD_PROFILING_NAME(function) \
  extern "C" ALLFOLD_API __attribute__((alias(#function))) decltype(function) p##function

namespace allfold::nccl {

/// `ncclTeam_t` of NCCL's device API: `size` ranks that are `stride` apart, and the caller's place.
struct ncclTeam_t {
  int size;
  int rank;
  int stride;
};

/// Runs `body`, which returns nothing or a result, and lets no exception out.
template <class Body>
ncclResult_t guarded(const char* function, const Body& body) noexcept {
  try {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      return ncclSuccess;
    } else {
      return body();
    }
  } catch (...) {
    return report_current(function);
  }
}

/// If this thread has a group open, its end will run nothing and return the latest failure.
void fail_group(ncclResult_t result) noexcept;

/// `guarded` for a function that takes part in groups.
template <class Body>
ncclResult_t groupable(const char* function, const Body& body) noexcept {
  const ncclResult_t result = guarded(function, body);
  if (result != ncclSuccess && result != ncclInProgress) fail_group(result);
  return result;
}

/// Refuses a structure that did not start from its initializer, or that ends before `least_size`.
template <class Structure>
void check_initialized(const char* name, const Structure* structure, std::size_t least_size,
                       const char* initializer) {
  if (structure == nullptr) refuse(name, " is null");
  if (structure->magic != NCCL_API_MAGIC || structure->size < least_size)
    refuse(name, " was not initialized with ", initializer);
}

}  // namespace allfold::nccl
