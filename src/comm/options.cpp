#include "comm/options.hpp"

#include <algorithm>

#include "allfold/error.hpp"
#include "gpu/runtime/backend.hpp"
#include "numeric/cpu_reduce.hpp"
#include "plan/gpu_selector.hpp"
#include "util/text.hpp"

namespace allfold::comm {
namespace {

template <class Enum>
void check_known(const char* argument, Enum value, Enum last) {
  if (value <= last) return;
  throw InvalidArgumentError(concat(argument, " has the unknown value ", static_cast<int>(value)));
}

InstructionSet choose_instruction_set(InstructionSet wanted) {
  const std::vector<InstructionSet> available = numeric::cpu_instruction_sets();
  if (wanted == InstructionSet::automatic) return available.front();
  if (std::ranges::count(available, wanted) > 0) return wanted;
  throw InvalidArgumentError(concat("instruction_set is ", wanted,
                                    ", but the best that this CPU runs is ", available.front()));
}

}  // namespace

Device choose_device(std::optional<DeviceName> name, std::optional<int> local_rank) {
  // Counting GPUs starts the driver, which a CPU job that forks may not want.
  if (name && !name->is_cuda) return Device::cpu();
  if (name && name->index >= 0) return Device::cuda(name->index);
  const int gpus = gpu::device_count();
  if (gpus == 0) return name ? Device::cuda(0) : Device::cpu();
  return Device::cuda(local_rank ? *local_rank % gpus : gpu::current_device());
}

void check_device(Device device) {
  if (device.is_cpu()) return;
  const int gpus = gpu::device_count();
  if (device.index() < gpus) return;
  const std::string subject = concat("device is ", name(device), ", but ");
  if (gpus > 0) throw InvalidArgumentError(concat(subject, "the last GPU is cuda:", gpus - 1));
  throw CudaError(subject + (gpu::built() ? "this process sees no GPU" : gpu::left_out));
}

void check_timeout(Seconds timeout) {
  if (timeout.count() > 0) return;
  throw InvalidArgumentError(concat("timeout is ", timeout.count(), " s, but must be positive"));
}

Options inherit(Options options, const Options& defaults) {
  if (!options.device) options.device = defaults.device;
  if (!options.timeout) options.timeout = defaults.timeout;
  if (options.algorithm == Algorithm::automatic) options.algorithm = defaults.algorithm;
  if (options.protocol == Protocol::automatic) options.protocol = defaults.protocol;
  if (options.instruction_set == InstructionSet::automatic)
    options.instruction_set = defaults.instruction_set;
  if (!options.relaxed) options.relaxed = defaults.relaxed;
  if (!options.check_capture_order) options.check_capture_order = defaults.check_capture_order;
  if (!options.check_finite) options.check_finite = defaults.check_finite;
  return options;
}

Options resolve(const Options& options, const Settings& settings) {
  Options result = inherit(options, {std::nullopt, settings.timeout, settings.algorithm,
                                     settings.protocol, settings.instruction_set, settings.relaxed,
                                     /*check_capture_order=*/true, settings.check_finite});
  if (!result.device) result.device = choose_device(settings.device);
  check_device(*result.device);
  check_timeout(*result.timeout);
  if (result.name.size() > Options::most_name_bytes) {
    throw InvalidArgumentError(concat("name has ", result.name.size(), " bytes, but the most is ",
                                      Options::most_name_bytes));
  }
  if (result.name.find('\0') != std::string::npos)
    throw InvalidArgumentError("name holds a null character");
  check_known("algorithm", result.algorithm, Algorithm::multimem_two_shot);
  check_known("protocol", result.protocol, Protocol::ll128);
  if (result.device->is_cpu() && plan::beyond_gpus(result.algorithm) == Algorithm::two_shot &&
      plan::beyond_gpus(result.protocol) == Protocol::ll) {
    throw InvalidArgumentError(concat("algorithm is ", result.algorithm,
                                      ", which the CPU does not run with protocol ",
                                      result.protocol));
  }
  result.instruction_set = choose_instruction_set(result.instruction_set);
  return result;
}

}  // namespace allfold::comm
