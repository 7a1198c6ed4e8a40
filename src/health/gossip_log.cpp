#include "health/gossip_log.hpp"

namespace allfold::health {
namespace {

std::string_view as_key(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

/// Each rank has three: its vote, and its ballots for odd and for even splits.
std::uint64_t subject_of(const GossipMessage& update) {
  if (const auto* vote = std::get_if<Vote>(&update)) return 3 * vote->rank + 1;
  const auto* choice = std::get_if<SplitChoice>(&update);
  return choice == nullptr ? 0 : 3 * choice->rank + 2 + choice->round % 2;
}

}  // namespace

void GossipLog::add(const GossipMessage& update, bool is_brief) {
  Entries added;
  Entry& entry = added.emplace_back(Entry{bootstrap::encode(update), is_brief, subject_of(update)});
  if (by_bytes_.try_emplace(as_key(entry.bytes), &entry).second)
    unsent_.splice(unsent_.end(), added);
}

bool GossipLog::note_arrival(std::span<const std::byte> bytes, const GossipLink& link) {
  const auto found = by_bytes_.find(as_key(bytes));
  if (found == by_bytes_.end()) return false;
  found->second->holders |= link.bit;
  return true;
}

void GossipLog::send_to_all(std::list<GossipLink>& links, std::size_t most_held_back) {
  for (GossipLink& link : links) {
    const bool is_slow = link.held_back() >= most_held_back;
    for (const Entry& entry : unsent_) {
      if ((entry.holders & link.bit) == 0 && !(entry.is_brief && is_slow)) link.add(entry.bytes);
    }
    link.flush();
  }
  while (!unsent_.empty()) {
    const auto entry = unsent_.begin();
    sent_.splice(sent_.end(), unsent_, entry);
    if (entry->is_brief) {
      erase_sent(entry);
    } else if (entry->subject != 0) {
      const auto [latest, is_first] = by_subject_.try_emplace(entry->subject, entry);
      if (!is_first) erase_sent(std::exchange(latest->second, entry));
    }
  }
}

void GossipLog::catch_up(GossipLink& link) {
  link.bit = std::exchange(next_bit_, next_bit_ << 1U);
  for (const Entry& entry : sent_) link.add(entry.bytes);
  link.flush();
}

void GossipLog::erase_sent(Entries::iterator entry) {
  by_bytes_.erase(as_key(entry->bytes));
  sent_.erase(entry);
}

}  // namespace allfold::health
