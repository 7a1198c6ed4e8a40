#include "bench/work.hpp"

#include <algorithm>

namespace allfold::bench {

std::string_view name(WorkKind collective) {
  constexpr std::array<std::string_view, all_collectives.size()> names{
      "all_reduce", "reduce",    "reduce_scatter", "all_gather", "gather",
      "scatter",    "broadcast", "all_to_all",     "sendrecv",   "barrier"};
  return names.at(static_cast<std::size_t>(collective));
}

bool reduces(WorkKind collective) {
  return collective == WorkKind::all_reduce || collective == WorkKind::reduce ||
         collective == WorkKind::reduce_scatter;
}

bool has_root(WorkKind collective) {
  return collective == WorkKind::reduce || collective == WorkKind::gather ||
         collective == WorkKind::scatter || collective == WorkKind::broadcast;
}

bool has_in_place_form(WorkKind collective) {
  return collective != WorkKind::sendrecv && collective != WorkKind::barrier;
}

bool has_piece_per_rank(WorkKind collective) {
  return collective == WorkKind::reduce_scatter || collective == WorkKind::all_gather ||
         collective == WorkKind::gather || collective == WorkKind::scatter ||
         collective == WorkKind::all_to_all;
}

std::size_t Work::width() const {
  if (has_piece_per_rank(collective)) return ranks;
  std::vector<std::size_t> sends(ranks);
  std::vector<std::size_t> receives(ranks);
  std::size_t most = 1;
  for (const RankPair& pair : pairs)
    most = std::max({most, ++sends[pair.from], ++receives[pair.to]});
  return most;
}

bool Work::rounds() const {
  return reduces(collective) && is_floating(type) && op != Op::min && op != Op::max;
}

JsonObject describe(const Work& work) {
  const auto only_if = [](bool applies, const auto& value) {
    return applies ? std::optional{value} : std::nullopt;
  };
  std::vector<std::vector<int>> pairs;
  pairs.reserve(work.pairs.size());
  for (const RankPair& pair : work.pairs) pairs.push_back({pair.from, pair.to});
  return JsonObject{}
      .add("collective", name(work.collective))
      .add("dtype", only_if(work.collective != WorkKind::barrier, name(work.type)))
      .add("op", only_if(reduces(work.collective), name(work.op)))
      .add("root", only_if(has_root(work.collective), work.root))
      .add("pairs", only_if(!pairs.empty(), pairs))
      .add("in_place", work.in_place)
      .add("bytes", work.bytes())
      .add("count", work.count);
}

WorkBuffers::WorkBuffers(const Work& work, int rank) {
  const bool is_root = rank == work.root;
  const std::size_t own_piece = work.in_place ? rank : 0;
  const auto for_each_rank = [&](int source) {
    std::vector<PieceLabel> pieces(work.ranks);
    for (int to = 0; to < work.ranks; ++to) pieces[to] = {source, to};
    return pieces;
  };
  const auto from_each_rank = [&](int tag) {
    std::vector<PieceLabel> pieces(work.ranks);
    for (int from = 0; from < work.ranks; ++from) pieces[from] = {from, tag};
    return pieces;
  };

  switch (work.collective) {
    case WorkKind::all_reduce:
    case WorkKind::reduce:
      input.push_back({rank, 0});
      if (is_root || !has_root(work.collective)) output.push_back({PieceLabel::reduced, 0});
      break;
    case WorkKind::reduce_scatter:
      input = for_each_rank(rank);
      output.push_back({PieceLabel::reduced, rank});
      output_start = own_piece;
      break;
    case WorkKind::all_gather:
    case WorkKind::gather:
      input.push_back({rank, 0});
      input_start = own_piece;
      if (is_root || !has_root(work.collective)) output = from_each_rank(0);
      break;
    case WorkKind::scatter:
      if (is_root) input = for_each_rank(rank);
      output.push_back({work.root, rank});
      output_start = own_piece;
      break;
    case WorkKind::broadcast:
      if (is_root) input.push_back({rank, 0});
      output.push_back({work.root, 0});
      break;
    case WorkKind::all_to_all:
      input = for_each_rank(rank);
      output = from_each_rank(rank);
      break;
    case WorkKind::sendrecv:
      for (int tag = 0; const RankPair& pair : work.pairs) {
        if (pair.from == rank) input.push_back({rank, tag});
        if (pair.to == rank) output.push_back({pair.from, tag});
        ++tag;
      }
      break;
    case WorkKind::barrier: break;
  }
}

}  // namespace allfold::bench
