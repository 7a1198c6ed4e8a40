// What a rank tells the others about its calls to `shrink`.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <bitset>
#include <cstdint>
#include <cstring>

#include "core/signature.hpp"
#include "util/bytes.hpp"

namespace allfold::health {

using RankBits = std::bitset<max_ranks>;

/// A vote but for its sets of ranks. All zeroes is a rank that has never called it. A proposal is
/// known by a digest of its attempt and its members, which is never 0.
struct VoteHead {
  /// All but `voting` say how its latest call ended.
  enum class Stage : std::uint8_t { idle, voting, lists_differ, refused, out_of_resources };

  std::int32_t rank;
  /// Grows with every change.
  std::uint32_t version;
  std::uint32_t attempt;
  Stage stage;
  /// Not 0 if the proposal follows a failure, so that no other ranks may carry on as well.
  std::uint8_t exclusive;
  /// Not 0 once it has agreed to be dropped by such a proposal.
  std::uint8_t dropped;
  /// Not 0 once such a proposal has succeeded. Only `successors` may shrink again then.
  std::uint8_t superseded;
  /// A checksum of the ranks that the caller excludes.
  std::uint64_t exclusion;
  std::uint64_t proposal;
  /// The proposal whose communicator this rank has set up, and still holds.
  std::uint64_t ready;
  /// The latest proposals with which it has returned, newest first.
  std::array<std::uint64_t, 4> committed;
  /// A checksum of the members of the latest proposal by which it has agreed to be dropped.
  std::uint64_t consents_to;
};

struct Vote : VoteHead {
  /// A set travels without the empty words at its end.
  void write(std::vector<std::byte>& out) const;
  static Vote read(ByteReader& in);

  RankBits members;
  RankBits successors;
};

/// What one rank needs of another's vote.
struct VoteSummary : VoteHead {
  /// Whether the reader is among the members.
  bool includes_reader;
};

/// A vote that one thread at a time writes while others may read. There are two copies, so a writer
/// that is stopped or killed holds up no reader.
class VoteCell {
 public:
  [[nodiscard]] std::uint32_t version() const { return version_.load(); }

  /// `vote` is newer than the one that it replaces.
  void store(const Vote& vote) {
    Words words{};
    std::memcpy(words.data(), &vote, sizeof vote);
    const std::uint32_t writes = writes_.load() + 1;
    Copy& copy = copies_[writes % 2];
    for (std::size_t i = 0; i < words.size(); ++i) {
      if (copy[i].load() != words[i]) copy[i].store(words[i]);
    }
    writes_.store(writes);
    version_.store(vote.version);
  }

  [[nodiscard]] Vote load() const {
    Words words{};
    read([&](const Copy& copy) { std::ranges::copy(copy, words.begin()); });
    Vote vote{};
    std::memcpy(static_cast<void*>(&vote), words.data(), sizeof vote);
    return vote;
  }

  [[nodiscard]] VoteSummary summary_for(int reader) const {
    std::array<std::uint64_t, sizeof(VoteHead) / sizeof(std::uint64_t)> head{};
    std::uint64_t members = 0;
    read([&](const Copy& copy) {
      std::copy_n(copy.begin(), head.size(), head.begin());
      members = copy[head.size() + reader / 64].load();
    });
    return {std::bit_cast<VoteHead>(head), (members >> (reader % 64) & 1U) != 0};
  }

 private:
  static constexpr std::size_t length = sizeof(Vote) / sizeof(std::uint64_t);
  using Words = std::array<std::uint64_t, length>;
  using Copy = std::array<std::atomic<std::uint64_t>, length>;

  template <class Reader>
  void read(const Reader& reader) const {
    for (std::uint32_t writes = writes_.load(), before = writes + 1; writes != before;
         writes = writes_.load()) {
      before = writes;
      reader(copies_[writes % 2]);
    }
  }

  std::atomic<std::uint32_t> version_, writes_;
  std::array<Copy, 2> copies_;
};

}  // namespace allfold::health
