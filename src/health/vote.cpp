#include "health/vote.hpp"

namespace allfold::health {
namespace {

using RankWords = std::array<std::uint64_t, max_ranks / 64>;

void put_rank_bits(std::vector<std::byte>& out, const RankBits& bits) {
  const auto words = std::bit_cast<RankWords>(bits);
  std::size_t used = words.size();
  while (used > 0 && words[used - 1] == 0) --used;
  put_list(out, words, used);
}

RankBits get_rank_bits(ByteReader& in) {
  RankWords words{};
  const auto used = in.get_between<std::uint32_t>(0, words.size());
  for (std::size_t i = 0; i < used; ++i) words[i] = in.get<std::uint64_t>();
  if (used > 0 && words[used - 1] == 0) in.reject("a set ends with an empty word");
  return std::bit_cast<RankBits>(words);
}

}  // namespace

void Vote::write(std::vector<std::byte>& out) const {
  put<VoteHead>(out, *this);
  put_rank_bits(out, members);
  put_rank_bits(out, successors);
}

Vote Vote::read(ByteReader& in) {
  return {in.get<VoteHead>(), get_rank_bits(in), get_rank_bits(in)};
}

}  // namespace allfold::health
