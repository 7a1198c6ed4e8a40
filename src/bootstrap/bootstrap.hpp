// The ranks of one host meet, and swap small records and descriptors during set-up.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <span>
#include <type_traits>
#include <vector>

#include "allfold/error.hpp"
#include "allfold/unique_id.hpp"
#include "bootstrap/shared_memory.hpp"
#include "util/clock.hpp"
#include "util/posix.hpp"

namespace allfold::bootstrap {

class LateWarning;
class Seat;
class Star;

/// Lives only during set-up. Every rank makes the same calls in the same order; each throws if
/// any rank fails, dies or misses the deadline.
class Bootstrap {
 public:
  static constexpr std::size_t max_record_bytes = 1024;

  /// Waits for all ranks. `watch` runs now and then in every wait, and may throw to give up.
  /// `warning` is that of the set-up which this is a part of.
  Bootstrap(const UniqueId& id, int size, int rank, Seconds timeout, std::function<void()> watch,
            std::shared_ptr<LateWarning> warning = nullptr);
  ~Bootstrap();

  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] int rank() const { return rank_; }
  /// Each rank's `process_token()`.
  [[nodiscard]] const std::vector<std::uint64_t>& processes() const { return processes_; }

  template <class Record>
  std::vector<Record> all_gather(const Record& mine) {
    static_assert(std::is_trivially_copyable_v<Record> && sizeof(Record) <= max_record_bytes);
    std::vector<Record> all(size_);
    all_gather_bytes(std::as_bytes(std::span{&mine, 1}), std::as_writable_bytes(std::span{all}));
    return all;
  }

  void barrier() { all_gather(std::byte{}); }

  /// Offers `fd` (or nothing, with -1) to the ranks of other processes, and calls `take` with
  /// what each of them offered.
  void share_descriptors(int fd, const std::function<void(int rank, Descriptor)>& take);

  /// Zeroed memory that all ranks map; pages cost nothing until touched. The ranks of one process
  /// get the same object.
  std::shared_ptr<SharedMemory> share_memory(const char* name, std::size_t bytes);

  /// Tells the other ranks why this one gives up.
  void fail(const Error& error) noexcept;

 private:
  void all_gather_bytes(std::span<const std::byte> mine, std::span<std::byte> all);
  Descriptor pass_descriptor(int from, int fd);

  int size_;
  int rank_;
  std::unique_ptr<Seat> seat_;
  /// Null with one rank.
  std::unique_ptr<Star> star_;
  std::vector<std::uint64_t> processes_;
};

}  // namespace allfold::bootstrap
