#include "keyed/request.hpp"

#include <algorithm>
#include <array>
#include <new>

namespace allfold::keyed {
namespace {

std::string who(int rank) { return rank < 0 ? "a participant" : concat("rank ", rank); }

std::vector<int> culprits(int first, int second) {
  std::vector<int> ranks;
  if (std::min(first, second) >= 0 && first != second) ranks.push_back(std::min(first, second));
  if (std::max(first, second) >= 0) ranks.push_back(std::max(first, second));
  return ranks;
}

std::string passed(const CollectiveRequest& request) {
  return concat("passed ", request.kind, "(", request.count, " × ", request.type,
                reduces(request.kind) ? concat(", ", request.op) : "", ")");
}

/// Null if they describe the same call.
const char* differing_part(const CollectiveRequest& a, const CollectiveRequest& b) {
  if (a.kind != b.kind) return "collective";
  if (a.type != b.type) return "type";
  if (a.count != b.count) return "count";
  return a.op != b.op ? "operator" : nullptr;
}

std::optional<Fault> merge_roots(CollectiveRequest& agreed, const CollectiveRequest& other) {
  if (other.sender != nobody) {
    if (agreed.sender != nobody) {
      return Fault{
          ErrorKind::mismatch,
          concat("the broadcast has two senders: ", who(agreed.sender), " and ", who(other.sender)),
          culprits(agreed.sender, other.sender)};
    }
    agreed.sender = other.sender;
  }
  if (other.root == nobody || other.root == agreed.root) return std::nullopt;
  if (agreed.root != nobody) {
    return difference(agreed.kind == KeyedKind::broadcast ? "source rank" : "root",
                      agreed.root_origin, concat("has ", agreed.root), other.root_origin,
                      concat("has ", other.root));
  }
  agreed.root = other.root;
  agreed.root_origin = other.root_origin;
  return std::nullopt;
}

}  // namespace

std::string list_ranks(std::span<const int> ranks) {
  constexpr std::size_t most_listed = 32;
  const std::size_t listed = std::min(ranks.size(), most_listed);
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (std::size_t i = 0; i < listed; ++i) {
    if (i > 0) text += i + 1 == ranks.size() ? " and " : ", ";
    text += std::to_string(ranks[i]);
  }
  return listed < ranks.size() ? concat(text, " and ", ranks.size() - listed, " more") : text;
}

Fault current_fault() noexcept {
  try {
    try {
      throw;
    } catch (const Error& error) {
      return {error.kind(), error.what(), error.ranks()};
    } catch (const std::bad_alloc&) {
      return out_of_memory();
    } catch (...) {
      return {ErrorKind::aborted, "the manager was interrupted"};
    }
  } catch (const std::bad_alloc&) {
    return out_of_memory();
  }
}

std::string_view name(KeyedKind kind) {
  constexpr std::array names{"all_reduce", "reduce",     "reduce_scatter",
                             "all_gather", "all_to_all", "broadcast"};
  return names.at(static_cast<std::size_t>(kind));
}

Fault difference(std::string_view subject, int first, const std::string& first_did, int second,
                 const std::string& second_did) {
  std::array sides{concat(who(first), " ", first_did), concat(who(second), " ", second_did)};
  if (second < first) std::swap(sides[0], sides[1]);
  return {ErrorKind::mismatch,
          concat("the participants differ in ", subject, ": ", sides[0], ", ", sides[1]),
          culprits(first, second)};
}

std::optional<Fault> merge(CollectiveRequest& agreed, const CollectiveRequest& other) {
  const auto differ = [&](const char* subject, auto describe) {
    return difference(subject, agreed.origin, describe(agreed), other.origin, describe(other));
  };
  if (agreed.size != other.size) {
    return differ("participant count",
                  [](const CollectiveRequest& of) { return concat("expects ", of.size); });
  }
  if (const char* part = differing_part(agreed, other)) return differ(part, passed);
  if (agreed.on_gpu != other.on_gpu) {
    return differ("device", [](const CollectiveRequest& of) {
      return of.on_gpu ? "is on a GPU" : "is on the CPU";
    });
  }
  return merge_roots(agreed, other);
}

std::optional<Fault> check_source(const CollectiveRequest& agreed) {
  if (agreed.kind != KeyedKind::broadcast || agreed.sender != nobody) return std::nullopt;
  return Fault{ErrorKind::mismatch, "the broadcast has no source: every participant receives",
               culprits(agreed.root, nobody)};
}

std::string key_is_too_long(std::string_view key) {
  return concat("the key has ", key.size(), " bytes, but the limit is ", longest_key);
}

Fault duplicate_rank(int rank, std::string_view detail) {
  return {ErrorKind::mismatch, concat("rank ", rank, " is duplicated", detail), {rank}};
}

std::vector<int> absent_ranks(int size, std::span<const int> present) {
  std::vector<char> seen(size);
  for (const int rank : present) {
    if (rank >= 0 && rank < size) seen[rank] = 1;
  }
  std::vector<int> absent;
  for (int rank = 0; rank < size; ++rank) {
    if (seen[rank] == 0) absent.push_back(rank);
  }
  return absent;
}

Fault ranks_are_late(std::vector<int> ranks, double seconds) {
  return {ErrorKind::timeout, concat(list_ranks(ranks), " did not arrive within ", seconds, " s"),
          std::move(ranks)};
}

Fault signal_is_late(std::vector<int> ranks, double seconds) {
  return {ErrorKind::timeout,
          concat("all participants arrived, but ", list_ranks(ranks),
                 " had no ready signal within ", seconds, " s"),
          std::move(ranks)};
}

}  // namespace allfold::keyed
