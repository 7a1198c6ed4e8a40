// What one call does, described apart from any library.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "allfold/types.hpp"
#include "util/json.hpp"

namespace allfold::bench {

enum class WorkKind : std::uint8_t {
  all_reduce,
  reduce,
  reduce_scatter,
  all_gather,
  gather,
  scatter,
  broadcast,
  all_to_all,
  sendrecv,
  barrier,  ///< The last one.
};

inline constexpr auto all_collectives = [] {
  std::array<WorkKind, static_cast<std::size_t>(WorkKind::barrier) + 1> all{};
  for (std::size_t i = 0; i < all.size(); ++i) all[i] = static_cast<WorkKind>(i);
  return all;
}();

std::string_view name(WorkKind collective);
bool reduces(WorkKind collective);
bool has_root(WorkKind collective);
bool has_in_place_form(WorkKind collective);
/// Whether the larger buffer holds a piece for each rank.
bool has_piece_per_rank(WorkKind collective);

struct RankPair {
  int from = 0;
  int to = 0;
};

struct Work {
  WorkKind collective = WorkKind::all_reduce;
  DataType type = DataType::float32;
  Op op = Op::sum;
  int ranks = 1;
  int root = 0;
  std::vector<RankPair> pairs;
  bool in_place = false;
  /// Elements in one piece.
  std::size_t count = 0;

  [[nodiscard]] std::size_t piece_bytes() const { return count * size_of(type); }
  /// The size that nccl-tests reports.
  [[nodiscard]] std::size_t bytes() const {
    return piece_bytes() * (has_piece_per_rank(collective) ? ranks : 1);
  }
  /// The pieces in the largest buffer of any rank.
  [[nodiscard]] std::size_t width() const;
  /// Whether correct libraries may differ in the result's bits.
  [[nodiscard]] bool rounds() const;
};

/// The fields that say what a call does.
JsonObject describe(const Work& work);

/// Each rank's factor in the pre-multiplied sum.
constexpr int premultiplier(int rank) { return 1 + rank % 3; }

/// What a piece of a buffer holds: the data that rank `source` labels `tag`.
struct PieceLabel {
  /// The `source` of the reduction of every rank's data.
  static constexpr int reduced = -1;

  int source = 0;
  int tag = 0;
};

/// One rank's buffers: its input before a call, and its output after.
struct WorkBuffers {
  WorkBuffers(const Work& work, int rank);

  std::vector<PieceLabel> input;
  std::vector<PieceLabel> output;
  /// In place, the piece of the one buffer at which each starts.
  std::size_t input_start = 0;
  std::size_t output_start = 0;
};

}  // namespace allfold::bench
