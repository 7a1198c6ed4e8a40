#include "health/naming.hpp"

#include <algorithm>
#include <utility>

namespace allfold::health {

std::string group_name(const Board& board, int rank) {
  std::string name = board.slot(rank).group_name.load().str();
  for (int other = 0; other < board.size() && name.empty(); ++other)
    name = board.slot(other).group_name.load().str();
  return name;
}

std::string names_in_brackets(const Board& board, int rank, std::span<const int> ranks) {
  constexpr std::size_t most_ranks_located = 8;
  const std::string name = group_name(board, rank);
  if (name.empty()) return {};
  std::string text = concat(" [group ", in_quotes(name));
  const char* separator = ": ";
  for (const int each : ranks.first(std::min(ranks.size(), most_ranks_located))) {
    if (each < 0 || each >= board.size()) continue;
    const RankIdentity identity = board.slot(each).identity.load();
    const std::string host = in_quotes(identity.host_name.str());
    text += concat(
        std::exchange(separator, "; "), "rank ", each, " is ",
        identity.global_rank == each ? "" : concat("global rank ", identity.global_rank, ", "),
        "pid ", board.slot(each).pid, " on ", host.substr(1, host.size() - 2));
  }
  return text + "]";
}

Error with_names(const Board& board, int rank, const Error& error) {
  return {error.kind(), error.what() + names_in_brackets(board, rank, error.ranks()), error.ranks(),
          error.call()};
}

}  // namespace allfold::health
