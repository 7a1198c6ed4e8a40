#include "health/finite_check.hpp"

#include "health/diagnosis.hpp"

namespace allfold::health {
namespace {

/// Nothing while it is being posted.
std::optional<NonFiniteValue> found_by(const RankSlot& slot) {
  const std::uint64_t scans = slot.finite.scans.load();
  const NonFiniteValue found = slot.finite.found.load();
  return found.scan != 0 && found.scan <= scans ? std::optional{found} : std::nullopt;
}

}  // namespace

void post_scan(FiniteCheckCell& cell, std::uint64_t scans, std::uint64_t call,
               const Signature& signature, NonFiniteElement element) {
  if (element.bits != 0 && cell.found.load().scan == 0)
    cell.found.store({scans, call, signature, element.bits});
  if (scans > cell.scans.load()) cell.scans.store(scans);
}

std::uint64_t first_failed_scan(const Board& board) {
  std::uint64_t first = 0;
  for (int rank = 0; rank < board.size(); ++rank) {
    const auto found = found_by(board.slot(rank));
    if (found && (first == 0 || found->scan < first)) first = found->scan;
  }
  return first;
}

std::optional<Error> non_finite_error(const Board& board, const std::function<bool(int)>& awaits) {
  constexpr std::size_t most_described = 8;
  const std::uint64_t scan = first_failed_scan(board);
  std::vector<int> ranks;
  std::vector<int> absent;
  std::string text;
  std::uint64_t call = 0;
  for (int rank = 0; rank < board.size(); ++rank) {
    if (board.slot(rank).finite.scans.load() < scan) {
      if (awaits(rank)) return std::nullopt;
      absent.push_back(rank);
      continue;
    }
    const auto found = found_by(board.slot(rank));
    if (!found || found->scan != scan) continue;
    if (ranks.empty()) call = found->call;
    if (ranks.size() < most_described) {
      text += concat(ranks.empty() ? heading({call, 0, found->signature}) + "the input" : "; that",
                     " of rank ", rank, " holds ", NonFiniteElement{found->element}.describe());
    }
    ranks.push_back(rank);
  }
  if (ranks.empty()) return std::nullopt;
  if (ranks.size() > most_described) text += concat("; ", ranks.size(), " ranks hold one in all");
  if (!absent.empty()) text += concat("; ", format_ranks(absent), " did not arrive");
  return NonFiniteError(text, std::move(ranks), call);
}

}  // namespace allfold::health
