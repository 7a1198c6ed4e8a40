#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "allfold/export.hpp"
#include "allfold/types.hpp"

namespace allfold {

/// Which rank reduces what. Outside relaxed mode, every choice gives the same deterministic result.
enum class Algorithm : std::uint8_t {
  automatic,
  one_shot,  ///< Each rank reads every input it needs, in one hop.
  two_shot,  ///< Each rank reduces one slice, then the slices are gathered.
  general,   ///< Two-shot as a pipeline, for long messages. Beyond one host's GPUs, `two_shot`.
  multimem_one_shot,  ///< In relaxed mode, the NVSwitch adds the whole buffer for each rank.
  multimem_two_shot,  ///< It adds a slice for each, and spreads the results.
};

/// How the bytes travel.
enum class Protocol : std::uint8_t {
  automatic,
  ll,      ///< Low latency: flags travel with the data.
  simple,  ///< Through the library's scratch memory, then a flag.
  direct,  ///< Zero-copy: peers read the caller's buffers in place.
  ll128,   ///< As `ll`, with one flag in 128 bytes. On the CPU it means `ll`.
};

/// The CPU's reduction kernels.
enum class InstructionSet : std::uint8_t { automatic, portable, avx2, avx512, neon };

ALLFOLD_API std::string_view name(Algorithm algorithm);
ALLFOLD_API std::string_view name(Protocol protocol);
ALLFOLD_API std::string_view name(InstructionSet instruction_set);

/// What a call ran with.
struct Choice {
  Algorithm algorithm = Algorithm::automatic;
  Protocol protocol = Protocol::automatic;

  bool operator==(const Choice&) const = default;
};

/// A field left unset or `automatic` takes its ALLFOLD_* variable's value, then the default.
struct Options {
  static constexpr std::size_t most_name_bytes = 256;

  /// Default: the current GPU, or the CPU if there is none.
  std::optional<Device> device{};
  /// How long set-up and each call wait for late ranks. Default: 10 minutes. With infinity a
  /// rank waits for ever, and prints a warning after ALLFOLD_WARN_AFTER.
  std::optional<std::chrono::duration<double>> timeout{};
  /// Forces the algorithm of `all_reduce` and `reduce`. The same on every rank.
  Algorithm algorithm = Algorithm::automatic;
  /// Forces the protocol. The same on every rank.
  Protocol protocol = Protocol::automatic;
  InstructionSet instruction_set = InstructionSet::automatic;
  /// Gives up the order of a sum's additions, so that an NVSwitch may make them (NVLS). Ranks may
  /// then get different bits. The same on every rank. Default: false.
  std::optional<bool> relaxed{};
  /// On GPUs, it is a mismatch if a captured call is paired with a call of another capture, even if
  /// their shapes agree. Without the check, ranks may capture in any order, and any number of
  /// times. The same on every rank. Default: true.
  std::optional<bool> check_capture_order{};
  /// Each reduction first scans its input, and fails with NonFiniteError if that holds a NaN or an
  /// infinity on any rank. The same on every rank. Default: false.
  std::optional<bool> check_finite{};
  /// What errors, `allfold status` and traces call the communicator. It is never inherited, but the
  /// default follows from the parent's name.
  std::string name{};
};

/// The safeguards of `shrink`. A field left unset takes its ALLFOLD_SHRINK_* variable's value, then
/// the default, which is true.
struct ShrinkOptions {
  /// Refuses unless the new communicator has a majority of the ranks that could form another.
  std::optional<bool> require_majority{};
  /// If the survivors had got unequally far, refuses a first call that repeats the failed step.
  std::optional<bool> check_retry{};
};

}  // namespace allfold
