// Compiled without sanitizers: they see the caller's words through memcpy and memcmp.
#include "support/ramp.hpp"

#include <algorithm>
#include <cstring>

namespace allfold::test {
namespace {

constexpr std::size_t block_words = 1024;

/// Fills `block` with the ramp's words from `offset` on, short of `end`, and returns how many.
std::size_t fill_block(std::uint32_t* block, const Ramp& ramp, std::size_t offset,
                       std::size_t end) {
  const std::size_t length = std::min(end - offset, block_words);
  for (std::size_t i = 0; i < length; ++i) block[i] = ramp.at(offset + i);
  return length;
}

}  // namespace

std::uint32_t Ramp::at(std::size_t index) const {
  return first + static_cast<std::uint32_t>(index) * step;
}

void Ramp::write(std::span<std::uint32_t> words) const {
  std::uint32_t block[block_words];
  for (std::size_t offset = 0; offset < words.size(); offset += block_words) {
    const std::size_t length = fill_block(block, *this, offset, words.size());
    std::memcpy(&words[offset], block, length * sizeof *block);
  }
}

std::size_t Ramp::matching(std::span<const std::uint32_t> words) const {
  std::uint32_t block[block_words];
  std::size_t matched = 0;
  while (matched < words.size()) {
    const std::size_t length = fill_block(block, *this, matched, words.size());
    if (std::memcmp(&words[matched], block, length * sizeof *block) != 0) break;
    matched += length;
  }
  while (matched < words.size() && words[matched] == at(matched)) ++matched;
  return matched;
}

}  // namespace allfold::test
