// The codec for messages between ranks. Values travel in the host's byte order.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <type_traits>
#include <vector>

namespace allfold {

/// Appends the items of a string, vector or span, without their number.
template <class List>
void put_items(std::vector<std::byte>& message, const List& list) {
  static_assert(std::is_trivially_copyable_v<typename List::value_type>);
  const auto bytes = std::as_bytes(std::span{list});
  message.insert(message.end(), bytes.begin(), bytes.end());
}

/// Appends the bytes of each value.
template <class... Values>
void put(std::vector<std::byte>& message, const Values&... values) {
  (put_items(message, std::span{&values, 1}), ...);
}

/// Appends a 32-bit count and that many items. A list of more than `most` items is cut short.
template <class List>
void put_list(std::vector<std::byte>& message, const List& list, std::size_t most) {
  const auto count = static_cast<std::uint32_t>(std::min(list.size(), most));
  put(message, count);
  put_items(message, std::span{list}.first(count));
}

/// Reads a message that it does not trust. A read that fails records a flaw and returns a harmless
/// value, so the caller can read a whole record and then check `flaw()` once.
class ByteReader {
 public:
  explicit ByteReader(std::span<const std::byte> message) : unread_(message) {}

  /// What was wrong with the first read that failed, or null.
  [[nodiscard]] const char* flaw() const { return flaw_; }
  /// Empty after a flaw.
  [[nodiscard]] std::span<const std::byte> unread() const { return unread_; }

  /// Records a flaw that the caller has found.
  void reject(const char* flaw) {
    if (flaw_ == nullptr) flaw_ = flaw;
    unread_ = {};
  }

  /// Every bit pattern must be a valid `T`.
  template <class T>
  T get() {
    T value{};
    copy_to(std::span{&value, 1});
    return value;
  }

  template <class Number>
  Number get_between(Number least, Number most) {
    const auto number = get<Number>();
    if (number >= least && number <= most) return number;
    reject("a number is out of range");
    return least;
  }

  /// Reads a bool, or an enumeration of one byte whose highest value is `last`.
  template <class Enum>
  Enum get_up_to(Enum last) {
    static_assert(sizeof(Enum) == 1);
    return static_cast<Enum>(get_between<std::uint8_t>(0, static_cast<std::uint8_t>(last)));
  }

  /// Reads what `put_list` wrote into a string or vector.
  template <class List>
  List get_list(std::uint32_t most) {
    List list(get_between<std::uint32_t>(0, most), typename List::value_type{});
    copy_to(std::span{list});
    return list;
  }

  /// Reads the rest of the message, which must be a whole number of items, and at most `most`.
  template <class List>
  List get_rest(std::size_t most) {
    using Item = typename List::value_type;
    if (unread_.size() % sizeof(Item) != 0) reject("a record is cut short");
    if (unread_.size() / sizeof(Item) > most) reject("a list is too long");
    List list(unread_.size() / sizeof(Item), Item{});
    copy_to(std::span{list});
    return list;
  }

 private:
  template <class T>
  void copy_to(std::span<T> items) {
    static_assert(std::is_trivially_copyable_v<T>);
    if (items.size_bytes() > unread_.size()) return reject("a record is cut short");
    if (items.empty()) return;
    std::memcpy(static_cast<void*>(items.data()), unread_.data(), items.size_bytes());
    unread_ = unread_.subspan(items.size_bytes());
  }

  std::span<const std::byte> unread_;
  const char* flaw_ = nullptr;
};

}  // namespace allfold
