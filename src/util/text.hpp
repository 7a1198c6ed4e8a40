// Building messages and reading words.
#pragma once

#include <algorithm>
#include <array>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

namespace allfold {

namespace detail {
void append(std::string& text, std::string_view part);
void append(std::string& text, const char* part);
void append(std::string& text, const void* address);
void append(std::string& text, double number);

template <class T>
requires std::is_integral_v<T>
void append(std::string& text, T number) { text += std::to_string(number); }

template <class T>
requires std::is_enum_v<T>
void append(std::string& text, T value) { text += name(value); }
}  // namespace detail

/// Joins strings, numbers, addresses and enumerators that have a `name`.
template <class... Parts>
std::string concat(const Parts&... parts) {
  std::string text;
  (detail::append(text, parts), ...);
  return text;
}

/// An enumerator's entry in `names`. A peer or a cast can supply any value.
template <std::size_t Count, class Enum>
std::string_view name_in(const std::array<const char*, Count>& names, Enum value) {
  const auto index = static_cast<std::size_t>(value);
  return index < Count ? names[index] : "unknown";
}

/// Nothing unless all of `text` is one number that `T` can hold.
template <class T>
std::optional<T> parse_number(std::string_view text) {
  T number{};
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, number);
  return error == std::errc{} && stop == end ? std::optional{number} : std::nullopt;
}

/// Without the spaces around it.
std::string_view trimmed(std::string_view text);
/// The same, in lower case.
std::string normalised(std::string_view text);

/// In double quotes, with JSON's escapes, so that no control character reaches a terminal.
std::string in_quotes(std::string_view text);

/// Text in a field of fixed size. What does not fit is cut off, between two UTF-8 characters.
template <std::size_t Size>
struct FixedText {
  static FixedText of(std::string_view text) {
    std::size_t length = std::min(text.size(), Size);
    while (length > 0 && length < text.size() && (text[length] & 0xC0) == 0x80) --length;
    FixedText fixed{};
    text.copy(fixed.letters.data(), length);
    return fixed;
  }
  [[nodiscard]] std::string str() const { return {letters.begin(), std::ranges::find(letters, 0)}; }

  std::array<char, Size> letters;
};

/// Two digits for each byte.
std::string to_hex(std::span<const std::byte> bytes);
inline std::string to_hex(std::uint64_t word) { return to_hex(std::as_bytes(std::span{&word, 1})); }

/// "rank 2", "rank 2 and rank 5", "rank 1, rank 2 and rank 5"; a long list ends in a count.
std::string format_ranks(std::span<const int> ranks);

/// "512 B", "1.5 MiB".
std::string format_bytes(std::uint64_t bytes);

/// The candidate that takes the fewest edits to reach, ignoring case.
std::string_view nearest(std::string_view word, std::span<const std::string_view> candidates);

}  // namespace allfold
