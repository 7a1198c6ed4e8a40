#include "keyed/budget.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>

namespace allfold::keyed {
namespace {

/// With a million keys in these 4 MiB, under one new key in a million is taken for one of them.
constexpr unsigned filter_address_bits = 25;
constexpr std::size_t bits_per_key = 12;

/// The nodes of a list and of a hash table, and what malloc adds to them.
constexpr std::size_t bookkeeping_bytes = 256;

std::array<std::size_t, bits_per_key> filter_bits_of(std::string_view key) {
  std::array<std::size_t, bits_per_key> bits{};
  std::uint64_t state = std::hash<std::string_view>{}(key);
  for (std::size_t& bit : bits) {
    state = state * 6'364'136'223'846'793'005U + 1;
    bit = state >> (64 - filter_address_bits);
  }
  return bits;
}

}  // namespace

void Budget::Refund::operator()(ChargedRecord* entry) const {
  budget->bytes_ -= entry->bytes;
  budget->entries_.erase(entry->place);
}

Budget::Charge Budget::charge(std::string_view key, std::size_t bytes) {
  const auto entry = entries_.insert(
      entries_.end(), ChargedRecord{std::string{key}, bytes + 2 * key.size() + bookkeeping_bytes});
  entry->place = entry;
  bytes_ += entry->bytes;
  return {&*entry, Refund{this}};
}

bool Budget::retire_oldest() {
  if (bytes_ <= most_bytes_) return false;
  retired_.resize(std::size_t{1} << filter_address_bits);
  std::size_t left = bytes_;
  for (auto entry = entries_.begin(); left > most_bytes_ / 2; ++entry) {
    for (const std::size_t bit : filter_bits_of(entry->key)) retired_[bit] = true;
    left -= entry->bytes;
  }
  return true;
}

bool Budget::filter_has(std::string_view key) const {
  return std::ranges::all_of(filter_bits_of(key), [&](std::size_t bit) { return retired_[bit]; });
}

Fault key_is_retired() {
  return {ErrorKind::resource,
          "the key is retired: too many failed collectives have waited for late participants, "
          "and the manager no longer knows who is late for this one; use a new key"};
}

}  // namespace allfold::keyed
