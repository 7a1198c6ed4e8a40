// Compiled without sanitizers: they see the caller's words through memcpy and memcmp.
#include "support/ramp.hpp"

#include <cstring>

namespace allfold::test {
namespace {

constexpr std::size_t block_words = 1024;

/// Gives `use` the offset, words and bytes of each block in turn, while it returns true.
template <class Use>
void for_each_block(const Ramp& ramp, std::size_t count, Use use) {
  std::uint32_t block[block_words];
  for (std::size_t offset = 0; offset < count; offset += block_words) {
    const std::size_t length = count - offset < block_words ? count - offset : block_words;
    for (std::size_t i = 0; i < length; ++i) block[i] = ramp.at(offset + i);
    if (!use(offset, block, length * sizeof *block)) return;
  }
}

}  // namespace

std::uint32_t Ramp::at(std::size_t index) const {
  return first + static_cast<std::uint32_t>(index) * step;
}

void Ramp::write(std::span<std::uint32_t> words) const {
  for_each_block(*this, words.size(),
                 [&](std::size_t offset, const void* block, std::size_t bytes) {
                   std::memcpy(&words[offset], block, bytes);
                   return true;
                 });
}

std::size_t Ramp::matching(std::span<const std::uint32_t> words) const {
  std::size_t matched = 0;
  for_each_block(*this, words.size(),
                 [&](std::size_t offset, const void* block, std::size_t bytes) {
                   if (std::memcmp(&words[offset], block, bytes) != 0) return false;
                   matched += bytes / sizeof(std::uint32_t);
                   return true;
                 });
  while (matched < words.size() && words[matched] == at(matched)) ++matched;
  return matched;
}

}  // namespace allfold::test
