// What participants say of their collective, and whether they agree.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "allfold/types.hpp"
#include "keyed/fault.hpp"

namespace allfold::keyed {

enum class Kind : std::uint8_t {
  all_reduce,
  reduce,
  reduce_scatter,
  all_gather,
  all_to_all,
  broadcast,
};

std::string_view name(Kind kind);

constexpr bool reduces(Kind kind) { return kind <= Kind::reduce_scatter; }

inline constexpr int most_ranks = 4096;
inline constexpr std::size_t longest_key = 4096;

/// In place of a rank: a participant that has none yet, and no participant at all.
inline constexpr int unranked = -1;
inline constexpr int nobody = -2;

/// One participant's, or the merged claims of several.
struct Claim {
  /// Elements in one piece.
  std::uint64_t count = 0;
  int size = 0;
  /// Who said so first.
  int speaker = unranked;
  int root = nobody;
  int root_speaker = nobody;
  /// A broadcast's.
  int sender = nobody;
  Kind kind = Kind::all_reduce;
  DataType type = DataType::uint8;
  Op op = Op::sum;
  bool on_gpu = false;

  [[nodiscard]] std::size_t piece_bytes() const { return count * size_of(type); }
  [[nodiscard]] std::size_t input_pieces() const {
    return kind == Kind::reduce_scatter || kind == Kind::all_to_all ? size : 1;
  }
  [[nodiscard]] std::size_t output_pieces() const {
    return kind == Kind::all_gather || kind == Kind::all_to_all ? size : 1;
  }
};

/// "the participants differ in `subject`: rank 0 `first_did`, rank 2 `second_did`".
Fault difference(std::string_view subject, int first, const std::string& first_did, int second,
                 const std::string& second_did);

/// Adds `other` to `agreed`, or returns their conflict.
std::optional<Fault> merge(Claim& agreed, const Claim& other);

/// For the merged claims of all participants.
std::optional<Fault> check_source(const Claim& agreed);

std::string key_is_too_long(std::string_view key);

Fault duplicate_rank(int rank, std::string_view detail = {});

/// The ranks below `size` that are not among those `present`.
std::vector<int> absent_ranks(int size, std::span<const int> present);

Fault ranks_are_late(std::vector<int> ranks, double seconds);
Fault signal_is_late(std::vector<int> ranks, double seconds);

}  // namespace allfold::keyed
