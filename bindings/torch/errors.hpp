// Allfold's errors as PyTorch's.
#pragma once

#include <c10/util/Exception.h>
#include <c10/util/StringUtil.h>

#include <exception>
#include <string>

#include "allfold/error.hpp"

namespace allfold::pytorch {

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw InvalidArgumentError(c10::str(parts...));
}

/// Allfold's errors become `DistBackendError`, with `note` behind their text. Others, and null,
/// stay as they are.
inline std::exception_ptr translate(const std::exception_ptr& thrown,
                                    const std::string& note = {}) {
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const Error& error) {
    return std::make_exception_ptr(
        c10::DistBackendError(c10::str("allfold: ", error.what(), note)));
  } catch (...) {
  }
  return thrown;
}

template <class Body>
auto translating(const Body& body) {
  try {
    return body();
  } catch (const Error&) {
    std::rethrow_exception(translate(std::current_exception()));
  }
}

}  // namespace allfold::pytorch
