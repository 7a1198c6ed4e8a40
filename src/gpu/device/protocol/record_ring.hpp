// A ring in pinned memory, through which kernels hand records to the host. No kernel waits for the
// host or makes a fence: a checksum shows that a record is whole, and the oldest give way.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>
#include <optional>

#include "gpu/device/protocol/block.hpp"

namespace allfold::protocol {

/// `Record` is made of whole vectors. The ring starts as zeroes.
template <class Record, std::uint32_t Capacity>
struct RecordRing {
  static constexpr std::uint32_t vectors = sizeof(Record) / sizeof(Vector);
  static_assert(sizeof(Record) % sizeof(Vector) == 0);

  struct WordPair {
    std::uint64_t first, second;
  };
  struct RingEntry {
    /// The last is the seal: one more than the position, and the sum of that and of all words.
    Vector record[vectors + 1];
  };

  /// Writes one record a vector at a time, which takes few registers. It is for one thread, which
  /// has taken `position` from a counter on the GPU.
  template <ThreadBlock T>
  class RecordWriter {
   public:
    ALLFOLD_HOST_DEVICE RecordWriter(T& block, RecordRing& ring, std::uint64_t position)
        : block_(block),
          next_(ring.entries[position % Capacity].record),
          seal_{position + 1, position + 1} {}

    template <class Part>
    ALLFOLD_HOST_DEVICE void add(const Part& part) {
      const auto words = numeric::bits_as<WordPair>(part);
      seal_.second += words.first + words.second;
      block_.post(*next_++, numeric::bits_as<Vector>(part));
    }
    ALLFOLD_HOST_DEVICE void add(std::uint64_t first, std::uint64_t second) {
      add(WordPair{first, second});
    }
    ALLFOLD_HOST_DEVICE void finish() { block_.post(*next_, numeric::bits_as<Vector>(seal_)); }

   private:
    T& block_;
    Vector* next_;
    WordPair seal_;
  };

  /// Writes a whole record, as a `RecordWriter` does.
  template <ThreadBlock T>
  ALLFOLD_HOST_DEVICE void post(T& block, std::uint64_t position, const Record& record) {
    struct RecordVectors {
      Vector each[vectors];
    };
    RecordWriter<T> writer(block, *this, position);
    for (const Vector& vector : numeric::bits_as<RecordVectors>(record).each) writer.add(vector);
    writer.finish();
  }

  /// For the host. Returns the record at `position` and moves that on, past any that are lost.
  std::optional<Record> take(std::uint64_t& position) {
    constexpr std::size_t words = 2 * vectors;
    auto* const from = reinterpret_cast<std::uint64_t*>(&entries[position % Capacity]);
    const std::uint64_t next = std::atomic_ref{from[words]}.load();
    if (next <= position) return std::nullopt;
    std::array<std::uint64_t, words> copy{};
    std::uint64_t sum = next;
    for (std::size_t i = 0; i < words; ++i) sum += copy[i] = std::atomic_ref{from[i]}.load();
    if (sum != std::atomic_ref{from[words + 1]}.load()) return std::nullopt;
    position = next;
    return std::bit_cast<Record>(copy);
  }

  RingEntry entries[Capacity];
};

}  // namespace allfold::protocol
