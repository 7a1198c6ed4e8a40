// One rank's memory and queue of work, on the CPU or on a GPU. None of it is the library's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

#include "allfold/types.hpp"

namespace allfold::bench {

using Memory = std::shared_ptr<std::byte>;

/// `rows` runs of `count` elements that repeat a pattern. Row r starts `phase + r` elements into
/// it.
struct Tiling {
  std::byte* data;
  std::size_t rows;
  std::size_t row_stride;
  std::size_t count;
  std::size_t element_size;
  const std::byte* pattern;
  std::size_t phase;
};

/// Calls `use` with an unsigned integer of `size` bytes.
template <class Use>
auto with_word_of_size(std::size_t size, Use use) {
  if (size == 1) return use(std::uint8_t{});
  if (size == 2) return use(std::uint16_t{});
  return size == 4 ? use(std::uint32_t{}) : use(std::uint64_t{});
}

/// A collective's kernel spins until its peers' kernels run, and allocating, freeing or loading
/// code on the same GPU can wait for it for ever. So all ranks pass a barrier before any launches
/// one, and another before any does anything else here but `finish`.
class DeviceRuntime {
 public:
  virtual ~DeviceRuntime() = default;

  [[nodiscard]] virtual Device device() const = 0;
  [[nodiscard]] virtual Stream stream() const = 0;
  [[nodiscard]] virtual std::size_t free_bytes() const = 0;
  /// Memory as any program would get it.
  virtual Memory allocate(std::size_t bytes) = 0;
  virtual void upload(std::byte* to, const std::byte* from, std::size_t bytes) = 0;

  /// These two may only be queued.
  virtual void copy(std::byte* to, const std::byte* from, std::size_t bytes) = 0;
  virtual void fill(const Tiling& tiling) = 0;
  /// Queues the least work that there can be, in place of a program's own between its calls.
  virtual void compute() {}
  /// How many elements differ from the pattern's.
  virtual std::size_t compare(const Tiling& tiling) = 0;

  /// Returns a function that queues what `calls` queues: on a GPU, as a graph.
  virtual std::function<void()> record(const std::function<void()>& calls) = 0;
  /// Waits for everything queued.
  virtual void finish() = 0;
};

std::unique_ptr<DeviceRuntime> make_cpu_runtime();
std::unique_ptr<DeviceRuntime> make_gpu_runtime(int gpu);

}  // namespace allfold::bench
