// The updates that a rank passes on, in the order in which it learnt them. Most reach it over
// several links, so it knows them by their bytes, and notes which neighbours need not be told.
#pragma once

#include <list>
#include <span>
#include <string_view>
#include <unordered_map>

#include "health/gossip_connection.hpp"

namespace allfold::health {

class GossipLog {
 public:
  /// A brief update matters only for a moment. A new or slow neighbour may miss it.
  void add(const GossipMessage& update, bool is_brief = false);
  /// `link` has brought these bytes. Returns whether they are an update in the log.
  bool note_arrival(std::span<const std::byte> bytes, const GossipLink& link);

  [[nodiscard]] bool has_unsent() const { return !unsent_.empty(); }
  /// Sends what has been added since the last call. A link that has `most_held_back` messages
  /// waiting gets no brief update.
  void send_to_all(std::list<GossipLink>& links, std::size_t most_held_back);
  /// Sends a new link what the others have had.
  void catch_up(GossipLink& link);

 private:
  struct Entry {
    std::vector<std::byte> bytes;
    bool is_brief;
    /// Unless it is 0, a later update with the same subject makes this one useless.
    std::uint64_t subject;
    /// The `GossipLink::bit` of each link that has brought it.
    std::uint64_t holders = 0;
  };
  using Entries = std::list<Entry>;

  void erase_sent(Entries::iterator entry);

  Entries sent_, unsent_;
  std::unordered_map<std::string_view, Entry*> by_bytes_;
  /// In `sent_`.
  std::unordered_map<std::uint64_t, Entries::iterator> by_subject_;
  /// Links after the first 64 get none, and are sent everything.
  std::uint64_t next_bit_ = 1;
};

}  // namespace allfold::health
