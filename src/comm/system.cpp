#include "allfold/system.hpp"

#include "base/text.hpp"
#include "comm/options.hpp"
#include "control/launcher.hpp"
#include "cuda/entry.hpp"
#include "net/network.hpp"
#include "numeric/host_reduce.hpp"

namespace allfold {

std::string_view version() { return ALLFOLD_VERSION; }

std::vector<InstructionSet> instruction_sets() { return numeric::host_instruction_sets(); }

bool built_with_cuda() { return cuda::built(); }

int gpu_count() { return cuda::device_count(); }

Device default_device() { return comm::choose_device(read_settings().device); }

Device strict_default_device() {
  const auto name = read_settings().device;
  if (!name && cuda::overlooks_gpu()) {
    throw CudaError(concat("this machine has a GPU, but ", cuda::left_out,
                           ", or set ALLFOLD_DEVICE=cpu if the buffers are in host memory"));
  }
  return comm::choose_device(name);
}

Device Device::parse(std::string_view text) {
  if (const auto name = DeviceName::parse(text)) return comm::choose_device(name);
  throw InvalidArgumentError(concat("device is \"", text, "\", not cpu, cuda or cuda:N"));
}

GpuInfo gpu_info(int index) {
  comm::check_device(Device::cuda(index));
  return cuda::describe_device(index);
}

bool built_with_ucx() { return net::built(); }

UcxInfo ucx_info() { return net::describe_ucx(); }

std::optional<Launch> find_launch() {
  const auto job = control::find_job();
  return job ? std::optional{job->launch} : std::nullopt;
}

std::vector<std::string> check_environment() { return settings_problems(); }

}  // namespace allfold
