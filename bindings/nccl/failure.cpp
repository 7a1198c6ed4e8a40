#include "failure.hpp"

#include <strings.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <new>

#include "allfold/system.hpp"
#include "storage.hpp"

namespace allfold::nccl {
namespace {

struct ProcessMessage {
  std::mutex mutex;
  std::string text;
};

ncclResult_t result_of(ErrorKind kind) {
  switch (kind) {
    case ErrorKind::invalid_argument: return ncclInvalidArgument;
    case ErrorKind::usage:
    case ErrorKind::non_finite:
    case ErrorKind::divergence:
    case ErrorKind::mismatch: return ncclInvalidUsage;
    case ErrorKind::peer_lost:
    case ErrorKind::aborted: return ncclRemoteError;
    case ErrorKind::timeout: return ncclTimeout;
    case ErrorKind::resource: return ncclSystemError;
    case ErrorKind::cuda: return ncclUnhandledCudaError;
  }
  return ncclInternalError;
}

bool debug_is(const char* level) {
  const char* value = std::getenv("NCCL_DEBUG");
  return value != nullptr && strcasecmp(value, level) == 0;
}

bool prints_failures() { return debug_is("WARN") || debug_is("INFO") || debug_is("TRACE"); }

}  // namespace

NcclFailure::NcclFailure(const Error& error) : NcclFailure(result_of(error.kind()), error.what()) {}

NcclFailure NcclFailure::current() {
  try {
    throw;
  } catch (const NcclFailure& failure) {
    return failure;
  } catch (const Error& error) {
    return NcclFailure{error};
  } catch (const std::bad_alloc&) {
    return {ncclSystemError, "out of memory"};
  } catch (const std::exception& error) {
    return {ncclInternalError, error.what()};
  } catch (...) {
    return {ncclInternalError, "the call was interrupted"};
  }
}

void remember(std::string message) {
  per_thread<ThreadStrings>().latest_message = message;
  auto& latest = per_process<ProcessMessage>();
  const std::lock_guard lock(latest.mutex);
  // A watchdog polls the same failure again and again.
  if (message != latest.text && prints_failures())
    std::fprintf(stderr, "allfold: %s\n", message.c_str());
  latest.text = std::move(message);
}

std::string latest_message() {
  const std::string& own = per_thread<ThreadStrings>().latest_message;
  if (!own.empty()) return own;
  auto& latest = per_process<ProcessMessage>();
  const std::lock_guard lock(latest.mutex);
  return latest.text;
}

ncclResult_t report_current(const char* function) noexcept {
  try {
    const NcclFailure failure = NcclFailure::current();
    remember(concat(function, ": ", failure.what()));
    return failure.result();
  } catch (...) {
    // There is no memory for the message.
    return ncclSystemError;
  }
}

void announce() {
  static std::atomic<bool> done{false};
  if (!(prints_failures() || debug_is("VERSION")) || done.exchange(true)) return;
  std::fprintf(stderr, "allfold: libnccl.so.2 is Allfold %s, with the interface of NCCL %d.%d.%d\n",
               std::string{version()}.c_str(), NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH);
}

}  // namespace allfold::nccl
