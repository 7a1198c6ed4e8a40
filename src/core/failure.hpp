// From what a call threw on one rank to the failure of its communicator.
#pragma once

#include <algorithm>
#include <exception>
#include <new>

#include "allfold/error.hpp"
#include "core/call.hpp"
#include "util/text.hpp"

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

/// Why a communicator fails whose call was in a group with the one that threw.
class GroupError : public AbortedError {
 public:
  /// The ranks that `cause` names may be another communicator's.
  GroupError(const Error& cause, int rank)
      : AbortedError(concat("rank ", rank, " gave up a group of calls: ", cause.what()), {rank}),
        cause_(cause.kind()) {}

  [[nodiscard]] ErrorKind cause() const { return cause_; }

 private:
  ErrorKind cause_;
};

inline GroupError in_group_with(const std::exception_ptr& thrown, int rank) {
  return {as_seen_by_peers(thrown, rank), rank};
}

/// For an uneven call in which `sender`'s piece for `receiver` has another length than expected.
inline MismatchError piece_mismatch(const Call& call, int sender, std::size_t sent, int receiver,
                                    std::size_t expected) {
  return MismatchError(
      concat("call ", call.number, ": in ", call.kind, ", rank ", sender, " has ", sent, " × ",
             call.type, " for rank ", receiver, ", which expects ", expected),
      {std::min(sender, receiver), std::max(sender, receiver)}, call.number);
}

/// Two ranks agree on this call, but not on its place among their messages.
inline MismatchError earlier_mismatch(std::uint64_t call, const Signature& signature, int rank,
                                      int peer) {
  const std::vector<int> pair{std::min(rank, peer), std::max(rank, peer)};
  return MismatchError(concat("call ", call, ", ", describe(signature), ": ", format_ranks(pair),
                              " disagreed on an earlier call"),
                       pair, call);
}

/// Whether a call was refused before any peer saw it.
inline bool is_refusal(const std::exception_ptr& thrown) {
  const ErrorKind kind = as_seen_by_peers(thrown, 0).kind();
  return kind == ErrorKind::invalid_argument || kind == ErrorKind::usage;
}

}  // namespace allfold
