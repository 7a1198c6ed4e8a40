#include <algorithm>
#include <cstring>
#include <fstream>
#include <limits>
#include <new>
#include <optional>
#include <string>

#include "bench/reference.hpp"
#include "bench/runtime.hpp"

namespace allfold::bench {
namespace {

constexpr std::size_t unlimited = std::numeric_limits<std::size_t>::max();

/// The number after the word `key` in a file, or its first word if there is no key.
std::optional<std::size_t> read_number(const std::string& path, const std::string& key = "") {
  std::ifstream file{path};
  for (std::string word; word != key && file >> word;) {
  }
  std::size_t value = 0;
  return file >> value ? std::optional{value} : std::nullopt;
}

/// What a container's limit leaves. Cached files do not count: the kernel would drop them.
std::size_t container_room(const std::string& folder, const std::string& limit_file,
                           const std::string& used_key) {
  const std::size_t limit = read_number(folder + limit_file).value_or(unlimited);
  return limit - std::min(limit, read_number(folder + "memory.stat", used_key).value_or(0));
}

/// Calls `visit(data, pattern, bytes)` on each stretch that does not cross the pattern's end.
template <class Visit>
void for_each_stretch(const Tiling& tiling, Visit visit) {
  const std::size_t size = tiling.element_size;
  for (std::size_t row = 0; row < tiling.rows; ++row) {
    std::byte* data = tiling.data + row * tiling.row_stride;
    std::size_t phase = (tiling.phase + row) % period;
    for (std::size_t done = 0; done < tiling.count; phase = 0) {
      const std::size_t count = std::min(tiling.count - done, period - phase);
      visit(data + done * size, tiling.pattern + phase * size, count * size);
      done += count;
    }
  }
}

template <class Word>
std::size_t count_unequal(const std::byte* left, const std::byte* right, std::size_t bytes) {
  std::size_t unequal = 0;
  for (std::size_t at = 0; at < bytes; at += sizeof(Word)) {
    unequal += std::memcmp(left + at, right + at, sizeof(Word)) != 0 ? 1 : 0;
  }
  return unequal;
}

class CpuDeviceRuntime final : public DeviceRuntime {
 public:
  [[nodiscard]] Device device() const override { return Device::cpu(); }
  [[nodiscard]] Stream stream() const override { return {}; }

  [[nodiscard]] std::size_t free_bytes() const override {
    const auto kibibytes = read_number("/proc/meminfo", "MemAvailable:");
    return std::min({kibibytes ? *kibibytes * 1024 : unlimited,
                     container_room("/sys/fs/cgroup/", "memory.max", "anon"),
                     container_room("/sys/fs/cgroup/memory/", "memory.limit_in_bytes", "rss")});
  }

  Memory allocate(std::size_t bytes) override {
    constexpr std::align_val_t page{4096};
    return {static_cast<std::byte*>(::operator new(bytes, page)),
            [](std::byte* data) { ::operator delete(data, page); }};
  }

  void upload(std::byte* to, const std::byte* from, std::size_t bytes) override {
    copy(to, from, bytes);
  }

  void copy(std::byte* to, const std::byte* from, std::size_t bytes) override {
    std::memcpy(to, from, bytes);
  }

  void fill(const Tiling& tiling) override { for_each_stretch(tiling, std::memcpy); }

  std::size_t compare(const Tiling& tiling) override {
    const auto count = with_word_of_size(tiling.element_size,
                                         [](auto word) { return &count_unequal<decltype(word)>; });
    std::size_t unequal = 0;
    for_each_stretch(tiling, [&](const std::byte* data, const std::byte* right, std::size_t bytes) {
      if (std::memcmp(data, right, bytes) != 0) unequal += count(data, right, bytes);
    });
    return unequal;
  }

  std::function<void()> record(const std::function<void()>& calls) override { return calls; }
  void finish() override {}
};

}  // namespace

std::unique_ptr<DeviceRuntime> make_cpu_runtime() { return std::make_unique<CpuDeviceRuntime>(); }

}  // namespace allfold::bench
