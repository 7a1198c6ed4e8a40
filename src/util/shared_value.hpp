#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>
#include <type_traits>

namespace allfold {

/// A value that one thread at a time stores while any thread or process may load it. A load that
/// meets a store gets some 8-byte words of the old value and some of the new. It starts as zeroes.
template <class T>
class SharedValue {
 public:
  void store(const T& value) {
    const auto words = std::bit_cast<Words>(value);
    for (std::size_t i = 0; i < words.size(); ++i)
      words_[i].store(words[i], std::memory_order_release);
  }

  [[nodiscard]] T load() const {
    Words words;
    for (std::size_t i = 0; i < words.size(); ++i)
      words[i] = words_[i].load(std::memory_order_acquire);
    return std::bit_cast<T>(words);
  }

 private:
  using Words = std::array<std::uint64_t, sizeof(T) / sizeof(std::uint64_t)>;
  static_assert(std::is_trivially_copyable_v<T> && sizeof(T) == sizeof(Words));

  std::array<std::atomic<std::uint64_t>, std::tuple_size_v<Words>> words_;
};

/// For a counter that has one writer at a time, which then needs no locked instruction.
template <class Number>
void add_alone(std::atomic<Number>& counter, std::type_identity_t<Number> amount) {
  counter.store(counter.load(std::memory_order_relaxed) + amount, std::memory_order_relaxed);
}

}  // namespace allfold
