// What this build and this machine offer.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "allfold/export.hpp"
#include "allfold/options.hpp"
#include "allfold/types.hpp"

namespace allfold {

/// Such as "0.1.0".
ALLFOLD_API std::string_view version();

/// The instruction sets that this CPU runs, best first.
ALLFOLD_API std::vector<InstructionSet> instruction_sets();

ALLFOLD_API bool built_with_cuda();
/// 0 without a driver or a GPU, or in a build without CUDA. Throws CudaError if the driver is too
/// old for the build, or cannot start.
ALLFOLD_API int gpu_count();
/// ALLFOLD_DEVICE if it is set, else the current GPU, else the CPU.
ALLFOLD_API Device default_device();
/// The same for a caller whose buffers are on a GPU wherever there is one. Throws CudaError where
/// that would be the CPU only because this build has no CUDA.
ALLFOLD_API Device strict_default_device();

struct GpuInfo {
  std::string name;
  int compute_capability = 0;  ///< 90 for 9.0.
  int multiprocessors = 0;
  std::size_t memory_bytes = 0;
  bool under_mps = false;
  std::vector<int> peers;  ///< The other GPUs whose memory this one can access.
};
ALLFOLD_API GpuInfo gpu_info(int index);

/// Whether ranks can be on several hosts, once UCX is installed.
ALLFOLD_API bool built_with_ucx();

struct UcxInfo {
  std::string version;  ///< Such as "1.22.0".
  std::string file;
};
/// Loads UCX, as a communicator that spans hosts does. Throws ResourceError that says what to
/// install.
ALLFOLD_API UcxInfo ucx_info();

/// This process's place in the job that started it.
struct Launch {
  std::string launcher;  ///< "allfold run", "torchrun", "mpirun" or "srun".
  int size = 1;
  int rank = 0;
  int local_rank = 0;
};
ALLFOLD_API std::optional<Launch> find_launch();

/// One line for each ALLFOLD_* variable that is unknown or has a bad value.
ALLFOLD_API std::vector<std::string> check_environment();

/// Lets an interpreter's Ctrl-C end a wait. Every blocked caller's thread runs `check` about 20
/// times a second. If it throws, the exception reaches the caller, and a communicator that was
/// in mid-call is aborted. Null removes it.
ALLFOLD_API void set_interrupt_check(void (*check)());

}  // namespace allfold
