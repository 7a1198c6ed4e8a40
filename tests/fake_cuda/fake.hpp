// A fake CUDA runtime, driver and NVML, against which the library's real objects link. It runs the
// kernels' algorithms on the host, on a machine that a test describes. When a program misuses CUDA
// or deadlocks, the fake prints "fake CUDA: " and the reason, and ends the process.
//
// It does not model time slices, hardware queues, programmatic dependent launch or weak memory
// ordering, and the CPU can read its GPUs' memory.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace allfold::fake {

inline constexpr int misuse_exit_code = 70;

/// What happens to a kernel that copies over a link, although the driver grants peer access.
enum class LinkFault : std::uint8_t { none, drops_data, hangs };

/// How one GPU reaches the memory of another.
struct Link {
  bool peer_access = false;
  /// NVLink has them, and PCIe does not.
  bool native_atomics = false;
  double gigabytes_per_second = 0;
  LinkFault fault = LinkFault::none;
};

inline constexpr Link nvlink{true, true, 300};
inline constexpr Link pcie_link{true, false, 40};

/// A GPU or a MIG slice. The slices of one card differ only in the UUID of `cuDeviceGetUuid_v2`.
struct GpuModel {
  int uuid = 0;
  int card_uuid = 0;
};

struct Machine {
  /// That many whole GPUs, with the same link between every two.
  static Machine of(int gpus, Link link);

  std::vector<GpuModel> gpus;
  /// By the GPU that makes the access, and then by the one that has the memory.
  std::vector<std::vector<Link>> links;
  double host_gigabytes_per_second = 20;
  /// Whether process p sees only GPU p, as cuda:0.
  bool one_gpu_per_process = false;
  /// Whether the driver refuses the memory of a GPU that the process cannot see, as in containers.
  bool isolates_processes = false;
  bool has_multicast = false;
  bool has_virtual_memory = true;
  bool has_nvml = true;
  bool under_mps = false;
  /// The runtime refuses one before 12.0.
  int driver_version = 13000;
  /// Each holds two blocks at once. Few of them keep the scratch memory small.
  int multiprocessors = 4;
  /// How much unfinished work a stream takes before a launch blocks its thread.
  int queue_entries = 1000;
  /// How long waiting work may stand still, or a deferred free take, before the fake reports it.
  int stall_limit_milliseconds = 8000;
};

/// Puts this process on `machine`, before its first CUDA call. The default has one GPU.
void install(const Machine& machine, int process = 0);

/// Makes this thread's `nth` call from now fail, counting from 1 those that can. 0 cancels that.
void refuse_call(int nth);
/// The function that has failed for this thread since `refuse_call`, or nothing.
std::string refused_call();

/// How often this process has called a function of CUDA or NVML.
int calls_of(const std::string& function);
/// The most unfinished work that a stream of this process has had.
int longest_queue();
/// How many bytes of GPU memory this process has mapped, its own and others'.
std::size_t mapped_bytes();
/// How many bytes of host memory it has pinned.
std::size_t pinned_bytes();
/// Lets the kernels that hang on a link go on.
void repair_links();

/// Ends the process if it still holds something of CUDA's once deferred frees have had time to run.
void check_for_leaks();

}  // namespace allfold::fake
