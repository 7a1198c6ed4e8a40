#pragma once

#include <exception>
#include <new>

#include "allfold/error.hpp"
#include "base/text.hpp"

namespace allfold {

/// What the other ranks are told when `thrown` makes `rank` give up.
inline Error as_seen_by_peers(const std::exception_ptr& thrown, int rank) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    if (!error.ranks().empty()) return error;
    return {error.kind(), concat("rank ", rank, " failed: ", error.what()), {rank}, error.call()};
  } catch (const std::bad_alloc&) {
    return {ErrorKind::resource, concat("rank ", rank, " ran out of memory"), {rank}};
  } catch (...) {
    return {ErrorKind::aborted, concat("rank ", rank, " was interrupted"), {rank}};
  }
}

}  // namespace allfold
