// A limit on the memory that a manager spends on keys whose participants may never come.
#pragma once

#include <cstddef>
#include <list>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "keyed/request.hpp"

namespace allfold::keyed {

/// Each such record holds a charge. When the charges pass the limit, the keys of the oldest are
/// retired: their records can go, since every later use of them is refused.
///
/// Retired keys are kept in a Bloom filter. It may take a new key for one of them, which fails that
/// key, but never the other way round, which could mix one step's data with another's.
class Budget {
  struct ChargedRecord {
    std::string key;
    std::size_t bytes;
    std::list<ChargedRecord>::iterator place{};
  };

  struct Refund {
    void operator()(ChargedRecord* entry) const;
    Budget* budget;
  };

 public:
  /// It must not outlive its budget.
  using Charge = std::unique_ptr<ChargedRecord, Refund>;

  explicit Budget(std::size_t most_bytes) : most_bytes_(most_bytes) {}
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;

  /// For a record that takes `bytes` beside its key.
  [[nodiscard]] Charge charge(std::string_view key, std::size_t bytes);

  /// False unless the charges are past the limit. Else the caller must drop the records of retired
  /// keys, which leaves half of it.
  [[nodiscard]] bool retire_oldest();

  [[nodiscard]] bool is_retired(std::string_view key) const {
    return !retired_.empty() && filter_has(key);
  }

 private:
  [[nodiscard]] bool filter_has(std::string_view key) const;

  const std::size_t most_bytes_;
  std::size_t bytes_ = 0;
  /// Oldest first.
  std::list<ChargedRecord> entries_;
  /// Empty until a key is retired.
  std::vector<bool> retired_;
};

/// What a copy of it adds to a record.
inline std::size_t heap_bytes(const Fault& fault) {
  return fault.text.size() + fault.ranks.size() * sizeof(int);
}

/// The fault of each use of a key that was retired for a failure.
Fault key_is_retired();

}  // namespace allfold::keyed
