// The collective that each participant requests, whether their requests agree, and the errors.
#pragma once

#include <cstdint>
#include <new>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "allfold/error.hpp"
#include "allfold/types.hpp"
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

enum class KeyedKind : std::uint8_t {
  all_reduce,
  reduce,
  reduce_scatter,
  all_gather,
  all_to_all,
  broadcast,
};

std::string_view name(KeyedKind kind);

constexpr bool reduces(KeyedKind kind) { return kind <= KeyedKind::reduce_scatter; }

inline constexpr int most_ranks = 4096;
inline constexpr std::size_t longest_key = 4096;

/// In place of a rank: a participant that has none yet, and no participant at all.
inline constexpr int unranked = -1;
inline constexpr int nobody = -2;

/// One participant's request, or the merged requests of several.
struct CollectiveRequest {
  /// Elements in one piece.
  std::uint64_t count = 0;
  int size = 0;
  /// The rank whose request came first, for error messages. `root_origin` first named the root.
  int origin = unranked;
  int root = nobody;
  int root_origin = nobody;
  /// The rank that sends a broadcast.
  int sender = nobody;
  KeyedKind kind = KeyedKind::all_reduce;
  DataType type = DataType::uint8;
  Op op = Op::sum;
  bool on_gpu = false;

  [[nodiscard]] std::size_t piece_bytes() const { return count * size_of(type); }
  [[nodiscard]] std::size_t input_pieces() const {
    return kind == KeyedKind::reduce_scatter || kind == KeyedKind::all_to_all ? size : 1;
  }
  [[nodiscard]] std::size_t output_pieces() const {
    return kind == KeyedKind::all_gather || kind == KeyedKind::all_to_all ? size : 1;
  }
};

/// "the participants differ in `subject`: rank 0 `first_did`, rank 2 `second_did`".
Fault difference(std::string_view subject, int first, const std::string& first_did, int second,
                 const std::string& second_did);

/// Adds `other` to `agreed`, or returns their conflict.
std::optional<Fault> merge(CollectiveRequest& agreed, const CollectiveRequest& other);

/// For the merged requests of all participants.
std::optional<Fault> check_source(const CollectiveRequest& agreed);

std::string key_is_too_long(std::string_view key);

Fault duplicate_rank(int rank, std::string_view detail = {});

/// The ranks below `size` that are not among those `present`.
std::vector<int> absent_ranks(int size, std::span<const int> present);

Fault ranks_are_late(std::vector<int> ranks, double seconds);
Fault signal_is_late(std::vector<int> ranks, double seconds);

}  // namespace allfold::keyed
