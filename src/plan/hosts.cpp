#include "plan/hosts.hpp"

#include <algorithm>
#include <map>

namespace allfold::plan {

Hosts::Hosts(std::span<const std::uint64_t> keys) : fewest_members_(static_cast<int>(keys.size())) {
  std::map<std::uint64_t, int> numbers;
  for (const std::uint64_t key : keys) {
    const auto [entry, is_new] = numbers.emplace(key, count());
    if (is_new) members_.emplace_back();
    indices_.push_back(static_cast<int>(members_[entry->second].size()));
    members_[entry->second].push_back(ranks());
    host_of_.push_back(entry->second);
  }
  for (const std::vector<int>& members : members_) {
    fewest_members_ = std::min(fewest_members_, static_cast<int>(members.size()));
    most_members_ = std::max(most_members_, static_cast<int>(members.size()));
  }
}

}  // namespace allfold::plan
