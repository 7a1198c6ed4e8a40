// The ALLFOLD_* variables, and those of NCCL and Gloo that count too. docs/settings.md lists them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "allfold/options.hpp"
#include "core/tuning.hpp"
#include "util/clock.hpp"

namespace allfold {

enum class LogLevel : std::uint8_t { off, warn, info };

/// Makes GPU ranks talk as separate GPUs do, with peer access or through host memory.
enum class GpuLink : std::uint8_t { automatic, peer, host };

enum class AddressFamily : std::uint8_t { any, ipv4, ipv6 };

/// What data crosses between two PCI devices, the nearest first. NCCL calls them LOC, PIX, PXB, PHB
/// and SYS.
enum class PciPath : std::uint8_t { none, one_switch, switches, host_bridge, system };

/// "cpu", "cuda" or "cuda:1": a device whose index may be left open.
struct DeviceName {
  static std::optional<DeviceName> parse(std::string_view text);

  bool is_cuda = false;
  /// -1 if it is left open.
  int index = -1;
};

struct Settings {
  LogLevel log = LogLevel::warn;
  std::optional<DeviceName> device;
  Seconds timeout{600};
  /// How long a wait that has no timeout lasts before it prints a warning.
  Seconds warn_after{600};
  Algorithm algorithm = Algorithm::automatic;
  Protocol protocol = Protocol::automatic;
  InstructionSet instruction_set = InstructionSet::automatic;
  bool relaxed = false;
  bool check_finite = false;
  /// Empty unless calls are traced.
  std::string trace_folder;
  /// How many of its latest calls a process keeps there.
  int trace_calls = 1 << 16;
  /// Where every protocol counter starts, so that a test can cross a wrap.
  std::uint64_t first_epoch = 0;
  GpuLink gpu_link = GpuLink::automatic;
  /// For tests: the links of the logical GPUs that stand in for the real ones, or empty. Each has a
  /// row with a letter for each: `n` for NVLink, `p` for PCIe, `-` for no peer access.
  std::vector<std::string> logical_gpus;
  /// The most thread blocks in a rank's kernels; 0 leaves it to the library.
  int gpu_blocks = 0;
  /// Whether a kernel may start while the one ahead of it in its stream ends.
  bool gpu_early_start = true;
  /// Whether graphs get the nodes that order their replays with other calls.
  bool gpu_graph_order = true;
  /// How long an adapter leaves a failed GPU call to the program.
  Seconds failure_grace{10};
  /// These seven are in lower case, and empty if unset.
  std::string interface;
  std::string nccl_socket_ifname;
  std::string gloo_socket_ifname;
  std::string nccl_ib_hca;
  std::string ucx_net_devices;
  std::string host_id;
  std::string address;
  AddressFamily family = AddressFamily::any;
  bool rdma_disabled = false;
  /// The longest path over which a NIC reads and writes GPU memory.
  PciPath gpu_direct_path = PciPath::switches;
  /// How long another host may be silent.
  Seconds heartbeat{10};
  bool shrink_majority = true;
  bool shrink_check_retry = true;
  /// As it was typed; empty if unset.
  std::string tuning_path;
  /// Set-up takes these from that file, once it knows the ranks and where they are.
  Thresholds thresholds;
};

/// Reads the environment afresh. Throws InvalidArgumentError for a bad value, and warns of an
/// unknown variable, or of a bad value in one of NCCL's.
Settings read_settings();

/// What `read_settings` would throw or warn about, and what is wrong with the tuning file.
std::vector<std::string> settings_problems();

/// `Settings::warn_after` as the environment has it now. A bad value leaves the default.
Seconds warning_delay();

/// The same for `Settings::logical_gpus`.
std::vector<std::string> logical_gpus();

/// Prints a line on standard error if ALLFOLD_LOG allows `level`, and only once in a process.
void log_once(LogLevel level, const std::string& line);

}  // namespace allfold
