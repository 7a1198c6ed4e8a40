// From exceptions to result codes and messages.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#include "allfold/error.hpp"
#include "allfold/nccl/nccl.h"
#include "util/text.hpp"

namespace allfold::nccl {

class NcclFailure : public std::runtime_error {
 public:
  NcclFailure(ncclResult_t result, const std::string& message)
      : std::runtime_error(message), result_(result) {}
  explicit NcclFailure(const Error& error);

  /// What is being caught.
  static NcclFailure current();

  [[nodiscard]] ncclResult_t result() const { return result_; }

 private:
  ncclResult_t result_;
};

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(ncclResult_t result, Parts... parts) {
  throw NcclFailure(result, concat(parts...));
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(Parts... parts) {
  fail(ncclInvalidArgument, parts...);
}

/// What a pointer argument points to.
template <class T>
T& required(const char* name, T* pointer) {
  if (pointer == nullptr) refuse(name, " is null");
  return *pointer;
}

/// The text that this thread's calls keep for their caller.
struct ThreadStrings {
  std::string latest_message;
  /// What ncclGetLastError, ncclParamGetStr, ncclParamGetParameter and ncclParamGetAllParameterKeys
  /// returned last. The caller holds pointers into them.
  std::string last_error;
  std::string parameter_by_handle;
  std::string parameter_by_key;
  std::vector<const char*> parameter_keys;
};

/// Makes `message` the latest of this thread and of the process, and prints it under NCCL_DEBUG.
void remember(std::string message);
/// This thread's latest message, else the process's, else nothing.
std::string latest_message();

/// Remembers what is being caught in `function`, and returns its code.
ncclResult_t report_current(const char* function) noexcept;

/// Says once which library this is, if NCCL_DEBUG asks.
void announce();

}  // namespace allfold::nccl
