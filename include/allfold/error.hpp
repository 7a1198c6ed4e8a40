// Every failure is one of these exceptions; docs/errors.md says what to do about each.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "allfold/export.hpp"

namespace allfold {

enum class ErrorKind : std::uint8_t {
  invalid_argument,
  usage,
  mismatch,
  peer_lost,
  timeout,
  aborted,
  resource,
  cuda,
  non_finite,
  divergence,
};

class ALLFOLD_API Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message, std::vector<int> ranks = {},
        std::uint64_t call = 0)
      : std::runtime_error(message), kind_(kind), ranks_(std::move(ranks)), call_(call) {}

  [[nodiscard]] ErrorKind kind() const { return kind_; }
  /// The ranks at fault, ascending: those that disagreed, died, were late or aborted.
  [[nodiscard]] const std::vector<int>& ranks() const { return ranks_; }
  /// The number of the call that failed, counted from 1 on each communicator; 0 for none.
  [[nodiscard]] std::uint64_t call() const { return call_; }

  /// Throws a copy as the subclass that matches `kind()`.
  [[noreturn]] void raise() const;

 private:
  ErrorKind kind_;
  std::vector<int> ranks_;
  std::uint64_t call_;
};

template <ErrorKind Kind>
class ALLFOLD_API ErrorOfKind : public Error {
 public:
  explicit ErrorOfKind(const std::string& message, std::vector<int> ranks = {},
                       std::uint64_t call = 0)
      : Error(Kind, message, std::move(ranks), call) {}
};

/// An argument or setting was refused. Nothing was sent or written; the communicator still works.
using InvalidArgumentError = ErrorOfKind<ErrorKind::invalid_argument>;
/// A call came at the wrong time or place: after `destroy`, in a forked child, from two threads.
using UsageError = ErrorOfKind<ErrorKind::usage>;
/// Two ranks passed different operations, types, operators, counts or roots.
using MismatchError = ErrorOfKind<ErrorKind::mismatch>;
/// A rank's process died, or a rank left while others still needed it.
using PeerLostError = ErrorOfKind<ErrorKind::peer_lost>;
/// Ranks are alive but did not arrive in time.
using TimeoutError = ErrorOfKind<ErrorKind::timeout>;
/// A rank called `abort`, or was interrupted in a call.
using AbortedError = ErrorOfKind<ErrorKind::aborted>;
/// The system refused memory, descriptors or threads.
using ResourceError = ErrorOfKind<ErrorKind::resource>;
/// CUDA failed or is not there.
using CudaError = ErrorOfKind<ErrorKind::cuda>;
/// With `Options::check_finite`: some ranks' inputs to a reduction hold a NaN or an infinity.
using NonFiniteError = ErrorOfKind<ErrorKind::non_finite>;
/// `check_equal` found ranks whose buffers differ. The communicator still works.
using DivergenceError = ErrorOfKind<ErrorKind::divergence>;

}  // namespace allfold
