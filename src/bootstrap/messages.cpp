#include "bootstrap/messages.hpp"

#include <algorithm>
#include <string>

#include "core/signature.hpp"
#include "util/text.hpp"

namespace allfold::bootstrap {

// The longest message is an error that names every rank, after a few fields of fixed size.
static_assert(64 + max_ranks * sizeof(int) + max_error_text_bytes <= max_message_bytes);

PeerLostError lost_in_set_up(int rank) {
  return PeerLostError(concat("rank ", rank, " died or gave up during set-up"), {rank});
}

TimeoutError late_for_set_up(std::vector<int> ranks, Seconds timeout) {
  const std::string message =
      concat(format_ranks(ranks), " did not arrive at set-up within ", timeout.count(), " s");
  return TimeoutError(message, std::move(ranks));
}

void put_error(std::vector<std::byte>& out, const Error& error) {
  put(out, static_cast<std::uint32_t>(error.kind()),
      static_cast<std::uint32_t>(error.ranks().size()), error.call());
  put_items(out, error.ranks());
  put_items(out, std::string_view{error.what()}.substr(0, max_error_text_bytes));
}

Error get_error(ByteReader& in) {
  const auto kind = in.get<std::uint32_t>();
  if (!is_error_kind(kind)) in.reject("an error is of no known kind");
  std::vector<int> ranks(in.get_between<std::uint32_t>(0, max_ranks));
  const auto call = in.get<std::uint64_t>();
  for (int& rank : ranks) rank = in.get_between(0, max_ranks - 1);
  const auto text = in.get_rest<std::string>(max_error_text_bytes);
  if (text.find('\0') != text.npos) in.reject("a text holds a zero byte");
  return {static_cast<ErrorKind>(kind), text, std::move(ranks), call};
}

std::vector<int> get_ranks(ByteReader& in) {
  auto ranks = in.get_rest<std::vector<int>>(max_ranks);
  if (std::ranges::any_of(ranks, [](int rank) { return rank < 0 || rank >= max_ranks; }))
    in.reject("a rank is out of range");
  return ranks;
}

}  // namespace allfold::bootstrap
