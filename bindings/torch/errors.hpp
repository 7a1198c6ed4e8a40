// Allfold's errors as PyTorch's.
#pragma once

#include <c10/util/Exception.h>
#include <c10/util/StringUtil.h>

#include <exception>
#include <string>

#include "allfold/error.hpp"
#include "allfold/types.hpp"
#include "failure_watch.hpp"

namespace allfold::pytorch {

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw InvalidArgumentError(c10::str(parts...));
}

inline UsageError destroyed_error() { return UsageError("this process group has been destroyed"); }

/// The call that tells the ranks of a coalesced operation how many tensors each has.
inline constexpr DataType length_check_type = DataType::uint16;
inline constexpr Op length_check_op = Op::bit_xor;

/// The call that comes before a callback's collective, where the ranks' order is in doubt.
inline constexpr DataType order_check_type = DataType::uint64;
inline constexpr Op order_check_op = Op::bit_or;

/// What the ranks of a sparse sum gather first.
inline constexpr std::size_t sparse_header_bytes = 136;

/// A mismatch may name one of those, which the program never made.
inline std::string explain_checks(const Error& error) {
  if (error.kind() != ErrorKind::mismatch) return {};
  const std::string_view text = error.what();
  const std::string length = c10::str(" × ", name(length_check_type), ", ", name(length_check_op));
  if (text.find(length) != text.npos)
    return c10::str("; all_reduce(N", length, ") begins a coalesced operation of N tensors");
  const std::string sparse = c10::str("all_gather(", sparse_header_bytes, " × uint8)");
  if (text.find(sparse) != text.npos) return c10::str("; ", sparse, " begins a sparse all_reduce");
  const std::string order =
      c10::str("(2 × ", name(order_check_type), ", ", name(order_check_op), ")");
  if (text.find(order) == text.npos) return {};
  return c10::str("; all_reduce", order, " begins a collective that a future's callback made, so ",
                  "the ranks differ in the order of their calls; wait for the callback first");
}

/// Programs that were written for Gloo search an error for the word.
inline const char* explain_timeout(const Error& error) {
  if (error.kind() != ErrorKind::timeout) return "";
  return "; the timeout comes from PyTorch, not from ALLFOLD_TIMEOUT";
}

/// Allfold's errors become `DistBackendError`, with `note` behind their text. Others, and null,
/// stay as they are. Every error passes here on its way to the program, so this also notes it.
inline std::exception_ptr translate(const std::exception_ptr& thrown,
                                    const std::string& note = {}) {
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const Error& error) {
    note_failure(error.kind());
    return std::make_exception_ptr(c10::DistBackendError(
        c10::str("allfold: ", error.what(), explain_checks(error), explain_timeout(error), note)));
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
