// One GPU, as this process uses it. With ALLFOLD_GPU_LOGICAL it is one of several logical GPUs on
// CUDA's device 0, which differ in their UUIDs and share out its multiprocessors.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

#include "gpu/runtime/driver.hpp"

namespace allfold::gpu {

using GpuUuid = std::array<char, 16>;

/// How one GPU reaches the memory of another, from worst to best.
enum class Interconnect : std::uint8_t {
  none,
  /// The driver may yet refuse peer access over it.
  pcie,
  /// It has native atomics, and never tears a warp's store of a cache line, which LL128 needs. A
  /// GPU's link to itself counts as this.
  nvlink,
};

/// Made on first use, and kept until the process ends.
class GpuDevice {
 public:
  /// Throws InvalidArgumentError if there is no such GPU.
  static const GpuDevice& get(int index);

  explicit GpuDevice(int index);

  /// As in `Device::cuda`.
  [[nodiscard]] int index() const { return index_; }
  /// CUDA's own number for it.
  [[nodiscard]] int ordinal() const { return is_logical() ? 0 : index_; }
  [[nodiscard]] bool is_logical() const { return !logical_links_.empty(); }
  [[nodiscard]] CUdevice device() const { return device_; }
  [[nodiscard]] CUcontext context() const { return context_; }
  /// The same in every process, whichever GPUs each can see.
  [[nodiscard]] const GpuUuid& uuid() const { return uuid_; }
  [[nodiscard]] int multiprocessors() const { return multiprocessors_; }
  /// 0 if the driver does not know it.
  [[nodiscard]] int attribute(CUdevice_attribute name) const;
  [[nodiscard]] bool is_under_mps() const;
  /// Any GPU of this host, whether or not the process can see it.
  [[nodiscard]] Interconnect interconnect_to(const GpuUuid& peer) const;

  /// For work that waits for no other stream.
  [[nodiscard]] cudaStream_t own_stream() const { return stream_; }

  // These two need the GPU to be current. They wait for their work, and for no other stream.
  void fill(std::byte* memory, std::size_t bytes, std::uint32_t word) const;
  /// `action` says what the copy is for, in case it fails.
  void copy(void* to, const void* from, std::size_t bytes, const char* action) const;

 private:
  int index_;
  /// Its row of `Settings::logical_gpus`.
  std::string logical_links_;
  CUdevice device_;
  CUcontext context_ = nullptr;
  GpuUuid uuid_{};
  int multiprocessors_ = 0;
  cudaStream_t stream_ = nullptr;
};

/// Makes a GPU current for a while. Unlike `cudaSetDevice`, going back makes no context on a
/// device that the caller never used.
class OnGpu {
 public:
  explicit OnGpu(const GpuDevice& gpu);
  OnGpu(const OnGpu&) = delete;
  OnGpu& operator=(const OnGpu&) = delete;
  ~OnGpu();

 private:
  CUcontext previous_ = nullptr;
  bool changed_;
};

}  // namespace allfold::gpu
