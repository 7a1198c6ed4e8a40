// A JSON object, built field by field.
#pragma once

#include <array>
#include <charconv>
#include <concepts>
#include <cstdio>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "util/text.hpp"

namespace allfold {

class JsonObject {
 public:
  template <class T>
  JsonObject& add(std::string_view key, const T& value) {
    fields_.append(fields_.empty() ? "" : ", ").append(json(key)).append(": ").append(json(value));
    return *this;
  }

  [[nodiscard]] std::string text() const { return "{" + fields_ + "}"; }

  /// Writes it to standard output at once, as one line.
  void print() const {
    std::puts(text().c_str());
    std::fflush(stdout);
  }

 private:
  static std::string json(const JsonObject& object) { return object.text(); }
  static std::string json(std::same_as<bool> auto flag) { return flag ? "true" : "false"; }

  template <std::integral T>
  requires(!std::same_as<T, bool>) static std::string json(T number) {
    return std::to_string(number);
  }

  static std::string json(std::floating_point auto number) {
    std::array<char, 32> digits{};
    char* const first = digits.data();
    return {first,
            std::to_chars(first, first + digits.size(), number, std::chars_format::general, 6).ptr};
  }

  static std::string json(std::string_view text) { return in_quotes(text); }

  template <class T>
  static std::string json(const std::optional<T>& value) {
    return value ? json(*value) : "null";
  }

  template <class T>
  static std::string json(const std::vector<T>& values) {
    std::string items;
    for (const T& value : values) items.append(items.empty() ? "" : ", ").append(json(value));
    return "[" + items + "]";
  }

  std::string fields_;
};

}  // namespace allfold
