// Tuning files, which move the sizes at which a plan changes. docs/tuning.md has their format.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace allfold {

/// A size in bytes, unless it is left to the plan's default.
class Threshold {
 public:
  /// Longer than any buffer.
  static constexpr std::uint64_t unlimited = std::uint64_t{1} << 62U;

  constexpr Threshold() = default;
  constexpr explicit Threshold(std::uint64_t bytes) : bytes_(bytes) {}

  [[nodiscard]] constexpr bool is_set() const { return bytes_ != unset; }
  [[nodiscard]] constexpr std::uint64_t value_or(std::uint64_t fallback) const {
    return is_set() ? bytes_ : fallback;
  }
  bool operator==(const Threshold&) const = default;

 private:
  static constexpr std::uint64_t unset = ~std::uint64_t{0};

  std::uint64_t bytes_ = unset;
};

/// One communicator's. Plain data, which the ranks compare at set-up.
struct Thresholds {
  Threshold ll_up_to{};
  Threshold one_shot_up_to{};
  Threshold direct_from{};
  Threshold two_shot_up_to{};
  Threshold multimem_one_shot_up_to{};
  Threshold multimem_two_shot_up_to{};
  Threshold ll128_up_to{};
  Threshold lend_from{};

  /// Each as a line of a file would have it.
  [[nodiscard]] std::vector<std::string> to_strings() const;
  bool operator==(const Thresholds&) const = default;
};

/// A kind of section: for one host's CPUs or GPUs, for several hosts whatever their devices, and
/// for several hosts' CPUs or GPUs.
enum class Medium : std::uint8_t { cpu, cuda, hosts, cpu_hosts, cuda_hosts };

constexpr Medium medium_of(bool on_gpu, bool spans_hosts) {
  if (spans_hosts) return on_gpu ? Medium::cuda_hosts : Medium::cpu_hosts;
  return on_gpu ? Medium::cuda : Medium::cpu;
}

class Tuning {
 public:
  /// Both throw InvalidArgumentError, which names the first bad line. An empty path is no file.
  static Tuning load(const std::string& path);
  static Tuning parse(std::string_view text);

  /// `cpu_hosts` and `cuda_hosts` take from `hosts` what they do not set.
  [[nodiscard]] Thresholds select(Medium medium, int ranks) const;

 private:
  struct TuningRule {
    Medium medium;
    /// 0 for any number.
    int ranks;
    Threshold Thresholds::*field;
    Threshold value;
  };

  class Parser;

  std::vector<TuningRule> rules_;
};

}  // namespace allfold
