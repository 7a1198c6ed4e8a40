#include "util/text.hpp"

#include <algorithm>
#include <cctype>
#include <cstdio>
#include <numeric>
#include <vector>

namespace allfold {
namespace {

std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const std::size_t replaced = diagonal + (letter == to[i - 1] ? 0 : 1);
      diagonal = row[i];
      row[i] = std::min({replaced, row[i] + 1, row[i - 1] + 1});
    }
  }
  return row.back();
}

/// The number of the control at the start of `text`, if it is one that reorders a line, or else 0.
unsigned direction_control(std::string_view text) {
  if (text.size() < 3 || !(text.starts_with("\xE2\x80") || text.starts_with("\xE2\x81"))) return 0;
  const unsigned code =
      0x2000U + (text[1] == '\x81' ? 0x40U : 0U) + static_cast<unsigned char>(text[2]) - 0x80U;
  return (code >= 0x202A && code <= 0x202E) || (code >= 0x2066 && code <= 0x2069) ? code : 0;
}

template <class... Values>
std::string format(const char* pattern, Values... values) {
  std::array<char, 48> text{};
  std::snprintf(text.data(), text.size(), pattern, values...);
  return text.data();
}

}  // namespace

void detail::append(std::string& text, std::string_view part) { text += part; }
void detail::append(std::string& text, const char* part) { text += part; }
void detail::append(std::string& text, double number) { text += format("%g", number); }

void detail::append(std::string& text, const void* address) {
  text += address == nullptr ? "null" : format("%p", address);
}

std::string_view trimmed(std::string_view text) {
  const auto is_space = [](unsigned char letter) { return std::isspace(letter) != 0; };
  while (!text.empty() && is_space(text.front())) text.remove_prefix(1);
  while (!text.empty() && is_space(text.back())) text.remove_suffix(1);
  return text;
}

std::string normalised(std::string_view text) {
  std::string result;
  for (const unsigned char letter : trimmed(text))
    result += static_cast<char>(std::tolower(letter));
  return result;
}

std::string in_quotes(std::string_view text) {
  std::string quoted = "\"";
  for (std::size_t at = 0; at < text.size(); ++at) {
    const auto byte = [&](std::size_t index) { return static_cast<unsigned char>(text[index]); };
    // The controls from U+0080 to U+009F take two bytes, of which the second is their number.
    const bool is_wide_control =
        byte(at) == 0xC2 && at + 1 < text.size() && (byte(at + 1) & 0xE0U) == 0x80;
    at += is_wide_control ? 1 : 0;
    if (const unsigned control = direction_control(text.substr(at)); control != 0) {
      quoted += format("\\u%04x", control);
      at += 2;
    } else if (is_wide_control || byte(at) < ' ' || byte(at) == 0x7F) {
      quoted += "\\u00" + to_hex(std::as_bytes(std::span{&text[at], 1}));
    } else {
      if (text[at] == '"' || text[at] == '\\') quoted += '\\';
      quoted += text[at];
    }
  }
  return quoted + '"';
}

std::string to_hex(std::span<const std::byte> bytes) {
  std::string text;
  for (const std::byte byte : bytes) text += format("%02x", std::to_integer<unsigned>(byte));
  return text;
}

std::string format_ranks(std::span<const int> ranks) {
  constexpr std::size_t most = 8;
  const std::size_t listed = std::min(ranks.size(), most);
  std::string text;
  for (std::size_t i = 0; i < listed; ++i) {
    if (i > 0) text += i + 1 == ranks.size() ? " and " : ", ";
    text += concat("rank ", ranks[i]);
  }
  if (ranks.size() > listed) text += concat(" and ", ranks.size() - listed, " more");
  return text;
}

std::string format_bytes(std::uint64_t bytes) {
  static constexpr std::array units{"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  auto amount = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; amount >= 1024; amount /= 1024) ++unit;
  return format("%.4g %s", amount, units[unit]);
}

std::string_view nearest(std::string_view word, std::span<const std::string_view> candidates) {
  const std::string wanted = normalised(word);
  return *std::ranges::min_element(candidates, {}, [&](std::string_view candidate) {
    return edit_distance(wanted, normalised(candidate));
  });
}

}  // namespace allfold
