#include "allfold/system.hpp"

#include "bootstrap/launcher.hpp"
#include "comm/options.hpp"
#include "gpu/runtime/backend.hpp"
#include "numeric/cpu_reduce.hpp"
#include "transport/transport.hpp"
#include "util/text.hpp"

namespace allfold {

std::string_view version() { return ALLFOLD_VERSION; }

std::vector<InstructionSet> instruction_sets() { return numeric::cpu_instruction_sets(); }

bool built_with_cuda() { return gpu::built(); }

int gpu_count() { return gpu::device_count(); }

Device default_device() { return comm::choose_device(read_settings().device); }

Device strict_default_device() {
  const auto name = read_settings().device;
  if (!name && gpu::overlooks_gpu()) {
    throw CudaError(concat("this machine has a GPU, but ", gpu::left_out,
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
  return gpu::describe_device(index);
}

bool built_with_ucx() { return transport::built(); }

UcxInfo ucx_info() { return transport::describe_ucx(); }

std::optional<Launch> find_launch() {
  const auto job = bootstrap::find_job();
  return job ? std::optional{job->launch} : std::nullopt;
}

std::vector<std::string> check_environment() { return settings_problems(); }

}  // namespace allfold
