#pragma once

namespace allfold::nccl {

/// The number that NVML and `nvidia-smi` give to a CUDA device, whatever CUDA_VISIBLE_DEVICES
/// hides. It is -1 for the CPU's index, or if NVML is missing.
int nvml_index(int cuda_device);

}  // namespace allfold::nccl
