// What becomes of a failed GPU call that holds its stream and that the program does not deal with.
// libnccl.so.2 does the same. It needs nothing of PyTorch.
#pragma once

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <string_view>
#include <utility>

#include "allfold/hold.hpp"

namespace allfold::adapters {

/// The values of PyTorch's TORCH_NCCL_ASYNC_ERROR_HANDLING: 0, 2, and the rest.
enum class Unhandled : char { keep_holding, release, end_process };

inline Unhandled read_error_handling() {
  for (const char* name : {"TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING"}) {
    const char* value = std::getenv(name);
    if (value == nullptr) continue;
    if (std::string_view{value} == "0") return Unhandled::keep_holding;
    return std::string_view{value} == "2" ? Unhandled::release : Unhandled::end_process;
  }
  return Unhandled::end_process;
}

/// Once `is_watched` is set, some watchdog knows of the failure, and gets nine grace periods to act
/// first. PyTorch's takes a minute over its diagnostics.
inline HoldWatcher watch_unhandled(std::shared_ptr<const std::atomic<bool>> is_watched = nullptr) {
  return [is_watched = std::move(is_watched), handling = read_error_handling(),
          has_spoken = std::make_shared<std::atomic<bool>>(false)](const Hold& hold) {
    if (hold.held_for < hold.grace * (is_watched && *is_watched ? 9 : 1)) return true;
    if (has_spoken->exchange(true)) return true;
    const char* const outcome =
        handling == Unhandled::end_process ? "the process ends, before its output can be used"
        : handling == Unhandled::release   ? "its stream goes on, with NaN for its output"
                                           : "its stream is held until the communicator is aborted";
    std::fprintf(stderr,
                 "allfold: %s\nallfold: the program has not dealt with that failed GPU call for "
                 "%.3g s, so %s (see ALLFOLD_FAILURE_GRACE and TORCH_NCCL_ASYNC_ERROR_HANDLING)\n",
                 hold.error.what(), hold.held_for.count(), outcome);
    std::fflush(stderr);
    // Exit handlers could wait for the stream, or let it go on.
    if (handling == Unhandled::end_process) std::_Exit(EXIT_FAILURE);
    return handling == Unhandled::keep_holding;
  };
}

}  // namespace allfold::adapters
