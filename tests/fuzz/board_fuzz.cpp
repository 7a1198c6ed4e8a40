// Everything that a rank, or `allfold status`, reads from the board was written by a peer.
#include <cstdint>
#include <cstdlib>
#include <cstring>

#include "health/diagnosis.hpp"

using namespace allfold::health;

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  constexpr int ranks = 3;
  struct {
    BoardHeader header;
    std::array<RankSlot, ranks> slots;
    std::array<WaitLog, ranks> logs;
  } layout{};
  layout.header.layout = BoardHeader::current_layout;
  layout.header.size = ranks;
  const auto memory = std::as_writable_bytes(std::span{&layout, 1});

  // The input is a list of edits, each a word's index and its new value: a board is mostly zeroes.
  constexpr std::size_t word = sizeof(std::uint64_t);
  for (; size >= 2 + word; data += 2 + word, size -= 2 + word) {
    std::memcpy(&memory[(data[0] + 256 * data[1]) * word % memory.size()], data + 2, word);
  }

  const auto job = read_job(memory, [](int, int) { return 0; });
  // A replica has no logs, so more slots fit in its memory.
  if (job && sizeof(BoardHeader) + job->ranks.size() * sizeof(RankSlot) > memory.size())
    std::abort();
  const Board board(memory.data(), ranks, false);
  const std::int64_t now = 1'000'000'000;
  for (const auto& error :
       {board.failure(), find_mismatch(board, 0, 100), find_deadlock(board, 0, now),
        std::optional{timeout_error(board, {{}, 0, now, {}, {1}}, allfold::Seconds{1})}}) {
    if (error && !error->ranks().empty() && error->ranks().back() >= ranks) std::abort();
  }
  return 0;
}
